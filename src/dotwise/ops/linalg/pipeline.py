"""The steps of the blocked algorithms, run on our kernels.

A step is one operation on a batch of blocks, in place: a copy, an update c += sign * a @ b, a solve with a
small triangle, an exchange of rows, or a panel's factorisation. A pipeline is a plan's compiled kernels with
the sizes of one shape. A job is a record of all that a step's launches depend on.

A probe is a small problem on which kernels prove themselves. A plan's `leaf` is the largest triangle that one
kernel solves. `SM_SHARE_FOR_PANEL` is the share of the SMs that products leave to an LU panel. A pipeline is
called with its input tensors, its floats, and any outputs to write into. `plan.products` holds the plans of a
general update and of a symmetric one.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.linalg import cusolver
from dotwise.ops.linalg.launches import Copy, Inner, Reflection, Substitution, Swap
from dotwise.ops.linalg.plan import LEAST_BLOCK, SM_SHARE_FOR_PANEL, Plan
from dotwise.ops.linalg.probe import make_probe
from dotwise.ops.linalg.problem import Matrices
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.linalg.update import make_update
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.variants import find_pipeline


class Kernels(Steps):
    """The steps of one call, whose device is the current one."""

    def __init__(self, plan: Plan, device: int, sms: int) -> None:
        super().__init__(plan)
        self._device, self._sms = device, sms
        self._programs: int | None = None

    def copy(self, target: Tensor, source: Tensor, mirrored: bool = False) -> None:
        self._find(Copy, describe(source), describe(target), mirrored)((source, source), (), (target,))

    def gather(self, target: Tensor, source: Tensor, order: Tensor) -> None:
        mirrored, gathered = False, True
        pipeline = self._find(Copy, describe(source), describe(target), mirrored, gathered)
        pipeline((source, order), (), (target,))

    def update(self, c: Tensor, a: Tensor, b: Tensor | None, sign: float = -1.0) -> None:
        mirrored, b = b is None, a if b is None else b.mT
        # The product stores along rows.
        if c.stride(2) != 1:
            c, a, b = c.mT, b, a
        blocks = describe(c), describe(a), describe(b)
        pipeline = self._find(make_update, self.plan.products[mirrored], *blocks, self._programs)
        pipeline((a, b, c), (sign, 1.0), (c,))

    def substitute(self, t: Tensor, b: Tensor, upper: bool, unit: bool) -> None:
        self._find(Substitution, describe(t), describe(b), upper, unit)((t, b), (), (b,))

    def swap(self, b: Tensor, pivots: Tensor, first: int, backwards: bool) -> None:
        self._find(Swap, describe(pivots), describe(b), first, backwards)((pivots, b), (), (b,))

    def factorise_lu(self, a: Tensor, pivots: Tensor, info: Tensor, first: int) -> None:
        if not (a.is_cuda and cusolver.is_available()):
            return super().factorise_lu(a, pivots, info, first)
        for each in zip(a, pivots, info, strict=True):
            cusolver.factorise_lu(*each)
        pivots.add_(first)

    def reflect(self, a: Tensor, v: Tensor) -> Tensor:
        if not (leaf := self.plan.leaf):
            return super().reflect(a, v)
        t, rows = a.new_empty(len(a), leaf, leaf), max(1 << (a.shape[1] - 1).bit_length(), LEAST_BLOCK)
        self._find(Reflection, describe(a), describe(v), (rows, leaf))((a,), (), (a, v, t))
        return torch.bmm(v, t[:, : a.shape[2], : a.shape[2]])

    def inner(self, a: Tensor, b: Tensor | None = None) -> Tensor:
        is_gram, b = b is None, a if b is None else b
        (sums,) = self._find(Inner, describe(a), describe(b), is_gram, self._sms)((a, b), ())
        return sums.sum(1) if sums.shape[1] > 1 else sums[:, 0]

    def beside(self, panel: Callable[[], None], updates: Callable[[], None]) -> None:
        if self._device < 0:
            return super().beside(panel, updates)
        side = _urgent_stream(main := torch.cuda.current_stream(self._device))
        side.wait_stream(main)
        try:
            self._programs = self._sms - int(SM_SHARE_FOR_PANEL * self._sms)
            updates()
            with torch.cuda.stream(side):
                panel()
        finally:
            self._programs = None
            main.wait_stream(side)

    def _find(self, *key: Any) -> Callable:
        """Return the pipeline of a job, given as its class and then its fields."""
        return _find_pipeline(self._device, *key)


@cache_routes
def _find_pipeline(device: int, make_job: Callable, *fields: Any) -> Callable:
    return find_pipeline(make_job(*fields), device, make_probe)


def describe(x: Tensor) -> Matrices:
    """Return the shape, strides and alignment of a batch of blocks."""
    return Matrices(x.shape, x.stride(), x.data_ptr() % 16 == 0)


@cache
def _urgent_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """Return a stream's own high-priority side stream, so that a capture draws in no other stream's work."""
    return torch.cuda.Stream(main.device, priority=-1)
