"""The arguments of PyTorch's operators, and the results that they ask for.

This runs below autograd, so the tensors are plain memory. Whatever is doubtful goes back to PyTorch, which
then raises its own errors.

A `Kind` is the record of one sort of factorisation or solve.
"""

from math import prod
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dotwise.ops.linalg.problem import Problem
from dotwise.runtime.compat import storage
from dotwise.runtime.shapes import broadcast_batch, contiguous_strides

if TYPE_CHECKING:
    from dotwise.ops.linalg.kind import Kind


class Result(NamedTuple):
    """The shape, strides and dtype that PyTorch gives one of a call's results."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype = torch.float32


def by_rows(*shape: int, dtype: torch.dtype = torch.float32) -> Result:
    """Describe a contiguous result."""
    return Result(shape, contiguous_strides(shape), dtype)


def by_columns(*shape: int) -> Result:
    """Describe column-major matrices, as LAPACK writes them."""
    return Result(shape, (*contiguous_strides(shape)[:-2], 1, shape[-2]))


EMPTY_RESULT = by_rows(0)
"""What PyTorch returns in place of a result that the call has not asked for."""


class Operands(NamedTuple):
    """A call's tensors with one batch dimension, and b as it stands in a solve from the left."""

    a: Tensor
    b: Tensor
    """The right-hand sides, or the matrix again if there are none."""
    pivots: Tensor | None = None
    rcond: float | None = None


class Arguments(NamedTuple):
    """The arguments of a factorisation or a solve. Each operator has only some of them."""

    kind: "Kind"
    a: Tensor
    b: Tensor | None = None
    pivots: Tensor | None = None
    upper: bool = False
    unit: bool = False
    left: bool = True
    adjoint: bool = False
    pivoting: bool = True
    vectors: bool = True
    full: bool = False
    method: str | None = None
    """The `driver` of an SVD or of least squares, or the `mode` of a QR."""
    rcond: float | None = None
    is_vector: bool = False
    """Whether b was given as a vector, and has gained its last dimension here."""

    @property
    def shaping(self) -> Tensor:
        """Return the argument whose matrices have the problem's shape."""
        return self.b if self.b is not None and self.kind.solves else self.a

    @property
    def batch(self) -> tuple[int, ...] | None:
        """Return the batch's shape, or None if the arguments do not broadcast."""
        return broadcast_batch(self.a.shape[:-2], () if self.b is None else self.b.shape[:-2])

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of `shaping`, with its batch broadcast."""
        return (*(self.batch or ()), *self.shaping.shape[-2:])

    @property
    def problem(self) -> Problem:
        """Describe the call in numbers. Wrong shapes give a problem with nothing to compute."""
        kind, b, batch = self.kind, self.a if self.b is None else self.b, self.batch
        if batch is None or min(self.a.ndim, b.ndim) < 2:
            return Problem(kind, matrices=0, rows=0, columns=0)
        rows, columns = self.shaping.shape[-2:][:: 1 if self.left else -1]
        options = self.upper, self.unit, self.adjoint == self.left, self.vectors, self.full
        sides = 0 if self.b is None or kind.solves else b.shape[-1]
        return Problem(kind, prod(batch), rows, columns, *options, sides)

    def flat(self) -> Operands:
        """Return the tensors with one batch dimension, and a solve from the right as its transpose."""
        a, pivots = self.flatten(self.a), None if self.pivots is None else self.flatten(self.pivots, 1)
        b = a if self.b is None else self.flatten(self.b if self.left else self.b.mT)
        return Operands(a, b, pivots, self.rcond)

    def flat_results(self, results: list[Tensor]) -> list[Tensor]:
        """Return the results with one batch dimension, and a solution as in a solve from the left."""
        depth = len(self.batch or ())
        first, *rest = (self.flatten(x, x.ndim - depth) if x.numel() else x for x in results)
        return [first[..., None] if self.is_vector else first if self.left else first.mT, *rest]

    def flatten(self, x: Tensor, dimensions: int = 2) -> Tensor:
        """Fold x's batch into one dimension. That is a view, unless the batch's strides forbid it."""
        batch, own = self.batch or (), x.shape[x.ndim - dimensions :]
        return x.expand((*batch, *own)).reshape(prod(batch), *own)


def why_uncovered(given: Arguments, outs: tuple[Tensor, ...]) -> str | None:
    """Return why the call is PyTorch's at any precision, if it is."""
    a, b, pivots = given.a, given.b, given.pivots
    for x in (a, b):
        if x is not None and x.dtype is not torch.float32:
            return f"only float32 is routed, and this is {x.dtype}"
    if any(
        x is not None and (x.device != a.device or x.is_neg() or storage.has_names(x))
        for x in (a, b, pivots, *outs)
    ):
        return "the tensors have names, are negated views, or are on different devices"
    if not given.problem.matrices:
        return "the shapes do not fit, or the batch is empty"
    if why := given.kind.why_declined(given):
        return why
    for out, result in zip(outs, given.kind.results(given) if outs else (), strict=True):
        if out.dtype is not result.dtype or (out.numel() and out.shape != result.shape):
            return "`out` has another type or shape than the result"
    return None
