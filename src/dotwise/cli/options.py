"""The option parser, and the options and exit statuses that several subcommands share."""

import argparse
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import NoReturn

# These are the command's exit statuses.
FAILED_CHECK, WRONG_CALL = 1, 2


class Parser(argparse.ArgumentParser):
    """A parser that takes no abbreviations, and reports a wrong call in one line."""

    def __init__(self, name: str, summary: str) -> None:
        keeping_lines = argparse.RawDescriptionHelpFormatter
        super().__init__(name, description=summary, formatter_class=keeping_lines, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        wrong_call(message)

    def add_format(self) -> None:
        self.add_argument(
            "--format", choices=("table", "json"), default="table", help="how to print the answer"
        )

    def parse_with_program(self, arguments: list[str], what: str) -> argparse.Namespace:
        """Parse our options up to the `program`. All that follows it are the program's own `arguments`."""
        self.usage = "%(prog)s [OPTIONS] PROGRAM [ARGUMENTS ...]"
        self.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
        self.add_argument("rest", nargs=argparse.REMAINDER, metavar="PROGRAM", help=what)
        given = self.parse_args(arguments)
        if not (rest := given.rest[1:] if given.rest[:1] == ["--"] else given.rest):
            wrong_call(f"name the program: {what}")
        given.program, *given.arguments = rest
        return given


def check_program(program: str, module: bool) -> None:
    """End with a wrong call unless Python could run that file or module."""
    if not module and not os.access(program, os.R_OK):
        wrong_call(f"cannot read {program!r}; name a Python file, or a module after -m")
    package = program.partition(".")[0]
    if module and not (package and (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package))):
        wrong_call(f"there is no module named {program!r}")


def wrong_call(message: str) -> NoReturn:
    """Print one line on standard error, and exit with status 2."""
    print("dotwise:", *message.split(), file=sys.stderr)
    sys.exit(WRONG_CALL)
