"""`dotwise lint`. It runs before every commit, so a check imports nothing but the standard library.

An `Outcome` holds one file's findings, notes and errors.
"""

import os
import sys
from argparse import Namespace
from importlib.util import find_spec

from dotwise.cli.options import FAILED_CHECK, WRONG_CALL, Parser, wrong_call
from dotwise.tools.lint.checking import Options, Outcome, check_files
from dotwise.tools.lint.files import Finder
from dotwise.tools.lint.output import FORMATS, report
from dotwise.tools.lint.source import SourceError
from dotwise.tools.text import one_safe_line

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

_DETAILS = """\
what it reads:
  Types are traced through casts, arithmetic, branches and @triton.jit helpers, and a
  precision through defaults, locals, conditions, launches and autotuning configurations.
  Inside a kernel, a tl that another module hands on is taken for Triton's. A file that
  is unreadable, over 32 MiB, over 500 levels deep, or of a syntax that this Python
  cannot parse gets one line on standard error. The summary counts DW003 dots even
  without --strict. An exclude is a name at any depth, or a path from its own folder.

json:
  A list of objects with path, line, column, code and message, and in a notebook cell.

fixes:
  Without --strict, dots whose type the caller decides stay as they are. Triton's plain
  interpreter refuses bf16x3 and bf16x6. In a repository, fixing a folder needs git.
  Under --fix, allow_tf32=True becomes "tf32", which steps up on a GPU without TF32. It
  leaves a call with max_num_imprecise_acc, or with an out_dtype that may be float16.
  The status is 1 if a call is left because tl_dot may refuse its precision, or because
  a new parameter cannot reach its kernel: no launch is among the files, or the kernel
  is handed on as a value. The key of an autotuner is never changed.
"""


def parse(parser: Parser, arguments: list[str]) -> Namespace:
    parser.epilog = _DETAILS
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
    """Check or fix the given files, and return the exit status."""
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
        finder = Finder()
        files = finder.find(given.paths or ["."], given.force_exclude)
        jobs = [(path, given.strict or finder.is_strict(path)) for path in files]
    except ValueError as error:
        wrong_call(str(error))
    if finder.git_failure:
        if change and not given.diff:
            wrong_call(f"{finder.git_failure}; name the files to change")
        print(one_safe_line(f"warning: {finder.git_failure}, so they are checked too"), file=sys.stderr)
    options = Options(change, given.diff, given.precision)
    outcomes = check_files(jobs)
    if change:
        from dotwise.tools.lint.changing import change_files

        change_files(outcomes, options)
    closed = [Outcome(each.filename).fail(SourceError.unreadable(each)) for each in finder.unreadable]
    clean = report([*closed, *outcomes], options, given.format)
    return WRONG_CALL if not all(map(os.path.lexists, given.paths)) else 0 if clean else FAILED_CHECK
