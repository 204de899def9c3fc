"""The judge of a factorisation or a solution, by its float64 residual, which conditioning does not
inflate."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.bounds import U, relative_bound, underflow_bound
from dotwise.numerics.judge import Errors, Judge, Relative
from dotwise.numerics.schemes import FP16X3, Scheme
from dotwise.ops.linalg.arguments import Arguments
from dotwise.ops.linalg.problem import Kind, Problem
from dotwise.ops.linalg.steps import order_of


def residual_bound(problem: Problem, scheme: Scheme) -> float:
    """Return each element's bound, relative to the product of the factors' magnitudes.

    For `fp16x3` it is LAPACK's.
    """
    terms = (problem.order + 1) * U
    each = terms / (1 - terms) + (0 if scheme is FP16X3 else relative_bound(scheme, problem.order))
    return (1 + each) ** (1 if problem.kind in (Kind.CHOLESKY, Kind.LU) else len(problem.sweeps)) - 1


class Residual:
    """A judge of the residual in a sample of matrices and columns. It copies what the call may overwrite."""

    def __init__(self, given: Arguments, matrices: int, columns: int) -> None:
        self._given, self._problem = given, (problem := given.problem)
        self._spread = slice(None, None, -(-problem.matrices // matrices))
        a, b, pivots = (None if x is None else x[self._spread] for x in given.flat())
        assert a is not None
        order = torch.randperm(problem.columns, generator=torch.Generator().manual_seed(0), device="cpu")
        self._chosen = chosen = order[:columns].to(a.device)
        self._rows = rows = torch.arange(problem.rows, device=a.device)[:, None]
        if problem.kind is Kind.CHOLESKY:
            self._exact = torch.where((rows >= chosen) != problem.upper, a[..., chosen], a.mT[..., chosen])
        elif problem.kind is Kind.LU:
            self._exact = a[..., chosen]
        else:
            self._exact = (rows == chosen).expand(len(a), -1, -1) if b is None else b[..., chosen]
            self._a, self._pivots = a.clone(), pivots

    def errors(self, result: Any, relative: Relative) -> Errors | None:
        """Return a result's errors, or None if nothing can be compared, as for a matrix that is not positive
        definite."""
        given, spread = self._given, self._spread
        if isinstance(result, Tensor):
            return self._of_solution(given.flatten(result if given.left else result.mT)[spread], relative)
        x, counts = given.flatten(result[0])[spread], given.flatten(result[1], len(result) - 2)[spread]
        if self._problem.kind is Kind.CHOLESKY:
            lower = (x.mT if given.upper else x).double()
            columns, exact = (
                lower.mT[..., self._chosen],
                self._exact.where(counts[:, None, None] == 0, torch.nan),
            )
        else:
            order = self._problem.order
            lower, exact = _triangle(x[..., :order], False, True), _swapped(self._exact, counts)
            columns = x[:, :order, self._chosen].where(self._rows[:order] <= self._chosen, 0)
        judge, product = judge_factors([lower], columns, exact)
        # What underflows in the first factor meets the second.
        lost = underflow_bound(1) * columns.double().abs().sum(1, keepdim=True)
        return replace(judge, slack=judge.slack + lost).errors(product, relative)

    def _of_solution(self, x: Tensor, relative: Relative) -> Errors | None:
        problem, columns, exact = self._problem, x[..., self._chosen], self._exact
        if self._pivots is not None and problem.transposed:
            columns = _swapped(columns, self._pivots)
        elif self._pivots is not None:
            exact = _swapped(exact, self._pivots)
        factors = [_triangle(self._a.mT if turned else self._a, *rest) for turned, *rest in problem.sweeps]
        judge, product = judge_factors(factors, columns, exact)
        if problem.kind is Kind.CHOLESKY_INVERSE:
            # As docs/bounds.md has it, with w the factor's inverse.
            lower, identity = factors[0], torch.eye(problem.rows, dtype=torch.float64, device=x.device)
            w, lower = torch.linalg.solve_triangular(lower, identity, upper=False).abs_(), lower.abs_()
            some = w[..., self._chosen]
            judge = replace(judge, size=lower @ (lower.mT @ (w.mT @ some) + w @ (lower @ some)))
        return judge.errors(product, relative)


def judge_factors(factors: list[Tensor], columns: Tensor, exact: Tensor) -> tuple[Judge, Tensor]:
    """Return a judge of whether these float64 matrices times the columns equal `exact`, and that product."""
    columns, lost = columns.double(), underflow_bound(columns.shape[1])
    size, slack = columns.abs(), torch.zeros_like(columns[..., :1])
    for factor in reversed(factors):
        magnitudes = factor.abs()
        columns, size, slack = factor @ columns, magnitudes @ size, magnitudes @ (slack + lost) + lost
    return Judge(exact.double(), size, slack, exact.isfinite() & size.isfinite(), lambda x: x), columns


def _swapped(x: Tensor, pivots: Tensor) -> Tensor:
    return x.take_along_dim(order_of(pivots, x.shape[1])[..., None], 1)


def _triangle(x: Tensor, upper: bool, unit: bool) -> Tensor:
    x = x.double().triu() if upper else x.double().tril()
    if unit:
        x.diagonal(dim1=1, dim2=2).fill_(1)
    return x
