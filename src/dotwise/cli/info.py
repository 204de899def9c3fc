"""`dotwise info`."""

import json
from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from dotwise.cli.options import Format

if TYPE_CHECKING:
    from dotwise.hardware import Target
    from dotwise.tools.info.dot import DotReport
    from dotwise.tools.info.machine import MachineReport
    from dotwise.tools.info.target import TargetReport


def info(
    context: typer.Context,
    target: Annotated[
        str | None,
        typer.Argument(help="An architecture such as sm_90, gfx942 or pvc, or a GPU such as cuda:1."),
    ] = None,
    dot: Annotated[
        str | None, typer.Option(metavar="MxNxK", help="Tell what tl_dot makes of this tile, or BATCHxMxNxK.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="The dot's operands.", show_default="float32")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="NAME", help="The dot's precision.", show_default="ieee")
    ] = None,
    warps: Annotated[
        int | None, typer.Option(help="The warps of the dot's kernel.", show_default="4")
    ] = None,
    format: Annotated[Format, typer.Option(help="How to print the answer.")] = Format.table,
) -> None:
    """Show this machine's devices and precision, a target's facts, or what one dot becomes."""
    from dotwise.hardware import toolchain
    from dotwise.tools.info.dot import describe_dot
    from dotwise.tools.info.target import describe_target

    report: MachineReport | TargetReport | DotReport
    triton = toolchain.table_version()
    if dot is None and (dtype, precision, warps) != (None, None, None):
        context.fail("--dtype, --precision and --warps describe a dot; add its tile, such as --dot 16x16x16")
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
        context.fail(str(error))
    if format is Format.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print(*(_section(heading, rows) for heading, rows in report.sections().items()), sep="\n\n")


def _find(name: str | None) -> "Target":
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
