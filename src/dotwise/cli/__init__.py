"""The `dotwise` command."""

import io
import sys


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # A name may have characters that the output's encoding lacks. `run` leaves the output to its program.
    if arguments[:1] != ["run"] and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments[:1] == ["lint"]:
        from dotwise.cli.lint import lint

        sys.exit(lint(arguments[1:]))
    from dotwise.cli.app import dispatch

    sys.exit(dispatch(arguments))
