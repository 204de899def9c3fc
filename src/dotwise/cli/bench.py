"""`dotwise bench`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from dotwise.cli.options import Format
from dotwise.cli.progress import progress_bar
from dotwise.numerics.schemes import LEVELS
from dotwise.tools.text import printable

CPU_SHAPES = ["256x256x256", "1024x1024x1024"]
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def bench(
    context: typer.Context,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MxNxK", help="Run this shape, or BATCHxMxNxK, as a @ b and a @ b.T. Repeatable."
        ),
    ] = None,
    suite: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Such as square (the default on a GPU) or workload. A wrong name lists all. Repeatable.",
        ),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A .safetensors or .npz file of pairs named a and b, or NAME.a and NAME.b. Repeatable.",
        ),
    ] = None,
    models: Annotated[
        bool, typer.Option("--models", help="Run whole models and programs under dotwise.enable().")
    ] = False,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run only this one of those. Repeatable.")
    ] = None,
    compile: Annotated[
        str | None,
        typer.Option(metavar="MODE", help="Time those under torch.compile, as default or max-autotune."),
    ] = None,
    precision: Annotated[
        str,
        typer.Option(
            metavar="LEVEL", help="Run single products with dotwise and PyTorch's setting at this level."
        ),
    ] = "highest",
    peers: Annotated[
        bool, typer.Option(help="Include Triton's split modes, which take long to compile.")
    ] = True,
    format: Annotated[Format, typer.Option(help="How to print the results.")] = Format.table,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also plot error against speed, as .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Measure the speed and error of float32 matmuls on this machine."""
    import torch

    from dotwise.ops.gemm.cases import synthetic
    from dotwise.ops.gemm.operator import PRODUCTS
    from dotwise.tools.bench import measure, report, steps
    from dotwise.tools.bench.inputs import read_cases
    from dotwise.tools.bench.models import MODELS
    from dotwise.tools.bench.suites import find_suite

    device = (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    programs = model or (list(MODELS) if models else [])
    if unknown := [name for name in programs if name not in MODELS]:
        context.fail(f"unknown model {unknown[0]!r}; use one of {', '.join(MODELS)}")
    if precision not in LEVELS:
        context.fail(f"unknown level {precision!r}; use one of {', '.join(LEVELS)}")
    if compile not in (None, *COMPILE_MODES):
        context.fail(f"unknown mode {compile!r}; use one of {', '.join(COMPILE_MODES)}")
    if compile and (plot or not programs):
        context.fail("--compile times whole programs, and takes no errors; give it --model, and no --plot")
    if plot is not None and not find_spec("matplotlib"):
        context.fail("--plot needs Matplotlib; install dotwise's `plot` extra, or run pip install matplotlib")
    if not (shape or suite or inputs or programs):
        shape, suite = ([], ["square"]) if device.type == "cuda" else (CPU_SHAPES, [])
    try:
        chosen = [(PRODUCTS, case) for each in shape or [] for case in synthetic(each)]
        chosen += [each for name in suite or [] for each in find_suite(name)]
        chosen += [(PRODUCTS, case) for path in inputs or [] for case in read_cases(path)]
        if plot is not None:
            from dotwise.tools.bench import plot as plotting

            plotting.check_path(plot)
    except (ValueError, RuntimeError) as error:
        context.fail(str(error))

    fields, results, stepped = [each.contenders(device, precision, peers) for each, _ in chosen], [], []
    with progress_bar(sum(map(len, fields)) + len(programs)) as show:
        for (benchmark, case), field in zip(chosen, fields, strict=True):
            show(title := printable(case.name), 0)
            with _measuring(case.name, device, context):
                results.append(measure.measure(case, benchmark.call, field, device, partial(show, title, 1)))
        for name in programs:
            show(name, 0)
            with _measuring(name, device, context):
                stepped.append(steps.measure_model(name, device, compile))
            show(name, 1)

    found = report.make_report(device, results, stepped)
    if format is Format.json:
        print(json.dumps(asdict(found), indent=2))
    else:
        report.print_table(found, Console())
    if plot is not None:
        try:
            plotting.save(found, plot)
        except OSError as error:
            context.fail(f"cannot plot to {str(plot)!r}: {error.strerror}")


@contextmanager
def _measuring(name: str, device: object, context: typer.Context) -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        context.fail(f"cannot measure {name!r}: {error}")
    except RuntimeError as error:
        # Only a GPU's allocator has an exception of its own.
        if not any(sign in str(error) for sign in ("out of memory", "allocate memory", "overflow")):
            raise
        context.fail(f"{name!r} does not fit in the memory of {device}")
