"""`dotwise bench`: time single calls and whole programs, and measure their errors.

A case is the operands of one call, and a contender one way to compute it.
"""

import json
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console

from dotwise.cli.options import Parser, wrong_call
from dotwise.cli.progress import progress_bar
from dotwise.numerics.schemes import LEVELS
from dotwise.tools.text import printable

CPU_SHAPES = ["256x256x256", "1024x1024x1024"]
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

_DETAILS = """\
inputs:
  A file may also hold two unnamed arrays. Other floating-point types are converted to
  float32. Values that overflow it, an operand that underflows to nothing, and a product
  with no finite element are refused.

json:
  {"device", "versions", "note", "geometric_mean_speedup": {contender: number},
   "cases": [{"name", "a_shape", "b_shape", "route", "floor_microseconds",
     "figures": [{"name", "microseconds", "tflops", "speedup", "error", "worst"}]}],
   "models": [{"name", "title", "skipped", "compiled", "figures": [{"name",
     "milliseconds", "speedup", "peak_bytes", "output_error", "gradient_error"}]}]}

  route is a scheme or "torch", and floor_microseconds the least that the card allows.
  worst is one element's largest error, in units of 2^-24 |A||B|. An error is null for a
  result that is wrongly not finite, and under --compile. note says why this machine
  shows no speed-up, or that its card disagrees with its rates.
"""


def parse(parser: Parser, arguments: list[str]) -> Namespace:
    parser.epilog = _DETAILS
    add, repeat = parser.add_argument, partial(parser.add_argument, action="append", default=[])
    repeat(
        "--shape", metavar="MxNxK", help="run this shape, or BATCHxMxNxK, as a @ b and a @ b.T; repeatable"
    )
    repeat("--suite", metavar="NAME", help="such as square or workload; a wrong name lists all; repeatable")
    pairs = "a .safetensors or .npz file of pairs named a and b, or NAME.a and NAME.b"
    repeat("--inputs", type=Path, metavar="FILE", help=f"{pairs}; repeatable")
    add("--models", action="store_true", help="run whole models and programs under dotwise.enable()")
    repeat("--model", metavar="NAME", help="run only this one of those; repeatable")
    add("--compile", metavar="MODE", help="time those under torch.compile, as default or max-autotune")
    add(
        "--precision",
        default="highest",
        metavar="LEVEL",
        help="set dotwise and PyTorch to this, for single calls",
    )
    add(
        "--peers",
        action=BooleanOptionalAction,
        default=True,
        help="include Triton's modes, which compile slowly",
    )
    add("--plot", type=Path, metavar="FILE", help="also plot error against speed, as .png, .svg or .pdf")
    parser.add_format()
    return parser.parse_args(arguments)


def main(given: Namespace) -> int:
    """Time the chosen cases and programs, print the tables, and return the exit status."""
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
    programs = given.model or (list(MODELS) if given.models else [])
    if unknown := [name for name in programs if name not in MODELS]:
        wrong_call(f"unknown model {unknown[0]!r}; use one of {', '.join(MODELS)}")
    if given.precision not in LEVELS:
        wrong_call(f"unknown level {given.precision!r}; use one of {', '.join(LEVELS)}")
    if given.compile not in (None, *COMPILE_MODES):
        wrong_call(f"unknown mode {given.compile!r}; use one of {', '.join(COMPILE_MODES)}")
    if given.compile and (given.plot or not programs):
        wrong_call("--compile times whole programs, and takes no errors; give it --model, and no --plot")
    if given.plot is not None and not find_spec("matplotlib"):
        wrong_call("--plot needs Matplotlib; install dotwise's `plot` extra, or run pip install matplotlib")
    shapes, suites = given.shape, given.suite
    if not (shapes or suites or given.inputs or programs):
        shapes, suites = ([], ["square"]) if device.type == "cuda" else (CPU_SHAPES, [])
    try:
        chosen = [(PRODUCTS, case) for each in shapes for case in synthetic(each)]
        chosen += [each for name in suites for each in find_suite(name)]
        chosen += [(PRODUCTS, case) for path in given.inputs for case in read_cases(path)]
        if given.plot is not None:
            from dotwise.tools.bench import plot as plotting

            plotting.check_path(given.plot)
    except (ValueError, RuntimeError) as error:
        wrong_call(str(error))

    lineups = [each.contenders(device, given.precision, given.peers) for each, _ in chosen]
    results = []
    stepped = []
    with progress_bar(sum(map(len, lineups)) + len(programs)) as show:
        for (benchmark, case), lineup in zip(chosen, lineups, strict=True):
            show(title := printable(case.name), steps=0)
            with _measuring(case.name, device):
                results.append(
                    measure.measure(case, benchmark.call, lineup, device, partial(show, title, steps=1))
                )
        for name in programs:
            show(name, steps=0)
            with _measuring(name, device):
                stepped.append(steps.measure_model(name, device, given.compile))
            show(name, steps=1)

    found = report.make_report(device, results, stepped)
    if given.format == "json":
        print(json.dumps(asdict(found), indent=2))
    else:
        report.print_table(found, Console())
    if given.plot is not None:
        try:
            plotting.save(found, given.plot)
        except OSError as error:
            wrong_call(f"cannot plot to {str(given.plot)!r}: {error.strerror}")
    return 0


@contextmanager
def _measuring(name: str, device: object) -> Iterator[None]:
    """Turn a case that overflows, or that does not fit in memory, into a one-line error."""
    try:
        yield
    except OverflowError as error:
        wrong_call(f"cannot measure {name!r}: {error}")
    except RuntimeError as error:
        # Only a GPU's allocator has an exception of its own.
        if not any(sign in str(error) for sign in ("out of memory", "allocate memory", "overflow")):
            raise
        wrong_call(f"{name!r} does not fit in the memory of {device}")
