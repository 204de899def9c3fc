"""The report's chart, in SVG: each module's time with and without dotwise, and its error.

Each row of the report is a `Kind` of call, with a tally of its counts, times and errors. A tally's
`plain_seconds` are its time without dotwise. The `steady` rows are those of the program's steps, without its
set-up, and the report's `row_namer` names a row by its module, or else by its line.

A module is coarse if it errs more than float32.
"""

from collections.abc import Iterator
from html import escape
from math import log10

from dotwise.tools.run.ledger import Kind, Tally, total
from dotwise.tools.run.report import Report
from dotwise.tools.run.summary import LEAST_SHARE
from dotwise.tools.run.verdict import DTYPES_OF_16_BITS, duration
from dotwise.tools.text import count, one_safe_line

MOST_BARS = 24
WITHOUT, WITH, COARSE = "#999999", "#0072b2", "#d55e00"

# The layout in pixels: names end at the bars' left edge, and errors have a decade to a step.
_ROW, _TOP, _LONGEST_NAME = 28, 44, 40
_BARS, _BAR_WIDTH, _WIDTH = 300, 280, 740
_ERRORS, _DECADE, _DECADES = 760, 36, range(-8, 0)


def chart(report: Report) -> Iterator[str]:
    """Yield the HTML of the chart, which has a pair of bars for each module that takes much time."""
    modules, coarse = _modules(report)
    bars = [each for each in modules.items() if report.of_time(each[1]) >= LEAST_SHARE][:MOST_BARS]
    if not bars:
        return
    scale = _BAR_WIDTH / max(max(each.seconds, each.plain_seconds) for _, each in bars)
    bottom, has_errors = _TOP + _ROW * len(bars), report.whole.checked > 0
    width = _ERRORS + _DECADE * len(_DECADES) if has_errors else _WIDTH

    keys = {
        "without dotwise": WITHOUT,
        "with dotwise": WITH,
        "with dotwise, and coarser than float32": COARSE,
    }
    yield "<p>" + " &ensp; ".join(f'<span style="color:{y}">■</span> {x}' for x, y in keys.items())
    yield " &ensp; ● error against float64 &ensp; ○ PyTorch's</p>" if has_errors else "</p>"
    yield (
        f'<svg role="img" aria-label="Time by module" viewBox="0 0 {width} {bottom + 4}" '
        f'style="max-width:{width}px">'
    )
    yield f'<text x="{_BARS}" y="34" font-weight="bold">time of the steps</text>'
    if has_errors:
        yield f'<text x="{_ERRORS}" y="14" font-weight="bold">worst normwise error</text>'
    for power in _DECADES if has_errors else ():
        x = _error_place(10.0**power)
        yield f'<line x1="{x}" x2="{x}" y1="{_TOP - 4}" y2="{bottom}"/>'
        yield f'<text x="{x}" y="{_TOP - 10}" text-anchor="middle">1e{power}</text>'
    for row, (label, tally) in enumerate(bars):
        yield f'<g transform="translate(0 {_TOP + row * _ROW})"><title>{escape(one_safe_line(label))}</title>'
        yield from _bars(label, tally, scale, label in coarse)
        yield "</g>"
    yield "</svg>"
    if len(modules) > len(bars):
        yield f"<p>The chart leaves out {count(len(modules) - len(bars), 'module')} with less time.</p>"


def _modules(report: Report) -> tuple[dict[str, Tally], set[str]]:
    """Return the time of each module and of the other work, and the names of those that are coarse."""
    name = report.row_namer(
        short=len(report.grouped(report.row_namer(short=False), report.steady)) > MOST_BARS
    )

    def label(kind: Kind) -> str:
        return f"all in {kind.dtype}" if kind.dtype in DTYPES_OF_16_BITS else name(kind)

    modules = report.grouped(label, report.steady)
    modules.setdefault("other work", Tally()).add(total(report.others.values()))
    longest_first = sorted(modules.items(), key=lambda each: -each[1].plain_seconds)
    return dict(longest_first), set(map(label, report.coarse))


def _bars(label: str, tally: Tally, scale: float, is_coarse: bool) -> Iterator[str]:
    """Yield the SVG of one module's row. `scale` is in pixels a second."""
    short = label if len(label) <= _LONGEST_NAME else "…" + label[-_LONGEST_NAME:]
    yield f'<text x="{_BARS - 8}" y="17" text-anchor="end">{escape(one_safe_line(short))}</text>'
    for y, seconds, colour in (
        (2, tally.plain_seconds, WITHOUT),
        (13, tally.seconds, COARSE if is_coarse else WITH),
    ):
        yield f'<rect x="{_BARS}" y="{y}" width="{seconds * scale:.1f}" height="10" fill="{colour}"/>'
    end = _BARS + max(tally.seconds, tally.plain_seconds) * scale + 6
    words = f"{duration(tally.seconds)}, {tally.plain_seconds / tally.seconds:.2f}x" + ", coarse" * is_coarse
    yield f'<text x="{end:.1f}" y="17">{words}</text>'
    if tally.checked:
        ours, theirs = _error_place(tally.error), _error_place(tally.their_error)
        yield f'<circle cx="{theirs}" cy="12" r="6" fill="none" stroke="currentColor"/>'
        yield f'<circle cx="{ours}" cy="12" r="4" fill="{COARSE if is_coarse else WITH}"/>'


def _error_place(error: float) -> int:
    """Return an error's position in the chart. One that is off the scale stands at its end."""
    power = log10(min(max(error, 10.0 ** _DECADES[0]), 10.0 ** _DECADES[-1]))
    return round(_ERRORS + (power - _DECADES[0]) * _DECADE)
