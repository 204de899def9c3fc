"""Estimated times in seconds, from the hardware table's rates and from factors measured on Hopper.

The algorithms are made of steps on blocks, such as an update by a product or a substitution. A problem's
`order` is the length of its matrices' diagonal. `SM_SHARE_FOR_PANEL` is the share of the SMs that updates
leave to a panel which is factorised beside them. A `Strided` is a tensor's shape, strides and alignment.

A sector is the eight float32 values that memory delivers at the least. `KERNEL_START` is the card's time for
an empty kernel. PyTorch's pointwise kernels reach `MEMORY_SHARE` of the memory's rate. `TORCH_START` is the
time of PyTorch's kernel on the smallest problem. `plan.products` holds the plans of a general update and of a
symmetric one.
"""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.ops.gemm import cost as products
from dotwise.ops.gemm.problem import describe
from dotwise.ops.linalg.arguments import Arguments, Operands
from dotwise.ops.linalg.plan import MOST_LOOPED_MATRICES, SM_SHARE_FOR_PANEL, SUBSTITUTION_BLOCK, Plan
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.policy import Estimate
from dotwise.runtime.cost import KERNEL_START, MEMORY_SHARE, TORCH_START
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.shapes import Strided
from dotwise.split.operand import SECTOR_FLOATS

STEP_HOST = 50e-6
"""The host's seconds for one operation on blocks."""
SHARED_SM = 0.68
"""The share of its lone time that a program of the substitution takes when several share an SM."""
TORCH_QR_START = 50e-6
"""What PyTorch's QR takes for each matrix of a batch, however small."""
TORCH_LOOPS = 8
"""PyTorch solves this many matrices of a batch one after the other."""


class Chain(NamedTuple):
    """Work that goes row by row, each waiting for the one before."""

    step: float
    """The time of a step in a matrix of no size."""
    growth: float
    """The time that each row of the matrix adds to a step."""

    def seconds(self, steps: int, rows: int) -> float:
        return steps * (self.step + self.growth * rows)


SUBSTITUTION, LU_PANEL = Chain(0.12e-6, 0.1e-9), Chain(2.75e-6, 0.09e-9)
"""The chains of our kernel that substitutes, and of cuSOLVER's LU of a panel."""
SMALL_CHOLESKY, BATCH_OF_CHOLESKYS = Chain(0.33e-6, 0.025e-9), Chain(1e-6, 0.65e-9)
"""The chains of PyTorch's Cholesky, for one matrix and for a batch."""


def arithmetic_time(flops: float, order: int, half: int, gpu: Gpu) -> float:
    """Estimate PyTorch's arithmetic, which nears the float32 rate, and has half of it at the order `half`."""
    return TORCH_START + flops * (1 + half / max(order, 1)) / (gpu.rates.fp32 * gpu.sms)


def looped(problem: Problem) -> int:
    """Return how many of a batch's chains of steps PyTorch runs one after the other."""
    return problem.matrices if problem.matrices <= TORCH_LOOPS else 1


def torch_cholesky_time(matrices: int, n: int, gpu: Gpu) -> float:
    """Estimate PyTorch's Cholesky of the given number of matrices with n rows."""
    flops = matrices * n**3 / 3
    if matrices > 1:
        return arithmetic_time(flops, n, 2000, gpu) + BATCH_OF_CHOLESKYS.seconds(n, n)
    return max(arithmetic_time(flops, n, 9600, gpu) + 0.1e-6 * n, SMALL_CHOLESKY.seconds(n, n))


def torch_qr_time(rows: int, order: int, flops: float, gpu: Gpu) -> float:
    """Estimate cuSOLVER's QR of one matrix: its chain of reflections, and its products."""
    step = 2.7e-6 + 0.3e-9 * rows + 0.5e-9 * min(rows, 4096)
    return TORCH_QR_START + order * step + arithmetic_time(1.25 * flops, order, 0, gpu)


