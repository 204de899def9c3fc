"""`dotwise inspect`."""

import json
import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dotwise.cli.options import FAILED_CHECK, Format
from dotwise.cli.run import check_program

_KERNEL = re.compile(r"(.+\.py)::(.*)", re.DOTALL)


class InspectCommand(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """What follows a program is the program's own. What follows a kernel is ours."""
        first = next((each for each in arguments if each == "-m" or ".py" in each), "")
        context.allow_interspersed_args = bool(_KERNEL.fullmatch(first))
        return super().parse_args(context, arguments)


def inspect(
    context: typer.Context,
    program: Annotated[str, typer.Argument(help="A script, with -m a module, or FILE.py::KERNEL.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="Run a program in Triton's interpreter as on this GPU, or compile a kernel for these.",
        ),
    ] = None,
    signature: Annotated[
        str | None, typer.Option(metavar="TYPES", help='A kernel\'s arguments, as in "*fp32, i32, BLOCK=64".')
    ] = None,
    warps: Annotated[int | None, typer.Option(help="A kernel's warps.", show_default="its own, or 4")] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="Exit with 1 on tf32, unasked, fma or refusal. Repeatable."),
    ] = None,
    format: Annotated[Format, typer.Option(help="How to print the dots.")] = Format.table,
) -> int:
    """List the dots that a program compiles, or what one kernel becomes on several GPUs."""
    from dotwise.tools.inspection import launch, report
    from dotwise.tools.inspection.records import Record

    checks, targets = (
        [name for each in fail_on or () for name in _split(each)],
        _read_targets(context, target),
    )
    if unknown := [name for name in checks if name not in report.CHECKS]:
        context.fail(f"unknown check {unknown[0]!r} for --fail-on; use {', '.join(report.CHECKS)}")

    found: list[Record]
    if kernel := None if module else _KERNEL.fullmatch(program):
        _check_kernel_call(context, kernel[1], arguments, targets, warps)
        try:
            found = launch.compile_for(targets, kernel[1], kernel[2], signature or "", warps)
        except ValueError as error:
            context.fail(str(error))
        status = FAILED_CHECK * ({each.target for each in found if each.refusal} == set(targets))
        lines = report.side_by_side(found, targets)
    else:
        if signature is not None or warps is not None or len(targets) > 1:
            context.fail(
                "--signature, --warps and several targets are for one kernel; name it as FILE.py::KERNEL"
            )
        check_program(context, program, module)
        command = ["-m" if module else "--", program, *(arguments or [])]
        status, found = launch.run_watched(command, next(iter(targets), None), quiet=format is Format.json)
        lines = report.as_list(found)

    if format is Format.json:
        print(json.dumps([each._asdict() for each in found], indent=2), flush=True)
    else:
        print(*lines, report.summary(found), sep="\n", flush=True)
    if failures := report.failures(found, checks):
        print(*failures, sep="\n", file=sys.stderr)
    return status or FAILED_CHECK * bool(failures)


def _split(names: str) -> list[str]:
    return list(dict.fromkeys(each.strip() for each in names.split(",")))


def _read_targets(context: typer.Context, names: str | None) -> list[str]:
    from dotwise.hardware import TARGETS, is_target_name

    targets = [] if names is None else _split(names)
    if unknown := [name for name in targets if not is_target_name(name)]:
        context.fail(f"unknown target {unknown[0]!r}; use one of {', '.join(TARGETS)}")
    return targets


def _check_kernel_call(
    context: typer.Context, path: str, arguments: list[str] | None, targets: list[str], warps: int | None
) -> None:
    from dotwise.hardware.toolchain import triton_shortfall

    check_program(context, path, False)
    if arguments:
        context.fail(
            f"a kernel takes no argument {arguments[0]!r}; give its types as one --signature, in quotes"
        )
    if not targets:
        context.fail("name the GPUs to compile for, as in --target sm_90,gfx942")
    if warps is not None and (warps < 1 or warps.bit_count() > 1):
        context.fail(f"a kernel cannot have {warps} warps; use a power of two")
    if shortfall := triton_shortfall():
        context.fail(shortfall)
