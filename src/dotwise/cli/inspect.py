"""`dotwise inspect`: list the dots that a program compiles, or those of one kernel on several GPUs."""

import json
import re
import sys
from argparse import Namespace

from dotwise.cli.options import FAILED_CHECK, Parser, check_program, wrong_call

_KERNEL = re.compile(r"(.+\.py)::(.*)", re.DOTALL)

_DETAILS = """\
programs:
  Options go before the program. Inductor's caches are off meanwhile, so torch.compile
  is slower. Under TRITON_INTERPRET=1 the target defaults to sm_90.

kernels:
  A static method is FILE.py::Class.kernel. Give each constexpr by position or as
  NAME=value. Intel's targets are left out, and the status is 1 if no target takes it.

json:
  The program's output goes to standard error. Each dot has path, line, function, target,
  call, operands, shape, precision, asked, runs_as, instruction, evidence and refusal,
  and its kernel's kernel, shared_memory, registers and spills.
"""


def parse(parser: Parser, arguments: list[str]) -> Namespace:
    parser.epilog = _DETAILS
    add = parser.add_argument
    add("--target", metavar="NAMES", help="interpret a program as on this GPU, or compile a kernel for these")
    add("--signature", metavar="TYPES", help='a kernel\'s arguments, as in "*fp32, i32, BLOCK=64"')
    add("--warps", type=int, help="a kernel's warps (default: its own, or 4)")
    checks = "exit with 1 on tf32, unasked, fma or refusal; repeatable"
    add("--fail-on", action="append", default=[], metavar="CHECK", help=checks)
    parser.add_format()
    given = parser.parse_with_program(arguments, "a script, a module after -m, or FILE.py::KERNEL")
    # A kernel has no arguments of its own, so our options may follow it.
    if not given.module and _KERNEL.fullmatch(given.program):
        given.arguments = parser.parse_args(given.arguments, given).rest
    return given


def main(given: Namespace) -> int:
    """List the dots that a program or a kernel compiles, and return the exit status."""
    from dotwise.tools.inspection import launch, report
    from dotwise.tools.inspection.records import NOT_COMPILED, Record

    program, module, arguments, warps = given.program, given.module, given.arguments, given.warps
    checks, targets = [name for each in given.fail_on for name in _split(each)], _read_targets(given.target)
    if unknown := [name for name in checks if name not in report.FAIL_ON_CHECKS]:
        wrong_call(f"unknown check {unknown[0]!r} for --fail-on; use {', '.join(report.FAIL_ON_CHECKS)}")

    found: list[Record]
    if kernel := None if module else _KERNEL.fullmatch(program):
        _check_kernel_call(kernel[1], arguments, targets, warps)
        try:
            found = launch.compile_for(targets, kernel[1], kernel[2], given.signature or "", warps)
        except ValueError as error:
            wrong_call(str(error))
        failed = {each.target for each in found if each.refusal or each.evidence == NOT_COMPILED}
        status = FAILED_CHECK * (failed == set(targets))
        lines = report.side_by_side(found, targets)
    else:
        if given.signature is not None or warps is not None or len(targets) > 1:
            wrong_call(
                "--signature, --warps and several targets are for one kernel; name it as FILE.py::KERNEL"
            )
        check_program(program, module)
        command = ["-m" if module else "--", program, *arguments]
        status, found = launch.run_watched(command, next(iter(targets), None), quiet=given.format == "json")
        lines = report.as_list(found)

    if given.format == "json":
        print(json.dumps([each._asdict() for each in found], indent=2), flush=True)
    else:
        print(*lines, report.summary(found), sep="\n", flush=True)
    if failures := report.failures(found, checks):
        print(*failures, sep="\n", file=sys.stderr)
    return status or FAILED_CHECK * bool(failures)


def _split(names: str) -> list[str]:
    return list(dict.fromkeys(each.strip() for each in names.split(",")))


def _read_targets(names: str | None) -> list[str]:
    """Return the targets in a list with commas, or exit if one is unknown."""
    from dotwise.hardware import TARGETS, is_target_name

    targets = [] if names is None else _split(names)
    if unknown := [name for name in targets if not is_target_name(name)]:
        wrong_call(f"unknown target {unknown[0]!r}; use one of {', '.join(TARGETS)}")
    return targets


def _check_kernel_call(path: str, arguments: list[str], targets: list[str], warps: int | None) -> None:
    """End with a wrong call unless the options suit the compiling of one kernel."""
    from dotwise.hardware.toolchain import triton_shortfall

    check_program(path, module=False)
    if arguments:
        wrong_call(
            f"a kernel takes no argument {arguments[0]!r}; give its types as one --signature, in quotes"
        )
    if not targets:
        wrong_call("name the GPUs to compile for, as in --target sm_90,gfx942")
    if warps is not None and (warps < 1 or warps.bit_count() > 1):
        wrong_call(f"a kernel cannot have {warps} warps; use a power of two")
    if shortfall := triton_shortfall():
        wrong_call(shortfall)
