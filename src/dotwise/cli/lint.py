"""`dotwise lint`. It runs before every commit and Typer would triple its start, so it uses argparse."""

import argparse
import os
from typing import NoReturn

from dotwise.cli.options import FAILED_CHECK, WRONG_CALL, wrong_call

SUMMARY = "Find the calls of tl.dot that run in TF32 unasked. The source is read, and never run."

_SWITCHES = {
    "--strict": "add the dots that depend on the caller, on allow_tf32 or on None",
    "--fix": "turn the calls that state a precision into tl_dot",
    "--diff": "show what --fix would change, and write nothing",
    "--force-exclude": "apply the excludes to files that are named, too",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        wrong_call(message)


def lint(arguments: list[str]) -> int:
    from dotwise.tools.lint.checking import Options, Outcome, check_files
    from dotwise.tools.lint.files import Finder
    from dotwise.tools.lint.output import report
    from dotwise.tools.lint.source import SourceError

    parser = _Parser("dotwise lint", description=SUMMARY, allow_abbrev=False)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="files and folders; by default, this folder")
    parser.add_argument(
        "--format", choices=("text", "json", "github"), default="text", help="of the findings"
    )
    for name, help in _SWITCHES.items():
        parser.add_argument(name, action="store_true", help=help)
    parser.add_argument(
        "--precision", metavar="EXPR", help="fix the calls that state none too, with this one"
    )
    given = parser.parse_intermixed_args(arguments)

    if given.precision is not None and not (given.fix or given.diff):
        parser.error("--precision is what a fix writes; add --fix or --diff")
    try:
        if given.precision is not None:
            from dotwise.tools.lint.fixes import read_precision

            given.precision = read_precision(given.precision)
        finder = Finder()
        files = finder.find(given.paths or ["."], given.force_exclude)
    except ValueError as error:
        parser.error(str(error))
    options = Options(given.strict, given.fix, given.diff, given.precision)
    closed = [Outcome(each.filename).fail(SourceError.unreadable(each)) for each in finder.unreadable]
    clean = report([*closed, *check_files(files, options)], options, given.format)
    return WRONG_CALL if not all(map(os.path.lexists, given.paths)) else 0 if clean else FAILED_CHECK
