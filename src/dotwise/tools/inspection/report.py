"""The tables of `dotwise inspect`, and its checks.

A `Record` is one dot on one target, or a whole kernel that the compiler refused. Its first two fields are its
file and line. A dot is unasked if the call states no precision.
"""

import os
from collections.abc import Callable

from dotwise.hardware import find_target
from dotwise.tools.inspection.records import FMA, NOT_COMPILED, Record
from dotwise.tools.text import count, one_safe_line


def _in_tf32(record: Record) -> bool:
    """Return whether a dot runs in TF32, or in the single bfloat16 piece that "medium" may take."""
    return record.runs_as in ("tf32", "tf32rn", "bf16")


FAIL_ON_CHECKS: dict[str, Callable[[Record], bool]] = {
    "tf32": _in_tf32,
    "unasked": lambda record: _in_tf32(record) and not record.asked,
    "fma": lambda record: record.instruction == FMA,
    "refusal": lambda record: record.refusal is not None,
}
"""The test of a record for each name that `--fail-on` takes."""


def as_list(records: list[Record]) -> list[str]:
    """Lay out a program's dots, with a line for each."""
    rows = [
        (_place(each), each.function, each.operands or "", each.shape or "", _precision(each), _made(each))
        for each in records
    ]
    targets = sorted({each.target for each in records})
    if len(targets) > 1:
        rows = [(*row[:-1], f"{each.target}: {row[-1]}") for row, each in zip(rows, records, strict=True)]
    heading = ("dot", "in", "operands", "MxNxK", "precision", f"instruction on {', '.join(targets)}")
    return [*_table([heading, *dict.fromkeys(rows)]), *_footer(records)] if records else []


def side_by_side(records: list[Record], targets: list[str]) -> list[str]:
    """Lay out one kernel's dots, with a column for each target."""
    refused = {each.target for each in records if each.refusal}
    dots: dict[tuple, list[Record]] = {}
    for each in sorted((each for each in records if each.call), key=lambda each: each[:2]):
        dots.setdefault((_place(each), each.operands, each.shape), []).append(each)
    rows = [["dot", *targets]]
    for (place, operands, shape), found in dots.items():
        precisions, instructions = [place], [f"  {operands} {shape}"]
        for name in targets:
            made = [each for each in found if each.target == name and not each.refusal]
            precisions.append(" / ".join(map(_precision, made)) or ("refused" if name in refused else ""))
            instructions.append(" / ".join(map(_made, made)))
        rows += [precisions, instructions]
    return [*(_table(rows) if dots else []), *_footer(records)]


def summary(records: list[Record]) -> str:
    """Sum up the dots by their places in the source, each of which may be compiled for several tiles and
    types."""

    def places(check: Callable[[Record], bool]) -> int:
        return len({each[:2] for each in records if each.call and check(each)})

    if not (total := places(lambda _: True)):
        return "No dot was compiled."
    unasked = places(FAIL_ON_CHECKS["unasked"])
    return f"{count(total, 'dot')}: {places(_in_tf32)} in TF32, {unasked} of them unasked."


def failures(records: list[Record], checks: list[str]) -> list[str]:
    """Return a line for each place that fails one of the checks of `--fail-on`."""
    if checks and all(each.evidence == NOT_COMPILED for each in records):
        return ["--fail-on has nothing to check, since no dot was compiled"]
    failed = {
        name: dict.fromkeys(_place(each) for each in records if FAIL_ON_CHECKS[name](each)) for name in checks
    }
    return [
        one_safe_line(f"{place}: fails --fail-on {name}")
        for name, places in failed.items()
        for place in places
    ]


def _place(record: Record) -> str:
    return f"{record.path.removeprefix(os.path.join(os.getcwd(), ''))}:{record.line}"


def _precision(record: Record) -> str:
    if record.precision is None:
        return "exact" if record.call else ""
    other = f", runs as {record.runs_as}" * (record.runs_as not in (None, record.precision))
    return f"{record.precision} ({'asked' if record.asked else 'unasked'}){other}"


def _made(record: Record) -> str:
    """Return what the compiler has made of a dot."""
    return "refused" if record.refusal else record.instruction or "none: unused, or a repeat"


def _footer(records: list[Record]) -> list[str]:
    """Return the lines under a table: the kernels' resources, the refusals, and the limits of the
    evidence."""
    notes = [
        one_safe_line(f"{each.target} refuses {_place(each)}: {each.refusal}")
        for each in records
        if each.refusal
    ]
    if any(each.evidence == "table" for each in records):
        notes.append("Triton's interpreter compiles nothing, so these instructions are the hardware table's.")
    notes += [
        f"{each.target} is left out, since it has no compiler here; `dotwise info` describes its dots."
        for each in records
        if each.evidence == NOT_COMPILED
    ]
    return [*_resources(records), "", *dict.fromkeys(notes)]


def _resources(records: list[Record]) -> list[str]:
    """Lay out what each compiled kernel takes of its card."""
    rows = {
        (
            each.kernel,
            each.target,
            f"{each.shared_memory:,} of {find_target(each.target).shared_memory:,}",
            "unknown"
            if each.registers is None
            else f"{each.registers} of {find_target(each.target).registers}",
            "unknown" if each.spills is None else f"{each.spills:,}",
        ): None
        for each in records
        if each.shared_memory is not None
    }
    heading = ("kernel", "on", "shared memory, bytes", "registers", "spills, bytes")
    return ["", *_table([heading, *rows])] if rows else []


def _table(rows: list) -> list[str]:
    """Lay rows out with no cell cut or folded, so that a place or an instruction can be searched for."""
    cells = [[one_safe_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
