"""The report's tables, for the terminal and for the page, and the report as text.

A ledger holds one process's rows. Each row is a `Kind` of call: a module, pass, shape and route. Its `Tally`
holds its counts, times and errors. The steady rows are those of the program's repeated steps, and the
report's `row_namer` names a row by its module, or else by its line.

A route is a scheme, PyTorch's kernel, or `OUT_OF_REACH` where the drop-in cannot take the call. A tally's
`share` is its worst error over its bound.

A call is coarse if it errs more than float32, and its culprit is the library or the kind of dot that ran it.
"""

from collections import defaultdict
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dotwise.tools.run.cures import advice_for
from dotwise.tools.run.ledger import OUT_OF_REACH, PYTORCH, TRITON_KERNEL, Kind, Tally
from dotwise.tools.run.report import Report, short_path
from dotwise.tools.run.verdict import DTYPES_OF_16_BITS, notes, verdict
from dotwise.tools.text import count, one_safe_line

MOST_ROWS, MOST_NAMES = 30, 3
PIPE_WIDTH = 200
"""The width of the text where no terminal gives one."""
WIDE = 140
"""The terminal's width under which the reasons stand below the table."""
LEAST_SHARE = 0.0005
"""A smaller share of the time would be shown as 0.0%."""
NUMBER_COLUMNS = ("calls", "FLOPs", "time", "error", "PyTorch's", "of bound")
"""The headings of the columns that hold numbers."""

Cells = dict[str, str]
"""A row's cells by their headings."""


class Line(NamedTuple):
    """A line of the table of calls, which may join several rows of the ledger."""

    where: str
    direction: str
    shape: str
    route: str
    why: str


def lines_of(report: Report, most: int) -> dict[Line, Tally]:
    """Group the steps' calls into lines. Past `most`, like layers share a line, and then all shapes."""
    for short, by_shape in ((False, True), (True, True), (True, False)):
        lines = _lines(report, short, by_shape)
        if sum(report.of_time(each) >= LEAST_SHARE for each in lines.values()) <= most:
            break
    return lines


def _lines(report: Report, short: bool, by_shape: bool) -> dict[Line, Tally]:
    """Group the report's calls into the table's lines, and add up each line's counts."""
    name, members = report.row_namer(short), defaultdict[Line, list[Kind]](list)

    def key(kind: Kind) -> Line:
        if kind.dtype in DTYPES_OF_16_BITS:
            return Line(
                f"all in {kind.dtype}", "", "", PYTORCH, "16-bit products already use the tensor cores"
            )
        line = Line(name(kind), kind.direction, kind.shape * by_shape, kind.route, kind.why * by_shape)
        members[line].append(kind)
        return line

    def described(line: Line) -> Line:
        if by_shape or line not in members:
            return line
        shapes, longest = {each.shape for each in members[line]}, members[line][0]
        return line._replace(
            shape=count(len(shapes), "shape") if shapes > {longest.shape} else longest.shape, why=longest.why
        )

    return {described(line): tally for line, tally in report.grouped(key, report.steady).items()}


def call_rows(report: Report, most: int) -> tuple[list[Cells], list[str]]:
    """Return the rows of the table of calls, and a note on any that are left out."""
    lines = list(lines_of(report, most).items())
    shown = [each for each in lines if report.of_time(each[1]) >= LEAST_SHARE][:most]
    rest = lines[len(shown) :]
    left_out = (
        f"{count(len(rest), 'more row')} with {share(sum(report.of_time(x) for _, x in rest))} of the time"
    )
    return [_cells(report, *each) for each in shown], [f"The JSON has {left_out}."] * bool(rest)


def _cells(report: Report, line: Line, tally: Tally) -> Cells:
    """Return the text of one row of the report, by column heading."""
    errors = {
        "error": f"{tally.error:.1e}",
        "PyTorch's": f"{tally.their_error:.1e}",
        "of bound": share(tally.share),
    }
    return {
        "where": one_safe_line(line.where),
        "pass": line.direction,
        "shape": one_safe_line(line.shape),
        "calls": str(tally.calls),
        "FLOPs": share(report.of_flops(tally)) if tally.flops else "",
        "time": share(report.of_time(tally)),
        "route": line.route,
        **{name: text if tally.checked else "" for name, text in errors.items() if report.whole.checked},
        "why": one_safe_line(line.why),
    }


def share(part: float) -> str:
    return f"{part:.1%}" if part >= LEAST_SHARE else "<0.1%"


def coarse_rows(report: Report) -> list[Cells]:
    """Return the rows of the list of what is coarser than float32, one for each culprit and line."""
    name = report.row_namer(short=len({kind.module for kind in report.coarse}) > MOST_NAMES)
    members = defaultdict[tuple[str, str], dict[str, None]](dict)
    for kind in report.coarse:
        inside = (
            f"{kind.shape}, as {kind.why}"
            if kind.route == TRITON_KERNEL
            else name(kind)
            if kind.model
            else ""
        )
        members[kind.coarse or "", short_path(kind.source or "?")].setdefault(inside)
    return [
        {
            "coarser than float32": what,
            "line": one_safe_line(source),
            "in": one_safe_line(
                ", ".join([*filter(None, inside)][:MOST_NAMES]) + ", …" * (len(inside) > MOST_NAMES)
            ),
            "cure": advice_for(report.request, what),
        }
        for (what, source), inside in members.items()
    ]


def print_summary(report: Report, console: Console) -> None:
    """Print the verdict, the list of what is coarse, the table of calls and the notes."""

    def say(lines: list[str]) -> None:
        console.print(Text("\n".join(lines)), soft_wrap=True)

    say(verdict(report))
    (calls, left_out), is_wide = call_rows(report, MOST_ROWS), console.width >= WIDE
    if coarse := coarse_rows(report):
        console.print("", _table(coarse), sep="\n")
    if calls:
        console.print("", _table(calls, () if is_wide else ("why",)), sep="\n")
    left = {row["why"]: row["shape"] for row in reversed(calls) if row["route"] in (PYTORCH, OUT_OF_REACH)}
    reasons = [] if is_wide else [f"{shape or '16 bits'}: {why}." for why, shape in reversed(left.items())]
    if lines := [*left_out, *reasons, *notes(report)]:
        say(["", *lines])


def _table(rows: list[Cells], without: tuple[str, ...] = ()) -> Table:
    """Return the rows as a table for the terminal, less the columns in `without`."""
    headings = [each for each in rows[0] if each not in without]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for each in headings:
        is_short = each in (*NUMBER_COLUMNS, "pass", "route")
        table.add_column(
            each, justify="right" if each in NUMBER_COLUMNS else "left", overflow="fold", no_wrap=is_short
        )
    for row in rows:
        table.add_row(*(Text(row[each]) for each in headings))
    return table
