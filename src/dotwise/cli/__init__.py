"""The `dotwise` command. Each subcommand imports what it needs when it runs."""

import sys
from typing import Annotated

import typer

from dotwise import __version__
from dotwise.cli.bench import bench
from dotwise.cli.info import info
from dotwise.cli.options import WRONG_CALL
from dotwise.cli.run import run

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(bench)
app.command()(info)
app.command(context_settings={"allow_interspersed_args": False})(run)

# Typer raises its own copy of Click's UsageError, or Click's, by version, and exports neither.
_UsageError = typer.BadParameter.__mro__[1]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Float32 matmul at tensor-core speed."""
    if version:
        print(f"dotwise {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: list[str] | None = None) -> None:
    """A wrong call gets one line on standard error and status 2."""
    try:
        outcome = app(arguments, prog_name="dotwise", standalone_mode=False)
    except _UsageError as error:  # type: ignore[misc]
        print("dotwise:", *error.format_message().split(), file=sys.stderr)
        sys.exit(WRONG_CALL)
    # A user's program runs out here, where Typer cannot catch its exceptions.
    sys.exit(outcome() if callable(outcome) else outcome or 0)
