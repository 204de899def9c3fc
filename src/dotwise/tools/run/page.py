"""The report in HTML, with no scripts and nothing to fetch: as a page, or as a part of a notebook.

The verdict is the sentences that head the report. A call is coarse if it errs more than float32.
"""

import shlex
from collections.abc import Iterator
from html import escape

from dotwise.tools.run.chart import chart
from dotwise.tools.run.report import Report
from dotwise.tools.run.summary import NUMBER_COLUMNS, Cells, call_rows, coarse_rows
from dotwise.tools.run.verdict import notes, verdict
from dotwise.tools.text import one_safe_line

PAGE_ROWS, NOTEBOOK_ROWS = 2000, 30

# Each rule is for our own element alone, and takes its colours from the page around it.
_STYLE = """
.dotwise { font: 15px/1.5 system-ui, sans-serif }
.dotwise code { overflow-wrap: anywhere }
.dotwise svg { width: 100%; height: auto; font-size: 13px; fill: currentColor }
.dotwise svg line { stroke: currentColor; opacity: .2 }
.dotwise table { border-collapse: collapse; font-size: 13px; table-layout: auto; margin-left: 0 }
.dotwise table th, .dotwise table td {
  padding: .15rem .5rem; text-align: left; border-bottom: 1px solid #8884; vertical-align: top
}
.dotwise table .number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
"""
_PAGE_STYLE = (
    ":root { color-scheme: light dark } body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }"
)


def page(report: Report) -> str:
    """Return the report as a whole HTML document."""
    heading = f"<h1>dotwise</h1><p><code>{escape(one_safe_line(shlex.join(report.program)))}</code></p>"
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>dotwise: {escape(one_safe_line(report.program[-1]))}</title>",
        f"<style>{_PAGE_STYLE}</style></head><body>",
        fragment(report, PAGE_ROWS, heading),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def fragment(report: Report, most_rows: int = NOTEBOOK_ROWS, heading: str = "") -> str:
    """Return the report as one HTML element, with a limit on its rows of calls."""
    first, *rest = map(escape, verdict(report))
    (calls, left_out), coarse = call_rows(report, most_rows), coarse_rows(report)
    parts = [
        # The last two classes keep a notebook from reading a module's name as mathematics.
        f'<div class="dotwise tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>{heading}',
        f"<p><strong>{first}</strong></p><p>{'<br>'.join(rest)}</p>",
        *(["<h2>Still coarser than float32</h2>", *_table(coarse)] if coarse else []),
        *(["<h2>By module</h2>", *chart(report)] if calls else []),
        f"<p>{'<br>'.join(map(escape, notes(report)))}</p>",
        *(
            ["<h2>Calls</h2>", *_table(calls), *(f"<p>{escape(each)}</p>" for each in left_out)]
            if calls
            else []
        ),
        "</div>",
    ]
    return "\n".join(parts)


def _table(rows: list[Cells]) -> Iterator[str]:
    """Yield the lines of an HTML table, with every cell's text escaped."""
    yield "<table>"
    for tag, row in [("th", {each: each for each in rows[0]}), *(("td", each) for each in rows)]:
        starts = {name: f'<{tag} class="number">' if name in NUMBER_COLUMNS else f"<{tag}>" for name in row}
        yield f"<tr>{''.join(f'{starts[name]}{escape(text)}</{tag}>' for name, text in row.items())}</tr>"
    yield "</table>"
