"""`dotwise info`: describe this machine, a GPU architecture, or what `tl_dot` makes of one tile."""

import json
from argparse import Namespace
from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING

from dotwise.cli.options import Parser, wrong_call

if TYPE_CHECKING:
    from dotwise.hardware import Target
    from dotwise.tools.info.dot import DotReport
    from dotwise.tools.info.machine import MachineReport
    from dotwise.tools.info.target import TargetReport


def parse(parser: Parser, arguments: list[str]) -> Namespace:
    add = parser.add_argument
    add("target", nargs="?", help="an architecture such as sm_90, gfx942 or pvc, or a GPU such as cuda:1")
    add("--dot", metavar="MxNxK", help="tell what tl_dot makes of this tile, or of BATCHxMxNxK")
    add("--dtype", metavar="NAME", help="the dtype of the dot's operands (default: float32)")
    add("--precision", metavar="NAME", help="the dot's precision (default: ieee)")
    add("--warps", type=int, help="the warps of the dot's kernel (default: 4)")
    parser.add_format()
    return parser.parse_args(arguments)


def main(given: Namespace) -> int:
    """Describe this machine, a target or one dot, and return the exit status."""
    from dotwise.hardware import toolchain
    from dotwise.tools.info.dot import describe_dot
    from dotwise.tools.info.target import describe_target

    report: MachineReport | TargetReport | DotReport
    target, dot, dtype, precision, warps = given.target, given.dot, given.dtype, given.precision, given.warps
    triton = toolchain.table_version()
    if dot is None and (dtype, precision, warps) != (None, None, None):
        wrong_call("--dtype, --precision and --warps describe a dot; add its tile, such as --dot 16x16x16")
    try:
        if dot is not None:
            warps = 4 if warps is None else warps
            report = describe_dot(_find(target), triton, dot, dtype or "float32", precision or "ieee", warps)
        elif target is not None:
            report = describe_target(_find(target), triton)
        else:
            from dotwise.tools.info.machine import describe_machine

            report = describe_machine()
    except ValueError as error:
        wrong_call(str(error))
    if given.format == "json":
        print(json.dumps(asdict(report), indent=2))
    else:
        print(*(_section(heading, rows) for heading, rows in report.sections().items()), sep="\n\n")
    return 0


def _find(name: str | None) -> "Target":
    """Return the target of that name, or that of one of this machine's GPUs."""
    from dotwise.hardware import TARGETS, find_target, is_target_name

    if name is not None and is_target_name(name):
        return find_target(name)
    from dotwise.hardware.devices import locate

    if (target := locate(name).target()) is None:
        what = "this machine has no GPU" if name is None else f"{name!r} is not a GPU of this machine"
        raise ValueError(f"{what}; name a target ({', '.join(TARGETS)})")
    return target


def _section(heading: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0) + 4
    lines = (f"  {name}".ljust(width) + indent(text, " " * width).lstrip() for name, text in rows.items())
    return "\n".join([heading, *lines])
