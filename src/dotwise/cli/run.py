"""`dotwise run`."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from dotwise.cli.options import FAILED_CHECK
from dotwise.hardware import TARGETS, is_target_name
from dotwise.numerics.schemes import lookup
from dotwise.ops.names import NAMES, check_names
from dotwise.tools import processes
from dotwise.tools.files import writable_target
from dotwise.tools.run.request import Request


def run(
    context: typer.Context,
    program: Annotated[
        str, typer.Argument(help="A script, a launcher such as torchrun, or with -m a module.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    precision: Annotated[
        str | None, typer.Option(metavar="NAME", help="A level or a scheme. By default, PyTorch's setting.")
    ] = None,
    ops: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help=f"Take only these, with commas between: {', '.join(NAMES)}."),
    ] = None,
    report: Annotated[
        bool, typer.Option("--report", help="End with each module's time and route, and the gain.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Also hold a sample of the routed calls against float64.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="Predict the report for this GPU, such as sm_90.")
    ] = None,
    output: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Save the report as .json or .html. Repeatable.")
    ] = None,
) -> Callable[[], NoReturn]:
    """Run a Python program with dotwise enabled, in every process that it starts."""
    try:
        if precision is not None:
            lookup(precision)
        names = check_names([x.strip() for each in ops for x in each.split(",")] if ops else None)
    except ValueError as error:
        context.fail(str(error))
    known = [name for name, each in TARGETS.items() if each.rates]
    if target is not None and target not in known:
        problem = (
            f"dotwise gains nothing on {target}" if is_target_name(target) else f"unknown target {target!r}"
        )
        context.fail(f"{problem}; the gain can be predicted for {', '.join(known)}")
    outputs = [_checked_output(context, path) for path in output or ()]

    name = [*(["-m"] if module else []), program]
    if not module and not os.path.exists(program) and (launcher := shutil.which(program)):
        command = [launcher, *(arguments or [])]
    else:
        check_program(context, program, module)
        command = [*processes.python(), *([] if module else ["--"]), *name, *(arguments or [])]
    request = Request(precision, check, target, ops=names)
    if report or check or target or outputs:
        return partial(_report, command, name, request, outputs)
    return partial(processes.become, command, request.as_variables())


def check_program(context: typer.Context, program: str, module: bool) -> None:
    if not module and not os.access(program, os.R_OK):
        context.fail(f"cannot read {program!r}; name a Python file, or a module after -m")
    if module and not _can_import(program.partition(".")[0]):
        context.fail(f"there is no module named {program!r}")


def _can_import(name: str) -> bool:
    return bool(name and (PathFinder.find_spec(name, [os.getcwd()]) or find_spec(name)))


def _checked_output(context: typer.Context, path: Path) -> Path:
    """Now, and not after hours of training."""
    from dotwise.tools.run.supervisor import WRITERS

    if path.suffix.lower() not in WRITERS:
        context.fail(f"cannot tell the format of {str(path)!r}; end its name in {' or '.join(WRITERS)}")
    try:
        folder = writable_target(path).parent
    except OSError as error:
        context.fail(f"cannot write {str(path)!r}: {error.strerror}")
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        context.fail(f"cannot write {str(path)!r}; name a file in a folder that exists and can be written")
    return path


def _report(command: list[str], name: list[str], request: Request, outputs: list[Path]) -> NoReturn:
    from dotwise.tools.run.supervisor import run_and_report

    status, failed = run_and_report(command, name, request, outputs)
    processes.end_with(status or FAILED_CHECK * failed)
