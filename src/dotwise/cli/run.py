"""`dotwise run`: start a program with dotwise enabled, and report on it if that is asked for.

A `Request` holds the options of one run. `become` replaces this process by the program.
"""

import os
import shutil
from argparse import Namespace
from pathlib import Path
from typing import NoReturn

from dotwise.cli.options import FAILED_CHECK, Parser, check_program, wrong_call
from dotwise.hardware.table import check_predictable
from dotwise.numerics.schemes import lookup
from dotwise.ops.names import NAMES, check_names
from dotwise.tools import processes
from dotwise.tools.files import writable_target
from dotwise.tools.run.request import Request

_DETAILS = """\
json:
  version is 1. program, precision, target, processes and gpus say what ran, and where.
  program leaves out the arguments, which may hold a secret.

  seconds is the steps' time under dotwise, summed over the processes. other_seconds is
  the part that no row holds, other_work that part by operator, and setup_seconds the
  time that is left out.

  gain, gain_over_float32 and tf32_gain are null with neither a GPU nor a target, and
  slow_host_gain is for a prediction alone. coarse has each coarse line's what, source
  and cure, and unseen what a prediction could not see. check is "passed", "failed", or
  null without --check.

  Each of the rows has model, module, source, direction, shape, dtype, route, why,
  coarse, setup, gpu, calls, flops, seconds, plain_seconds (without dotwise),
  share_of_flops, share_of_time, checked, error, torch_error and share_of_bound.
"""


def parse(parser: Parser, arguments: list[str]) -> Namespace:
    parser.epilog = _DETAILS
    add = parser.add_argument
    add("--precision", metavar="NAME", help="a level or a scheme (default: PyTorch's setting)")
    add(
        "--ops",
        action="append",
        metavar="NAMES",
        help=f"take only these, with commas between: {', '.join(NAMES)}",
    )
    add("--report", action="store_true", help="end with each module's time and route, and the gain")
    add("--check", action="store_true", help="also hold a sample of the routed calls against float64")
    add("--target", metavar="NAME", help="predict the report for this GPU, such as sm_90")
    saving = "save the report as .json or .html; repeatable"
    add("--output", action="append", default=[], type=Path, metavar="FILE", help=saving)
    return parser.parse_with_program(arguments, "a script, a launcher such as torchrun, or a module after -m")


def main(given: Namespace) -> NoReturn:
    """Check the options, run the program under the drop-in, and exit."""
    program, module, target = given.program, given.module, given.target
    try:
        if given.precision is not None:
            lookup(given.precision)
        names = check_names([x.strip() for each in given.ops for x in each.split(",")] if given.ops else None)
        if target is not None:
            check_predictable(target)
    except ValueError as error:
        wrong_call(str(error))
    if not module and program.lower().endswith(".ipynb"):
        wrong_call(
            f"{program!r} is a notebook. Put `with dotwise.report() as found:` around its steps, "
            "or run it whole as `dotwise run --report jupyter execute NOTEBOOK`"
        )
    outputs = [_checked_output(path) for path in given.output]

    name = [*(["-m"] if module else []), program]
    if not module and not os.path.exists(program) and (launcher := shutil.which(program)):
        command = [launcher, *given.arguments]
    else:
        check_program(program, module)
        command = [*processes.python(), *([] if module else ["--"]), *name, *given.arguments]
    request = Request(given.precision, given.check, target, ops=names)
    if given.report or given.check or target or outputs:
        _report(command, name, request, outputs)
    processes.become(command, request.as_variables())


def _checked_output(path: Path) -> Path:
    """Refuse a report's file now, and not after hours of training."""
    from dotwise.tools.run.saving import check_suffix

    try:
        check_suffix(path)
        folder = writable_target(path).parent
    except ValueError as error:
        wrong_call(str(error))
    except OSError as error:
        wrong_call(f"cannot write {str(path)!r}: {error.strerror}")
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        wrong_call(f"cannot write {str(path)!r}; name a file in a folder that exists and can be written")
    return path


def _report(command: list[str], name: list[str], request: Request, outputs: list[Path]) -> NoReturn:
    """Run the program under a supervisor that reports on it. Exit as it does, or with 1 if a check fails."""
    from dotwise.tools.run.supervisor import run_and_report

    status, failed = run_and_report(command, name, request, outputs)
    processes.end_with(status or FAILED_CHECK * failed)
