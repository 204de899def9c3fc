"""Error against speed: a point for each contender and case, and for each mode of a program.

A contender is one way to run a case, such as PyTorch's float32 or dotwise. `U` is float32's unit roundoff.
"""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from dotwise.numerics.bounds import U
from dotwise.tools.bench.report import Report
from dotwise.tools.text import printable

# Exact results have no place on a logarithmic axis, and are drawn here.
FLOOR = U / 16
MARKERS = "sv^Do"


def check_path(path: Path) -> None:
    """Raise for a path that `save` would fail on, before minutes are spent on measuring."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower()[1:] not in formats:
        raise ValueError(f"cannot plot to {str(path)!r}: end its name in .png, .svg or .pdf")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"cannot plot to {str(path)!r}: it is a folder, or its folder does not exist")


def save(report: Report, path: Path) -> None:
    draw(report).savefig(path, dpi=150)


def draw(report: Report) -> Figure:
    """Draw one panel for single calls, and one for whole programs."""
    panels = [_draw_cases] * bool(report.cases) + [_draw_programs] * bool(report.models)
    figure = Figure(figsize=(7.5, 4.2 * len(panels)), layout="constrained")
    for panel, (axes,) in zip(panels, figure.subplots(len(panels), squeeze=False), strict=True):
        axes.set(ylabel="normwise error against float64", yscale="log")
        panel(axes, report)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    return figure


def _draw_cases(axes: Axes, report: Report) -> None:
    """Draw each contender's error against its TFLOP/s, with a point for each case."""
    figures = [each for result in report.cases for each in result.figures]
    _scatter(axes, [(each.name, each.tflops, each.error) for each in figures])
    cases = printable(report.cases[0].name) if len(report.cases) == 1 else f"{len(report.cases)} cases"
    axes.set_title(f"Float32 matmul on {report.device}: {cases}", parse_math=False)
    axes.set_xlabel("TFLOP/s, every pass counted")


def _draw_programs(axes: Axes, report: Report) -> None:
    """Draw a point for each mode of each program.

    A line joins all but float32, and the name stands at ours.
    """
    every = [(x.name, x.speedup, x.output_error) for model in report.models for x in model.figures]
    _scatter(axes, every)
    for model in report.models:
        if points := [(x.speedup, max(x.output_error, FLOOR)) for x in model.figures[1:] if x.output_error]:
            axes.plot(*zip(*points, strict=True), color="grey", linewidth=0.5, zorder=1)
            speed, error = points[-1]
            crowded = any(
                y and speed < x < 1.2 * speed and error / 1.3 < y < 1.3 * error for _, x, y in every
            )
            side, offset = ("right", (-6, -3)) if crowded else ("left", (6, -3))
            axes.annotate(model.name, points[-1], offset, textcoords="offset points", fontsize=8, ha=side)
    axes.set_title(f"Whole programs on {report.device}", parse_math=False)
    axes.set_xlabel("speed-up of a step over float32")


def _scatter(axes: Axes, points: list[tuple[str, float, float | None]]) -> None:
    """Draw points of a contender's name, speed and error, with a marker for each contender."""
    for name, marker in zip(dict.fromkeys(each[0] for each in points), MARKERS, strict=False):
        own = [
            (speed, max(error, FLOOR)) for who, speed, error in points if who == name and error is not None
        ]
        speeds, errors = [speed for speed, _ in own], [error for _, error in own]
        axes.scatter(speeds, errors, marker=marker, label=name, alpha=0.85, zorder=2)
    if points:
        axes.legend()
