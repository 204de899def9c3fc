"""Holds one routed call against float64, and beside PyTorch's own result."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.hardware import devices
from dotwise.numerics.bounds import COMPLEX_FACTOR, U, relative_bound, underflow_bound
from dotwise.ops.gemm.aten import Call
from dotwise.ops.gemm.lookup import Decision
from dotwise.ops.gemm.reference import widened

ROWS, MATRICES = 64, 4
"""At most so many rows of so many matrices are checked, evenly spread."""


class Errors(NamedTuple):
    ours: float
    """Normwise, as is PyTorch's."""
    theirs: float
    share: float
    """Our worst element's error, in units of its bound. Over 1 is a fault."""


class Sample:
    """Made before the call, which may overwrite its bias."""

    def __init__(self, call: Call, decision: Decision, theirs: Tensor) -> None:
        (a, b), (bias, alpha, beta) = call.factors(), call.addition()
        self.rows = slice(None, None, ceil(a.shape[-2] / ROWS))
        self.matrices = (slice(None, None, ceil(a.shape[0] / MATRICES)),) if a.ndim == 3 else ()
        a, b, k = self._part(a), widened(b[self.matrices]), a.shape[-1] * (1 + a.is_complex())
        added = a.new_zeros(()) if bias is None else beta * self._part(bias.expand(decision.shape))
        self.exact, self.theirs = alpha * (a @ b) + added, self._part(theirs)

        assert decision.route.scheme is not None
        unit = devices.describe_gpu(a.device).target.unit if a.is_cuda else None
        size = abs(alpha) * (a.abs() @ b.abs()) * (COMPLEX_FACTOR if a.is_complex() else 1)
        error = relative_bound(decision.route.scheme, k, unit) * size + max(abs(alpha), 1) * underflow_bound(
            k
        )
        # Each term meets up to three roundings: of its factor, of the product with that, and of the sum.
        self.bound = error + 3 * U * (size + error + abs(added)) + underflow_bound(2)
        self.comparable = (size + abs(added)).float().isfinite()

    def errors(self, result: Tensor) -> Errors:
        """Elements at which float32 could overflow, or that are not finite, are left out."""
        ours, theirs = ((x - self.exact).abs()[self.comparable] for x in (self._part(result), self.theirs))
        norm = self.exact[self.comparable].norm().clamp(min=torch.finfo(torch.float64).tiny)
        shares = (ours / self.bound[self.comparable]).nan_to_num(float("inf"), float("inf"))
        share = shares.max().item() if shares.numel() else 0.0
        return Errors((ours.norm() / norm).item(), (theirs.norm() / norm).item(), share)

    def _part(self, x: Tensor) -> Tensor:
        return widened(x[(*self.matrices, self.rows)])
