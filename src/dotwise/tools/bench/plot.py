"""Error against speed, a point for each contender and case."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from dotwise.numerics.bounds import U
from dotwise.tools.bench.report import Report
from dotwise.tools.text import printable

# Exact results have no place on a logarithmic axis, and are drawn here.
FLOOR = U / 16


def check_path(path: Path) -> None:
    """Raises for a path that `save` would fail on, before minutes are spent on measuring."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower()[1:] not in formats:
        raise ValueError(f"cannot plot to {str(path)!r}: end its name in .png, .svg or .pdf")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"cannot plot to {str(path)!r}: it is a folder, or its folder does not exist")


def save(report: Report, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(report.geometric_mean_speedup, "sv^Do", strict=False):
        column = [each for result in report.cases for each in result.figures if each.name == name]
        points = [(each.tflops, max(each.error, FLOOR)) for each in column if each.error is not None]
        speeds, errors = [speed for speed, _ in points], [error for _, error in points]
        axes.scatter(speeds, errors, marker=marker, label=name, alpha=0.85, zorder=2)
    cases = printable(report.cases[0].name) if len(report.cases) == 1 else f"{len(report.cases)} cases"
    axes.set_title(f"Float32 matmul on {report.device}: {cases}", parse_math=False)
    axes.set(xlabel="TFLOP/s, every pass counted", ylabel="normwise error against float64", yscale="log")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
