"""The judge of a factorisation or a solution, by its float64 residual, which conditioning does not
inflate.

A `Judge` holds the exact values that a product of the results should have, and the magnitudes that its error
bound multiplies. Its `slack` is what underflow may add to that, and it skips what is not `comparable`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.numerics.bounds import underflow_bound
from dotwise.numerics.judge import Errors, Judge, Relative
from dotwise.ops.linalg.arguments import Arguments, Operands
from dotwise.ops.linalg.problem import Problem

Comparison = tuple[Judge, Tensor]
"""A judge, and the float64 product of results that it is to judge."""
Compare = Callable[..., Iterable[Comparison]]
"""A function of a sample of the results, with one batch dimension."""


class Sample(NamedTuple):
    """The problem that is judged, and how many of its columns are."""

    problem: Problem
    most_columns: int
    device: torch.device

    def columns(self, count: int) -> Tensor:
        """Return the numbers of the columns that are judged, given how many there are."""
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
        return order[: self.most_columns].to(self.device)

    def rows(self, count: int) -> Tensor:
        """Return the indices of `count` rows, as a column that broadcasts against `columns`."""
        return torch.arange(count, device=self.device)[:, None]


class Residual:
    """A judge of the residuals in a sample of matrices and columns."""

    def __init__(self, given: Arguments, matrices: int, columns: int) -> None:
        self._given, problem = given, given.problem
        self._spread = slice(None, None, -(-problem.matrices // matrices))
        operands = Operands(*(x[self._spread] if isinstance(x, Tensor) else x for x in given.flat()))  # type: ignore[arg-type]
        self._compare = given.kind.judge(Sample(problem, columns, given.a.device), operands)

    def errors(self, result: Any, relative: Relative) -> Errors | None:
        """Return the largest errors among the residuals, or None if nothing can be compared."""
        results = self._given.flat_results([result] if isinstance(result, Tensor) else list(result))
        pairs = self._compare(*(x[self._spread] for x in results))
        found = [errors for judge, product in pairs if (errors := judge.errors(product, relative))]
        return Errors(*map(max, zip(*found, strict=True))) if found else None


def compare_factors(factors: list[Tensor], columns: Tensor, exact: Tensor) -> Comparison:
    """Compare these float64 matrices times the columns with `exact`, relative to the factors' magnitudes."""
    columns, lost = columns.double(), underflow_bound(columns.shape[1])
    size, slack = columns.abs(), torch.zeros_like(columns[..., :1])
    for factor in reversed(factors):
        magnitudes = factor.abs()
        columns, size, slack = factor @ columns, magnitudes @ size, magnitudes @ (slack + lost) + lost
    return Judge(exact.double(), size, slack, exact.isfinite() & size.isfinite(), pick=lambda x: x), columns


def compare_triangles(lower: Tensor, columns: Tensor, exact: Tensor) -> Comparison:
    """Compare the two factors of a Cholesky or LU factorisation with the matrix."""
    judge, product = compare_factors([lower], columns, exact)
    # What underflows in the first factor meets the second.
    lost = underflow_bound(1) * columns.double().abs().sum(1, keepdim=True)
    return replace(judge, slack=judge.slack + lost), product


def compare_normwise(product: Tensor, exact: Tensor, norms: Tensor, terms: int) -> Comparison:
    """Compare each element relative to a norm. Nothing is compared where that is past float32's range."""
    size, slack = norms.expand_as(product), torch.full_like(norms, underflow_bound(terms))
    comparable = size <= torch.finfo(torch.float32).max
    return Judge(exact.double().expand_as(product), size, slack, comparable, pick=lambda x: x), product


def compare_orthogonal(sample: Sample, q: Tensor, is_finite: Tensor) -> Comparison:
    """Compare some columns of q.T @ q with the identity, for the matrices whose input `is_finite`."""
    count, q = q.shape[2], q.double()
    ones = q.new_ones(len(q)).where(is_finite, torch.nan)[:, None, None]
    chosen = sample.columns(count)
    return compare_normwise(q.mT @ q[..., chosen], sample.rows(count) == chosen, ones, 0)


def triangle(x: Tensor, upper: bool, unit: bool) -> Tensor:
    """Return one triangle of x in float64, with ones on its diagonal if it is `unit`."""
    x = x.double().triu() if upper else x.double().tril()
    if unit:
        x.diagonal(dim1=1, dim2=2).fill_(1)
    return x
