"""Estimated times in seconds, from the hardware table's rates and from factors measured on Hopper.

Ours comes from a dry run of the algorithm itself, on tensors that hold no data.
"""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.hardware import Gpu, Rates
from dotwise.ops.gemm import cost as products
from dotwise.ops.gemm.problem import Strided, describe
from dotwise.ops.linalg.algorithms import compute
from dotwise.ops.linalg.plan import Plan
from dotwise.ops.linalg.problem import Kind, Problem
from dotwise.ops.linalg.steps import Steps
from dotwise.runtime.cost import DROP_IN, KERNEL_START, MEMORY_SHARE, TORCH_START


class Rival(NamedTuple):
    """How far PyTorch's kernel stays under the float32 rate."""

    fixed: float
    """The order at which it would reach half of that rate, but for its chain of steps."""
    step: float
    """Seconds for each row of that chain, in which one step waits for the one before."""


CHOLESKY, LU, SWEEP = Rival(9600, 0.1e-6), Rival(11500, 2.1e-6), Rival(3000, 0.2e-6)

STEP_HOST = 50e-6
"""Host time of a step."""
ROW, PAIR = 0.05e-6, 0.1e-9
"""What a program of the substitution takes for each row, and for each pair of rows."""
SHARED_PROCESSOR = 0.6
"""Of that time, what each further program on the same multiprocessor adds."""


def torch_time(problem: Problem, rates: Rates, processors: int) -> float:
    """A batch is taken to run side by side, at the rate of one matrix as large as all of it."""
    n, flops = problem.order, problem.flops
    rival = {Kind.CHOLESKY: CHOLESKY, Kind.LU: LU}.get(problem.kind, SWEEP)
    chain = n * rival.step * (len(problem.sweeps) if rival is SWEEP else 1)
    if problem.kind is Kind.CHOLESKY_INVERSE:
        # It solves with the whole identity.
        flops *= 3
    slowness = 1 + rival.fixed / max(n * problem.matrices**0.5, 1)
    return TORCH_START + chain + flops * slowness / (rates.fp32 * processors)


def plan_time(problem: Problem, plan: Plan, gpu: Gpu) -> float:
    def empty(*shape: int) -> Tensor:
        return torch.empty(problem.matrices, *shape, device="meta")

    kind, steps, x = problem.kind, _Estimate(plan, gpu), empty(problem.columns, problem.rows).mT
    pivots = empty(problem.order) if kind in (Kind.LU, Kind.LU_SOLVE) else None
    if kind.solves:
        compute(steps, problem, [x], empty(problem.rows, problem.rows).mT, x, pivots)
    else:
        compute(steps, problem, [x, *[pivots] * (pivots is not None), empty()], x, None, None)  # type: ignore[list-item]
    return DROP_IN + STEP_HOST + max(steps.seconds, steps.count * STEP_HOST)


class _Estimate(Steps):
    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        super().__init__(plan)
        assert gpu.target.rates is not None
        self._rates, self._processors, self.seconds, self.count = gpu.target.rates, gpu.processors, 0.0, 0

    def copy(self, target: Tensor, source: Tensor, mirrored: bool = False) -> None:
        self._add(0, 2 * target.numel())

    def fill(self, x: Tensor, diagonal: float) -> None:
        self._add(0, x.numel())

    def keep_lower(self, x: Tensor) -> None:
        self._add(0, x.numel())

    def update(self, c: Tensor, a: Tensor, b: Tensor | None, sign: float = -1.0) -> None:
        problem = describe(*(Strided(x.shape, x.stride()) for x in (a, a.mT if b is None else b)))
        seconds = products.plan_time(problem, self.plan.products[b is None], self._rates, self._processors)
        self._add(seconds, c.numel())

    def substitute(self, t: Tensor, b: Tensor, upper: bool, unit: bool) -> None:
        matrices, rows, columns = b.shape
        waves = ceil(matrices * ceil(columns / self.plan.strip.columns) / self._processors)
        self._add((ROW + PAIR * rows) * rows * (1 + SHARED_PROCESSOR * (waves - 1)), 0)

    def swap(self, b: Tensor, pivots: Tensor, first: int, backwards: bool) -> None:
        self._add(0, 2 * b[:, first:].numel())

    def factorise_cholesky(self, a: Tensor, info: Tensor) -> None:
        self._add(torch_time(Problem(Kind.CHOLESKY, *a.shape), self._rates, self._processors), 2 * a.numel())

    def factorise_lu(self, a: Tensor, pivots: Tensor, info: Tensor, first: int) -> None:
        for each in a:
            self._add(torch_time(Problem(Kind.LU, 1, *each.shape), self._rates, self._processors), 0)

    def beside(self, panel: Callable[[], None], updates: Callable[[], None]) -> None:
        updates()
        panel()

    def first_failure(self, info: Tensor, infos: Tensor) -> None:
        self._add(STEP_HOST, 0)

    def _add(self, seconds: float, values: int) -> None:
        self.seconds += (
            KERNEL_START + seconds + 4 * values / (MEMORY_SHARE * self._rates.memory * self._processors)
        )
        self.count += 1
