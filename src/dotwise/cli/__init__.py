"""The `dotwise` command."""

import sys


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["lint"]:
        from dotwise.cli.lint import lint

        sys.exit(lint(arguments[1:]))
    from dotwise.cli.app import dispatch

    sys.exit(dispatch(arguments))
