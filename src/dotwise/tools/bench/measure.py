"""Time each contender by the wall clock, and hold its result against float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil, isfinite

import torch
from torch import Tensor

from dotwise.hardware import devices
from dotwise.numerics.bounds import U, underflow_bound
from dotwise.numerics.schemes import LEVELS
from dotwise.ops.explanation import explain
from dotwise.ops.gemm import cost
from dotwise.ops.gemm.arguments import result_shape
from dotwise.ops.gemm.lookup import decide
from dotwise.ops.gemm.reference import widened
from dotwise.tools.bench.cases import Case
from dotwise.tools.bench.clock import Way, alternate, torch_set_to
from dotwise.tools.bench.contenders import Contender

ROUNDS = 3
CHECKED = 2**24
"""Elements of a result that are checked."""


@dataclass(frozen=True)
class Figures:
    name: str
    microseconds: float
    tflops: float
    speedup: float
    """Over the first contender."""
    error: float | None
    """Normwise. None if the result has Inf or NaN where float32 can hold the right value."""
    worst: float | None
    """The worst element's error, in units of 2^-24 |A||B|."""


@dataclass(frozen=True)
class Result:
    name: str
    a_shape: tuple[int, ...]
    b_shape: tuple[int, ...]
    route: str
    """The scheme that dotwise took, or "torch"."""
    figures: list[Figures]
    floor_microseconds: float | None = None
    """The least that dotwise's products, or its traffic, could take at the hardware table's rates."""

    @property
    def ours(self) -> Figures:
        return next(each for each in self.figures if each.name == "dotwise")


def measure(
    case: Case, contenders: list[Contender], device: torch.device, done: Callable[[], None]
) -> Result:
    """`done` is called once for each contender."""
    a, b = case.load(device)
    judge = _Judge(a, b)
    contenders = [each for each in contenders if each.complex or not a.is_complex()]
    ways: list[Way] = []
    errors = []
    for contender in contenders:
        with torch_set_to(contender.setting):
            run = contender.prepare(a, b)
            errors.append(judge.errors(run()))
        ways.append((partial(torch_set_to, contender.setting), run))
        done()
    seconds = alternate(ways, device, ROUNDS)
    figures = [
        Figures(contender.name, each * 1e6, judge.flops / each / 1e12, seconds[0] / each, *error)
        for contender, each, error in zip(contenders, seconds, errors, strict=True)
    ]
    level = next(each.setting for each in contenders if each.name == "dotwise")
    with torch_set_to(level):
        route, floor = explain(a, b, precision=level).scheme or "torch", _floor(a, b, level)
    return Result(case.name, tuple(a.shape), tuple(b.shape), route, figures, floor)


def _floor(a: Tensor, b: Tensor, level: str) -> float | None:
    gpu, decision = devices.describe_gpu(a.device) if a.is_cuda else None, decide(a, b, level)
    if gpu is None or gpu.target.rates is None or decision.problem is None:
        return None
    share = 0.5 if decision.at(a.data_ptr(), b.data_ptr()) is decision.mirrored else 1
    return 1e6 * cost.floor(
        decision.problem, share * LEVELS[level].fast.products, gpu.target.rates, gpu.processors
    )


class _Judge:
    """Compares a result with float64's: all of it, or a random sample of the rows of a large one."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.shape, m, self.k = torch.Size(result_shape(a.shape, b.shape)), *a.shape[-2:]
        dtype = a.dtype
        self.flops = (8 if a.is_complex() else 2) * self.shape.numel() * self.k
        order = torch.randperm(m, generator=torch.Generator().manual_seed(0))
        self.rows = order[: ceil(m * CHECKED / self.shape.numel())].to(a.device)
        a, b = widened(a[..., self.rows, :]), widened(b)
        exact = a @ b
        self.finite = exact.to(dtype).isfinite()
        self.exact, self.size = exact[self.finite], (a.abs() @ b.abs())[self.finite]

    def errors(self, result: Tensor) -> tuple[float | None, float | None]:
        difference = (result.reshape(self.shape)[..., self.rows, :][self.finite] - self.exact).abs()
        if not difference.any():
            return 0.0, 0.0
        normwise = (difference.norm() / self.exact.norm()).item()
        worst = (difference / (U * self.size + underflow_bound(self.k))).max().item()
        return (normwise, worst) if isfinite(normwise) else (None, None)
