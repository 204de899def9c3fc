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
from dotwise.ops.gemm.problem import describe
from dotwise.ops.linalg.algorithms import compute
from dotwise.ops.linalg.plan import LOOPED, SPARE, STRIP, Plan
from dotwise.ops.linalg.problem import Kind, Problem
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.policy import Estimate
from dotwise.runtime.cost import KERNEL_START, MEMORY_SHARE, TORCH_START
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.shapes import Strided
from dotwise.split.operand import SECTOR

STEP_HOST = 50e-6
"""Host time of a step."""
SHARED_SM = 0.68
"""The share of its lone time that a program of the substitution takes when several share an SM."""
TORCH_LOOPS = 8
"""PyTorch solves so many matrices of a batch one after the other."""
BATCHES_LU, LEAST_LU_BATCH = torch.__version__ >= "2.16", 4
"""Whether PyTorch has a kernel that factorises a batch side by side, and from how many matrices."""


class Chain(NamedTuple):
    """Work that goes row by row, each waiting for the one before."""

    step: float
    growth: float
    """The time that each row of the matrix adds to a step."""

    def seconds(self, steps: int, rows: int) -> float:
        return steps * (self.step + self.growth * rows)


SUBSTITUTION, LU_PANEL = Chain(0.12e-6, 0.1e-9), Chain(2.75e-6, 0.09e-9)
SMALL_CHOLESKY, BATCH_OF_CHOLESKYS = Chain(0.33e-6, 0.025e-9), Chain(1e-6, 0.65e-9)


def torch_time(problem: Problem, rates: Rates, sms: int) -> float:
    """Estimate PyTorch's time: its chain of steps, and arithmetic that nears the float32 rate as the matrix
    grows."""
    n, kind = problem.order, problem.kind
    # For an inverse it solves with the whole identity.
    flops = problem.flops * (3 if kind is Kind.CHOLESKY_INVERSE else 1)
    looped = problem.matrices if problem.matrices <= TORCH_LOOPS else 1

    def arithmetic(half: int) -> float:
        return TORCH_START + flops * (1 + half / max(n, 1)) / (rates.fp32 * sms)

    if kind is Kind.LU and BATCHES_LU and problem.matrices >= LEAST_LU_BATCH:
        # That kernel has not been timed here, so it is taken at the best that float32 products allow.
        return arithmetic(0)
    if kind is Kind.LU:
        return arithmetic(11500) + 2.1e-6 * n * looped
    if kind is not Kind.CHOLESKY:
        return arithmetic(2500) + 0.2e-6 * n * len(problem.sweeps) * looped
    if problem.matrices > 1:
        return arithmetic(2000) + BATCH_OF_CHOLESKYS.seconds(n, n)
    return max(arithmetic(9600) + 0.1e-6 * n, SMALL_CHOLESKY.seconds(n, n))


@cache_routes
def plan_time(problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
    def empty(*shape: int) -> Tensor:
        return torch.empty(problem.matrices, *shape, device="meta")

    kind, steps, x = problem.kind, _DryRun(plan, gpu), empty(problem.columns, problem.rows).mT
    pivots = empty(problem.order) if kind in (Kind.LU, Kind.LU_SOLVE) else None
    if kind.solves:
        compute(steps, problem, [x], empty(problem.rows, problem.rows).mT, x, pivots)
    else:
        compute(steps, problem, [x, *[pivots] * (pivots is not None), empty()], x, None, None)  # type: ignore[list-item]
    return Estimate(STEP_HOST + steps.seconds, (1 + steps.count) * STEP_HOST)


class _DryRun(Steps):
    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        super().__init__(plan)
        self._rates, self._sms, self.seconds, self.count = gpu.rates, gpu.sms, 0.0, 0

    def copy(self, target: Tensor, source: Tensor, mirrored: bool = False) -> None:
        self._add(0, 2 * target.numel())

    def gather(self, target: Tensor, source: Tensor, order: Tensor) -> None:
        self._add(0, 3 * target.numel())

    def plain(self, operation: Callable[[], object], values: int) -> None:
        self._add(0, values)

    def update(self, c: Tensor, a: Tensor, b: Tensor | None, sign: float = -1.0) -> None:
        problem = describe(*(Strided(x.shape, x.stride()) for x in (a, a.mT if b is None else b)))
        seconds = products.plan_time(problem, self.plan.products[b is None], self._rates, self._sms)
        self._add(seconds, c.numel())

    def substitute(self, t: Tensor, b: Tensor, upper: bool, unit: bool) -> None:
        matrices, rows, columns = b.shape
        waves = ceil(matrices * ceil(columns / STRIP) / self._sms)
        self._add(SUBSTITUTION.seconds(rows, rows) * max(1, SHARED_SM * waves), 0)

    def swap(self, b: Tensor, pivots: Tensor, first: int, backwards: bool) -> None:
        # Half of the values that move take a memory sector each, to read and to write.
        self._add(STEP_HOST / 2, 4 * SECTOR * pivots.numel() * b.shape[2])

    def factorise_cholesky(self, a: Tensor, info: Tensor) -> None:
        for each in a.split(1) if len(a) <= LOOPED else [a]:
            self._add(torch_time(Problem(Kind.CHOLESKY, *each.shape), self._rates, self._sms), 0)

    def factorise_lu(self, a: Tensor, pivots: Tensor, info: Tensor, first: int) -> None:
        self._add(LU_PANEL.seconds(pivots.numel(), a.shape[1]), 0)

    def beside(self, panel: Callable[[], None], updates: Callable[[], None]) -> None:
        start = self.seconds
        updates()
        self.seconds, updated = start, start + (self.seconds - start) / (1 - SPARE)
        panel()
        self.seconds = max(self.seconds, updated)

    def first_failure(self, info: Tensor, infos: Tensor, diagonal: Tensor | None = None) -> None:
        self._add(STEP_HOST, 0)

    def _add(self, seconds: float, values: int) -> None:
        self.seconds += KERNEL_START + seconds + 4 * values / (MEMORY_SHARE * self._rates.memory * self._sms)
        self.count += 1