def float64_time(flops: float, gpu: Gpu) -> float:
    """Estimate products in float64, whose tensor cores are about as fast as float32's FMA on these cards."""
    return flops / (gpu.rates.fp32 * gpu.sms)


def memory_time(size: float, gpu: Gpu) -> float:
    """Estimate pointwise operations that read and write the given number of bytes."""
    return size / (MEMORY_SHARE * gpu.rates.memory * gpu.sms)


@cache_routes
def dry_run(problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
    """Add up the steps of an algorithm by blocks, on tensors that hold no data."""

    def empty(*shape: int) -> Tensor:
        return torch.empty(problem.matrices, *shape, device="meta")

    kind, steps, x = problem.kind, _DryRun(plan, gpu), empty(problem.columns, problem.rows).mT
    a, pivots = empty(problem.rows, problem.rows).mT if kind.solves else x, empty(problem.order)
    given = Arguments(kind, a, x if kind.solves else None)
    results = [x, *(torch.empty(each.shape, device="meta") for each in kind.results(given)[1:])]
    kind.compute(steps, problem, results, Operands(a, x, pivots))
    return Estimate(STEP_HOST + steps.seconds, (1 + steps.count) * STEP_HOST)


class _DryRun(Steps):
    """Steps that compute nothing, and add up their estimated seconds and their number."""

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        super().__init__(plan)
        self._gpu, self.seconds, self.count = gpu, 0.0, 0

    def copy(self, target: Tensor, source: Tensor, mirrored: bool = False) -> None:
        self._add(0, 2 * target.numel())

    def gather(self, target: Tensor, source: Tensor, order: Tensor) -> None:
        self._add(0, 3 * target.numel())

    def pointwise(self, operation: Callable[[], object], values: int) -> None:
        self._add(0, values)

    def update(self, c: Tensor, a: Tensor, b: Tensor | None, sign: float = -1.0) -> None:
        problem = describe(*(Strided(x.shape, x.stride()) for x in (a, a.mT if b is None else b)))
        seconds = products.plan_time(problem, self.plan.products[b is None], self._gpu.rates, self._gpu.sms)
        self._add(seconds, c.numel())

    def substitute(self, t: Tensor, b: Tensor, upper: bool, unit: bool) -> None:
        matrices, rows, columns = b.shape
        waves = ceil(matrices * ceil(columns / SUBSTITUTION_BLOCK) / self._gpu.sms)
        self._add(SUBSTITUTION.seconds(rows, rows) * max(1, SHARED_SM * waves), 0)

    def swap(self, b: Tensor, pivots: Tensor, first: int, backwards: bool) -> None:
        # Half of the values that move take a memory sector each, to read and to write.
        self._add(STEP_HOST / 2, 4 * SECTOR_FLOATS * pivots.numel() * b.shape[2])

    def factorise_cholesky(self, a: Tensor, info: Tensor) -> None:
        for each in a.split(1) if len(a) <= MOST_LOOPED_MATRICES else [a]:
            self._add(torch_cholesky_time(len(each), each.shape[1], self._gpu), 0)

    def factorise_lu(self, a: Tensor, pivots: Tensor, info: Tensor, first: int) -> None:
        self._add(LU_PANEL.seconds(pivots.numel(), a.shape[1]), 0)

    def beside(self, panel: Callable[[], None], updates: Callable[[], None]) -> None:
        start = self.seconds
        updates()
        self.seconds, updated = start, start + (self.seconds - start) / (1 - SM_SHARE_FOR_PANEL)
        panel()
        self.seconds = max(self.seconds, updated)

    def first_failure(self, info: Tensor, infos: Tensor, diagonal: Tensor | None = None) -> None:
        self._add(STEP_HOST, 0)

    def _add(self, seconds: float, values: int) -> None:
        """Count a launch that takes these seconds, and also moves a number of float32 values."""
        self.seconds += KERNEL_START + seconds + memory_time(4 * values, self._gpu)
        self.count += 1
