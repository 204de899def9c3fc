"""`dotwise run`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from dotwise.cli.options import FAILED_CHECK, WRONG_CALL
from dotwise.numerics.schemes import lookup
from dotwise.tools.run.program import after_import, run_program

if TYPE_CHECKING:
    from dotwise.tools.run.ledger import Ledger

PIPE_WIDTH = 160


def run(
    context: typer.Context,
    program: Annotated[str, typer.Argument(help="A script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    precision: Annotated[
        str | None, typer.Option(metavar="NAME", help="A level or a scheme. By default, PyTorch's setting.")
    ] = None,
    report: Annotated[bool, typer.Option("--report", help="End with each shape's route, and why.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Also hold a sample of the routed calls against float64.")
    ] = False,
) -> Callable[[], str | int | None]:
    """Run a Python program with dotwise enabled."""
    try:
        if precision is not None:
            lookup(precision)
    except ValueError as error:
        context.fail(str(error))
    check_program(context, program, module)
    return partial(_supervise, program, arguments or [], module, precision, report or check, check)


def check_program(context: typer.Context, program: str, module: bool) -> None:
    if not module and not os.access(program, os.R_OK):
        context.fail(f"cannot read {program!r}; name a Python file, or a module after -m")
    if module and not _can_import(program.partition(".")[0]):
        context.fail(f"there is no module named {program!r}")


def _can_import(name: str) -> bool:
    return bool(name and (PathFinder.find_spec(name, [os.getcwd()]) or find_spec(name)))


def _supervise(
    program: str, arguments: list[str], module: bool, precision: str | None, report: bool, check: bool
) -> str | int | None:
    ledgers: list[Ledger] = []

    def start() -> None:
        from dotwise.override import switch

        try:
            switch.enable(precision)
        except RuntimeError as error:
            print(f"dotwise: {error}", file=sys.stderr)
            sys.exit(WRONG_CALL)
        if report:
            from dotwise.tools.run.ledger import Ledger

            ledgers.append(Ledger(check))
            switch.watch(ledgers[0])

    after_import("torch", start)
    process, status = os.getpid(), run_program(program, arguments, module)
    if not report or os.getpid() != process:
        return status
    if not ledgers:
        print("dotwise: the program did not import torch, so there is nothing to report", file=sys.stderr)
        return status
    from dotwise.tools.run.summary import failures, print_summary

    sys.stdout.flush()
    print_summary(ledgers[0], Console(stderr=True, width=None if sys.stderr.isatty() else PIPE_WIDTH))
    return status or (FAILED_CHECK if failures(ledgers[0]) else 0)
