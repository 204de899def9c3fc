"""The report as one HTML page, with no scripts and nothing to fetch."""

import shlex
from collections.abc import Iterator
from html import escape
from math import log10

from dotwise.tools.run.ledger import OUT_OF_REACH, PYTORCH, Tally
from dotwise.tools.run.report import ROUTED, Report, reach
from dotwise.tools.run.summary import WORDS, cells, lines_of, sentences
from dotwise.tools.text import plain

MOST_BARS, MOST_ROWS = 40, 2000
COLOURS = {ROUTED: "#0072b2", PYTORCH: "#e69f00", OUT_OF_REACH: "#cc79a7"}

# The chart, in pixels: names end at the bars' left edge, and errors have a decade to a step.
_ROW, _TOP, _LONGEST_NAME = 22, 44, 44
_BARS, _BAR_WIDTH = 330, 300
_ERRORS, _DECADE, _DECADES = 720, 40, range(-8, 0)

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
code { overflow-wrap: anywhere }
svg { width: 100%; font-size: 13px; fill: currentColor }
svg line { stroke: currentColor; opacity: .2 }
table { border-collapse: collapse; font-size: 13px }
th, td { padding: .15rem .5rem; text-align: left; border-bottom: 1px solid #8884; vertical-align: top }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
"""


def page(report: Report) -> str:
    *others, last = map(escape, sentences(report))
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>dotwise: {_text(report.program[-1])}</title><style>{_STYLE}</style></head><body>",
        f"<h1>dotwise</h1><p><code>{_text(shlex.join(report.program))}</code></p>",
        f"<p><strong>{last}</strong></p><p>{'<br>'.join(others)}</p>",
        *(["<h2>By module</h2>", *_chart(report), "<h2>Calls</h2>", *_table(report)] if report.rows else []),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _text(words: str) -> str:
    return escape(plain(words))


def _chart(report: Report) -> Iterator[str]:
    name = report.namer(short=len(report.grouped(report.namer(short=False))) > MOST_BARS)
    modules, parts = report.grouped(name), report.grouped(lambda kind: (name(kind), reach(kind)))
    bars = [
        (each, whole, {x: parts[each, x] for x in COLOURS if (each, x) in parts})
        for each, whole in list(modules.items())[:MOST_BARS]
    ]
    scale = _BAR_WIDTH / (max(whole.seconds for _, whole, _ in bars) or 1)
    bottom = _TOP + _ROW * len(bars)

    yield "<p>" + " ".join(f'<span style="color:{y}">■</span> {x}' for x, y in COLOURS.items())
    yield " &emsp; ● error against float64 &ensp; ○ PyTorch's</p>" if report.whole.checked else "</p>"
    yield f'<svg role="img" aria-label="Time and error by module" viewBox="0 0 1040 {bottom + 4}">'
    yield f'<text x="{_BARS}" y="14" font-weight="bold">share of the time</text>'
    yield f'<text x="{_ERRORS}" y="14" font-weight="bold">worst normwise error</text>'
    if not report.whole.checked:
        yield f'<text x="{_ERRORS}" y="{_TOP + 15}">None was measured: see --check.</text>'
    for power in _DECADES if report.whole.checked else ():
        x = _error_place(10.0**power)
        yield f'<line x1="{x}" x2="{x}" y1="{_TOP - 4}" y2="{bottom}"/>'
        yield f'<text x="{x}" y="{_TOP - 10}" text-anchor="middle">1e{power}</text>'
    for row, (label, whole, shares) in enumerate(bars):
        yield f'<g transform="translate(0 {_TOP + row * _ROW})"><title>{_text(label)}</title>'
        yield from _bar(label, shares, scale, report.of_time(whole))
        if whole.checked:
            ours, theirs = _error_place(whole.error), _error_place(whole.their_error)
            yield f'<circle cx="{theirs}" cy="11" r="6" fill="none" stroke="currentColor"/>'
            yield f'<circle cx="{ours}" cy="11" r="4" fill="{COLOURS[ROUTED]}"/>'
        yield "</g>"
    yield "</svg>"
    if len(modules) > MOST_BARS:
        yield f"<p>{len(modules) - MOST_BARS} more modules take less time.</p>"


def _bar(label: str, shares: dict[str, Tally], scale: float, share: float) -> Iterator[str]:
    short, x = label if len(label) <= _LONGEST_NAME else "…" + label[-_LONGEST_NAME:], float(_BARS)
    yield f'<text x="{_BARS - 8}" y="15" text-anchor="end">{_text(short)}</text>'
    for kind, tally in shares.items():
        width = tally.seconds * scale
        yield f'<rect x="{x:.1f}" y="3" width="{width:.1f}" height="16" fill="{COLOURS[kind]}"/>'
        x += width
    yield f'<text x="{x + 6:.1f}" y="15">{share:.1%}</text>'


def _error_place(error: float) -> int:
    """Return an error's position in the chart. One that is off the scale stands at its end."""
    power = log10(min(max(error, 10.0 ** _DECADES[0]), 10.0 ** _DECADES[-1]))
    return round(_ERRORS + (power - _DECADES[0]) * _DECADE)


def _table(report: Report) -> Iterator[str]:
    lines = list(lines_of(report, MOST_ROWS).items())
    rows = [cells(report, *each) for each in lines[:MOST_ROWS]]
    yield "<table>"
    for tag, row in [("th", {each: each for each in rows[0]}), *(("td", each) for each in rows)]:
        starts = [f"<{tag}>" if heading in WORDS else f'<{tag} class="number">' for heading in row]
        yield (
            "<tr>"
            + "".join(f"{x}{escape(y)}</{tag}>" for x, y in zip(starts, row.values(), strict=True))
            + "</tr>"
        )
    yield "</table>"
    if len(lines) > MOST_ROWS:
        yield f"<p>{len(lines) - MOST_ROWS} more rows take less time.</p>"
