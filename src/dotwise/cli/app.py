"""The subcommands that Typer reads. Each imports what it needs when it runs."""

from typing import Annotated, Any

import typer

from dotwise import __version__
from dotwise.cli import lint
from dotwise.cli.bench import bench
from dotwise.cli.calibrate import calibrate
from dotwise.cli.info import info
from dotwise.cli.inspect import InspectCommand, inspect
from dotwise.cli.options import wrong_call
from dotwise.cli.run import run

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(bench)
app.command()(calibrate)
app.command()(info)
# Only to be listed in the help.
app.command("lint", help=lint.SUMMARY)(lambda: lint.lint([]))
app.command(cls=InspectCommand)(inspect)

# Typer raises its own copy of Click's UsageError, or Click's, by version, and exports neither.
_UsageError = typer.BadParameter.__mro__[1]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Float32 accuracy at tensor-core speed. Start with: dotwise run --report train.py"""
    if version:
        print(f"dotwise {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def dispatch(arguments: list[str]) -> Any:
    """Run a subcommand, and return what to pass to `sys.exit`."""
    try:
        outcome = app(arguments, prog_name="dotwise", standalone_mode=False)
    except _UsageError as error:  # type: ignore[misc]
        wrong_call(error.format_message())
    # A user's program runs out here, where Typer cannot catch its exceptions.
    return outcome() if callable(outcome) else outcome or 0
