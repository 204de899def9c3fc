"""The benchmark's results, and their table.

A contender is one way to run a case, such as PyTorch's float32 or dotwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from statistics import geometric_mean

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dotwise import __version__
from dotwise.hardware import devices, toolchain
from dotwise.tools.bench.measure import Result
from dotwise.tools.bench.steps import ModelResult
from dotwise.tools.text import printable

LONG_ENOUGH = 2000
"""The microseconds that a product must take for PyTorch's kernel to show the card's float32 rate."""
PLAIN_PRODUCT = "PyTorch float32"
"""The name of the contender that is PyTorch's float32 kernel."""
LEEWAY = 1.25
"""The factor by which a card's float32 rate may differ from the hardware table's without a note."""


@dataclass(frozen=True)
class Report:
    """All that one run of `dotwise bench` has found. Its fields are the keys of the JSON."""

    device: str
    versions: dict[str, str]
    note: str | None
    """A note on why there is no speed-up on this machine, or on how it differs from the hardware table."""
    cases: list[Result]
    geometric_mean_speedup: dict[str, float]
    models: list[ModelResult]


def make_report(device: torch.device, results: list[Result], models: Sequence[ModelResult] = ()) -> Report:
    """Put the results together with the machine's versions, and with a note on what limits it."""
    versions = {"dotwise": __version__, "torch": str(torch.__version__)}
    name, note = "CPU", None
    if device.type != "cuda":
        note = "No GPU found. The speed-up needs one: on a CPU dotwise uses PyTorch's kernel."
    else:
        name, target = torch.cuda.get_device_name(device), devices.describe_gpu(device).target
        if shortfall := toolchain.triton_shortfall():
            note = f"dotwise uses PyTorch's kernel here: {shortfall}."
        else:
            versions["triton"] = import_module("triton").__version__
            if target.rates is None:
                note = "dotwise uses PyTorch's kernel here: splitting is not known to pay on this card."
            else:
                note = disagreement(results, target.rates.fp32 * devices.describe_gpu(device).sms)
    figures = [each for result in results for each in result.figures]
    names = dict.fromkeys(each.name for each in figures)
    means = {name: geometric_mean(each.speedup for each in figures if each.name == name) for name in names}
    return Report(name, versions, note, results, means, list(models))


def too_slow(ours: float, theirs: float) -> bool:
    """Whether a time in microseconds exceeds PyTorch's by more than a route may."""
    return ours > max(1.05 * theirs, theirs + 10)


def disagreement(results: list[Result], fp32_rate: float) -> str | None:
    """Return words on how this card departs from the rates by which levels choose their routes, or None.

    Hostile data is passed over, since it is made to force the guard to recompute everything.
    """
    faults = []
    for result in results:
        theirs, ours = result.figures[0], result.ours
        slower = too_slow(ours.microseconds, theirs.microseconds)
        if slower and result.route != "torch" and " hostile " not in result.name:
            faults.append(f"{printable(result.name)} was routed, and is slower than PyTorch")
    firsts = (each.figures[0] for each in results if each.figures[0].name == PLAIN_PRODUCT)
    rates = [each.tflops for each in firsts if each.microseconds > LONG_ENOUGH]
    if rates and not 1 / LEEWAY < max(rates) * 1e12 / fp32_rate < LEEWAY:
        faults.append(f"float32 reaches {max(rates):.3g} TFLOP/s, where the table has {fp32_rate / 1e12:.3g}")
    advice = "This card disagrees with dotwise's rates, so until `dotwise calibrate` a level may be slower"
    return f"{advice}: {'; '.join(faults)}." if faults else None


def print_table(report: Report, console: Console) -> None:
    """Print a table for each case and for each program."""
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    console.print(Text(f"{report.device}; {versions}"))
    for result in report.cases:
        route = "PyTorch's kernel" if result.route == "torch" else result.route
        console.print(Text.assemble("\n", (printable(result.name), "bold"), f": dotwise takes {route}"))
        table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
        for heading in ("time, us", "TFLOP/s", "speed-up", "error", "worst"):
            table.add_column(heading, justify="right")
        for each in result.figures:
            errors = ("not finite", "") if each.error is None else (f"{each.error:.1e}", f"{each.worst:.1f}")
            cells = (f"{each.microseconds:.1f}", f"{each.tflops:.3g}", f"{each.speedup:.2f}", *errors)
            table.add_row(each.name, *cells, style="bold" if each.name == "dotwise" else None)
        console.print(table)
        if result.floor_microseconds and result.route != "torch":
            ours, floor = result.ours.microseconds, result.floor_microseconds
            console.print(Text(f"The limit is {floor:.1f} us, of which dotwise reaches {floor / ours:.0%}."))
    for model in report.models:
        _print_model(model, console)
    if not all(model.compiled for model in report.models):
        console.print(Text("\nThe errors of outputs and gradients are normwise, against float64."))
    if report.cases:
        console.print(Text("\nerror: normwise, against float64. worst: of one element, in 2^-24 |A||B|."))
    if len(report.cases) > 1:
        console.print(
            Text(f"dotwise's mean speed-up (geometric): {report.geometric_mean_speedup['dotwise']:.2f}")
        )
    if report.note:
        console.print(Text(report.note), soft_wrap=True)


def _print_model(model: ModelResult, console: Console) -> None:
    """Print a program's time, peak memory and errors, with a row for each mode."""
    notes = (
        f", compiled ({model.compiled})" * bool(model.compiled),
        f": skipped, {model.skipped}" * bool(model.skipped),
    )
    console.print(Text.assemble("\n", (model.title, "bold"), *notes))
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("step, ms", "speed-up", "peak, MiB", "output", "gradients"):
        table.add_column(heading, justify="right")
    for each in model.figures:
        peak = "" if each.peak_bytes is None else f"{each.peak_bytes / 2**20:.0f}"
        errors = [f"{error:.1e}" for error in (each.output_error, each.gradient_error) if error is not None]
        cells = (
            f"{each.milliseconds:.1f}",
            f"{each.speedup:.2f}",
            peak,
            *(errors or ["not finite"] * (not model.compiled)),
        )
        table.add_row(each.name, *cells, style="bold" if each.name == "dotwise" else None)
    if model.figures:
        console.print(table)
