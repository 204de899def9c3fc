"""The arguments of PyTorch's operators, and the results that they ask for.

This runs below autograd, so the tensors are plain memory. Whatever is doubtful goes back to PyTorch, which
then raises its own errors.
"""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.ops.linalg.problem import Kind, Problem
from dotwise.runtime.compat import storage
from dotwise.runtime.shapes import broadcast_batch, contiguous_strides


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Arguments(NamedTuple):
    """The arguments of a factorisation or a solve. Each operator has only some of them."""

    kind: Kind
    a: Tensor
    b: Tensor | None = None
    pivots: Tensor | None = None
    upper: bool = False
    unit: bool = False
    left: bool = True
    adjoint: bool = False
    pivoting: bool = True

    @property
    def shaping(self) -> Tensor:
        """Return the argument whose matrices have the result's shape."""
        return self.a if self.b is None else self.b

    @property
    def batch(self) -> tuple[int, ...] | None:
        """Return the batch's shape, or None if the arguments do not broadcast."""
        return broadcast_batch(self.a.shape[:-2], () if self.b is None else self.b.shape[:-2])

    @property
    def problem(self) -> Problem:
        """Describe the call in numbers. Wrong shapes give a problem with nothing to compute."""
        x, batch = self.shaping, self.batch
        if batch is None or min(self.a.ndim, x.ndim) < 2:
            return Problem(self.kind, 0, 0, 0)
        rows, columns = x.shape[-2:][:: 1 if self.left else -1]
        return Problem(
            self.kind, prod(batch), rows, columns, self.upper, self.unit, self.adjoint == self.left
        )

    @property
    def results(self) -> list[Result]:
        """List the results' shapes, strides and dtypes, as PyTorch lays them out."""
        batch, (rows, columns) = self.batch or (), self.shaping.shape[-2:]
        *strides, down, across = contiguous_strides((*batch, rows, columns))
        if self.left or self.kind is not Kind.LU_SOLVE:
            down, across = 1, rows
        counts = {Kind.CHOLESKY: [batch], Kind.LU: [(*batch, min(rows, columns)), batch]}.get(self.kind, [])
        matrices = Result((*batch, rows, columns), (*strides, down, across), torch.float32)
        return [matrices, *(Result(shape, contiguous_strides(shape), torch.int32) for shape in counts)]

    def flat(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return a, b and the pivots with one batch dimension, and b as it stands in a solve from the
        left."""
        b = None if self.b is None else self.flatten(self.b if self.left else self.b.mT)
        return self.flatten(self.a), b, None if self.pivots is None else self.flatten(self.pivots, 1)

    def flatten(self, x: Tensor, dimensions: int = 2) -> Tensor:
        """Fold x's batch into one dimension. That is a view, unless the batch's strides forbid it."""
        batch, own = self.batch or (), x.shape[x.ndim - dimensions :]
        return x.expand((*batch, *own)).reshape(prod(batch), *own)

    def by_torch(self) -> Tensor | tuple[Tensor, ...]:
        kind, a, _, pivots, upper, unit, left, adjoint, pivoting = self
        b = self.shaping
        return {
            Kind.CHOLESKY: lambda: torch.linalg.cholesky_ex(a, upper=upper),
            Kind.LU: lambda: torch.linalg.lu_factor_ex(a, pivot=pivoting),
            Kind.TRIANGULAR: lambda: torch.linalg.solve_triangular(
                a, b, upper=upper, left=left, unitriangular=unit
            ),
            Kind.CHOLESKY_SOLVE: lambda: torch.cholesky_solve(b, a, upper),
            Kind.LU_SOLVE: lambda: torch.linalg.lu_solve(a, pivots, b, left=left, adjoint=adjoint),
            Kind.CHOLESKY_INVERSE: lambda: torch.cholesky_inverse(a, upper),
        }[kind]()


def uncovered(given: Arguments, outs: tuple[Tensor, ...]) -> str | None:
    """Return why the call is PyTorch's at any precision, if it is."""
    a, b, pivots, problem = given.a, given.b, given.pivots, given.problem
    for x in (a, given.shaping):
        if x.dtype is not torch.float32:
            return f"only float32 is routed, and this is {x.dtype}"
    if any(
        x is not None and (x.device != a.device or x.is_neg() or storage.has_names(x))
        for x in (a, b, pivots, *outs)
    ):
        return "the tensors have names, are negated views, or are on different devices"
    if not problem.matrices or (given.kind is not Kind.LU and a.shape[-2:] != (problem.rows,) * 2):
        return "the shapes do not fit, or the batch is empty"
    if pivots is not None and (pivots.dtype is not torch.int32 or pivots.shape != a.shape[:-1]):
        return "the pivots do not fit"
    if not given.pivoting:
        return "LU is routed only with pivoting"
    for out, result in zip(outs, given.results if outs else (), strict=True):
        if out.dtype is not result.dtype or (out.numel() and out.shape != result.shape):
            return "`out` has another type or shape than the result"
    return None


def refused_on_cpu(given: Arguments) -> bool:
    """Whether PyTorch raises for the values themselves, as it does only there."""
    if given.pivots is not None:
        return bool(((given.pivots < 1) | (given.pivots > given.a.shape[-1])).any())
    return given.kind is Kind.CHOLESKY_INVERSE and not given.a.diagonal(dim1=-2, dim2=-1).all()
