"""The report's table and its closing sentences, for the terminal and for the page."""

from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dotwise.tools.run.ledger import OUT_OF_REACH, PYTORCH, Tally
from dotwise.tools.run.report import ROUTED, Report, reach
from dotwise.tools.text import plain

MOST_ROWS = 30
WIDE = 140
"""The terminal's width under which the reasons stand below the table."""
WORDS = ("where", "pass", "shape", "route", "why")
"""The headings of the columns that hold no numbers."""
_LOST = "Some calls may be missing: the temporary folder was cleaned or could not be written during the run."


class Line(NamedTuple):
    where: str
    direction: str
    shape: str
    route: str
    why: str


def lines_of(report: Report, most: int) -> dict[Line, Tally]:
    """Group the report's rows into lines. Like layers share a line if there would be more than `most`."""
    for short in (False, True):
        name = report.namer(short)
        lines = report.grouped(lambda x: Line(name(x), x.direction, x.shape, x.route, x.why))  # noqa: B023
        if len(lines) <= most:
            break
    return lines


def cells(report: Report, line: Line, tally: Tally) -> dict[str, str]:
    """Return a line's cells by their headings."""
    errors = {
        "error": f"{tally.error:.1e}",
        "PyTorch's": f"{tally.their_error:.1e}",
        "of bound": f"{tally.share:.1%}",
    }
    return {
        "where": plain(line.where),
        "pass": line.direction,
        "shape": line.shape,
        "calls": str(tally.calls),
        "FLOPs": f"{report.of_flops(tally):.1%}",
        "time": f"{report.of_time(tally):.1%}",
        "route": line.route,
        **{name: text if tally.checked else "" for name, text in errors.items() if report.request.check},
        "why": plain(line.why),
    }


def print_summary(report: Report, console: Console) -> None:
    lines, notes = list(lines_of(report, MOST_ROWS).items()), []
    if lines:
        console.print(_table([cells(report, *each) for each in lines[:MOST_ROWS]], console.width >= WIDE))
    if rest := lines[MOST_ROWS:]:
        share = sum(report.of_time(tally) for _, tally in rest)
        notes.append(f"{len(rest)} more rows take {share:.1%} of the time; --output saves them all.")
    if console.width < WIDE:
        left = (line for line, _ in lines[:MOST_ROWS] if line.route in (PYTORCH, OUT_OF_REACH))
        notes += [f"{x.shape}: {plain(why)}." for why, x in {x.why: x for x in reversed(list(left))}.items()][
            ::-1
        ]
    console.print(Text("\n".join([*notes, *sentences(report)])), soft_wrap=True)


def _table(rows: list[dict[str, str]], with_reasons: bool) -> Table:
    headings = [each for each in rows[0] if with_reasons or each != "why"]
    table = Table(
        title="dotwise", title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True
    )
    for each in headings:
        folds = each in ("where", "shape", "why")
        table.add_column(
            each, justify="left" if each in WORDS else "right", overflow="fold", no_wrap=not folds
        )
    for row in rows:
        table.add_row(*(Text(row[each]) for each in headings))
    return table


def sentences(report: Report) -> list[str]:
    verdict, lost = [_verdict(report)] if report.request.check else [], [] if report.complete else [_LOST]
    if not report.rows:
        return [*verdict, *(lost or ["The program multiplied no matrices."])]
    found = report.grouped(reach)
    parts = [found.get(each, Tally()) for each in (ROUTED, PYTORCH, OUT_OF_REACH)]
    other = report.of_time(Tally(seconds=report.whole.other_seconds))
    result = [f"{report.processes} processes are taken together."] * (report.processes > 1)
    result += [
        "Of the FLOPs, {:.0%} were routed, {:.0%} left to PyTorch and {:.0%} out of reach.".format(
            *map(report.of_flops, parts)
        ),
        "Of the time, {:.0%} was routed, {:.0%} left to PyTorch, {:.0%} out of reach and {:.0%} other "
        "work.".format(*map(report.of_time, parts), other),
    ]
    if report.unasked:
        result.append(_unasked(report, report.unasked))
    return [*result, *lost, *verdict, _gain(report)]


def _unasked(report: Report, tally: Tally) -> str:
    error = f", with errors up to {tally.error:.1e}" if tally.checked else ""
    ran = "would run" if report.request.target else "ran"
    return (
        f"Convolutions with {report.of_flops(tally):.0%} of the FLOPs {ran} at TF32's precision{error}. "
        "That is PyTorch's default for them; --precision highest gives float32's."
    )


def _verdict(report: Report) -> str:
    if report.failures:
        name = report.namer(short=False)
        places = dict.fromkeys(f"{kind.shape} in {plain(name(kind))}" for kind in report.failures)
        return f"FAILED: outside the error bound at {', '.join(places)}."
    if report.whole.unchecked or not report.complete:
        return "FAILED: some of the calls could not be checked."
    if count := report.whole.checked:
        calls = "calls" if report.unasked else "routed calls"
        return f"Checked against float64: {count} of the {calls}, all within the bound. Errors are normwise."
    if ROUTED in report.grouped(reach) and not report.request.target:
        return "FAILED: no routed call had a finite result to check."
    return "FAILED: no call was routed here, so none was checked. On a CPU, name a scheme with --precision."


def _gain(report: Report) -> str:
    if report.gain is None:
        return (
            "Nothing could be made faster: no product ran on a CUDA or ROCm GPU. "
            "--target sm_90 predicts the gain on an H100."
        )
    how = "Predicted for" if report.request.target else "Measured on"
    return (
        f"{how} {' and '.join(report.gpus)}: dotwise makes it {report.gain:.2f} times as fast, "
        f"{_duration(report.seconds)} in place of {_duration(report.plain_seconds)}."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
