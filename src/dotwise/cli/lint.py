"""`dotwise lint`. It runs before every commit, so a check imports nothing but the standard library."""

import os
from argparse import Namespace
from importlib.util import find_spec

from dotwise.cli.options import FAILED_CHECK, WRONG_CALL, Parser, wrong_call
from dotwise.tools.lint.checking import Options, Outcome, check_files
from dotwise.tools.lint.files import Finder
from dotwise.tools.lint.output import FORMATS, report
from dotwise.tools.lint.source import SourceError

_CHANGES = {
    "fix-findings": 'state a precision in the calls that are reported, by default "ieee", and keep tl.dot',
    "fix": "turn the calls that state a precision into tl_dot",
    "add-noqa": "silence each finding with a comment",
}
_SWITCHES = {
    "--strict": "add the dots that depend on the caller, on a test for the GPU, on allow_tf32 or on None",
    "--diff": "show the change, by default that of --fix, and write nothing",
    "--force-exclude": "apply the excludes to files that are named, too",
}


def parse(parser: Parser, arguments: list[str]) -> Namespace:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="files and folders; by default, this folder")
    parser.add_argument("--format", choices=FORMATS, default="text", help="of the findings")
    changes = parser.add_mutually_exclusive_group()
    for name, help in _CHANGES.items():
        changes.add_argument(f"--{name}", dest="change", action="store_const", const=name, help=help)
    for name, help in _SWITCHES.items():
        parser.add_argument(name, action="store_true", help=help)
    parser.add_argument("--precision", metavar="EXPR", help="what a fix writes in the calls that state none")
    return parser.parse_intermixed_args(arguments)


def main(given: Namespace) -> int:
    change = given.change or ("fix" if given.diff else None)
    fixes = change in ("fix", "fix-findings")
    if given.precision is not None and not fixes:
        wrong_call("--precision is what a fix writes; add --fix or --diff, or --fix-findings")
    if fixes and not find_spec("libcst"):
        wrong_call("a fix needs LibCST; pip install libcst")
    try:
        if given.precision is not None:
            from dotwise.tools.lint.fixes import read_precision

            given.precision = read_precision(given.precision, plain=change == "fix-findings")
        finder = Finder(needs_git=bool(change) and not given.diff)
        files = finder.find(given.paths or ["."], given.force_exclude)
        jobs = [(path, given.strict or finder.is_strict(path)) for path in files]
    except ValueError as error:
        wrong_call(str(error))
    options = Options(change, given.diff, given.precision)
    outcomes = check_files(jobs)
    if change:
        from dotwise.tools.lint.changing import change_files

        change_files(outcomes, options)
    closed = [Outcome(each.filename).fail(SourceError.unreadable(each)) for each in finder.unreadable]
    clean = report([*closed, *outcomes], options, given.format)
    return WRONG_CALL if not all(map(os.path.lexists, given.paths)) else 0 if clean else FAILED_CHECK
