"""The SVD, from the eigenvectors of Gram matrices in float64.

The Gram matrix of x is x.T @ x. A problem's `order` is the matrix's shorter side, and its `length` the
longer. A matrix is graded if its rows or columns differ greatly in norm.

The call's record is a `Kind`. Its `compute` may return False, to leave a call to PyTorch after all. `judge`
returns a function that holds a sample of the results against the matrix. `ROUNDED_ONCE_BOUND` is the bound of
a result that is computed in float64 and rounded once. `by_columns` describes a column-major result.
"""

from collections.abc import Iterator
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, Target
from dotwise.numerics.schemes import Scheme
from dotwise.ops.linalg import cost, cusolver
from dotwise.ops.linalg.arguments import EMPTY_RESULT, Arguments, Operands, Result, by_columns, by_rows
from dotwise.ops.linalg.gram import gram, or_one
from dotwise.ops.linalg.judge import Compare, Comparison, Sample, compare_normwise, compare_orthogonal
from dotwise.ops.linalg.kind import ROUNDED_ONCE_BOUND, Kind
from dotwise.ops.linalg.plan import Plan
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.policy import Estimate
from dotwise.runtime.compat import solvers

LEAST_RESOLVED_RATIO = 2.0**-12
"""One Gram matrix resolves singular values down to this share of its largest. Their vectors are then
orthogonal to about 2^-53 over its square."""
FLOOR = 2.0**-60
"""A singular value under this share of the largest counts as zero. It is far under float64's rounding."""
GRADED = 2.0**-30
"""Jacobi's method may keep singular values that we lose, if rows and columns differ in norm by this much."""
LEAST_ORDER = 64
"""A level leaves a matrix with a shorter side to PyTorch without an estimate."""


class Svd(Kind):
    """The record of `torch.linalg.svd` and `svdvals`. Its results are U, S and Vh."""

    name = "SVD"

    def flops(self, problem: Problem) -> float:
        m, n = problem.length, problem.order
        return 6 * m * n * n + 20 * n**3 if problem.vectors else 2 * m * n * n + 2 * n**3

    def results(self, given: Arguments) -> list[Result]:
        *batch, rows, columns = given.shape
        order = min(rows, columns)
        if not given.vectors:
            return [EMPTY_RESULT, by_rows(*batch, order), EMPTY_RESULT]
        u = by_columns(*batch, rows, rows if given.full else order)
        vh = (by_rows if given.a.is_cuda else by_columns)(*batch, columns if given.full else order, columns)
        return [u, by_rows(*batch, order), vh]

    def by_torch(self, given: Arguments) -> Any:
        if given.vectors:
            return torch.linalg.svd(given.a, given.full, driver=given.method)
        return given.a.new_empty(0), torch.linalg.svdvals(given.a, driver=given.method), given.a.new_empty(0)

    def why_declined(self, given: Arguments) -> str | None:
        return given.method and "the call names a driver"

    def is_small(self, problem: Problem) -> bool:
        return problem.order < LEAST_ORDER

    def plan(self, problem: Problem, scheme: Scheme, target: Target | None) -> Plan:
        return Plan(scheme, "the eigenvectors of Gram matrices in float64")

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        is_wide = problem.rows < problem.columns
        if (found := decompose((given.a.mT if is_wide else given.a).double())) is None:
            return False
        (left, values, right), (u, s, vh) = found, results
        s.copy_(values)
        if problem.vectors:
            longer, shorter = (vh.mT, u) if is_wide else (u, vh.mT)
            shorter.copy_(right)
            longer[..., : problem.order] = left
            if more := longer.shape[2] - problem.order:
                longer[..., problem.order :] = complement(left, more)
        return True

    def time(self, problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
        """Estimate a matrix of full rank, as fitted on an H200. A lower rank slows PyTorch as much as us."""
        count, m, n = problem.matrices, problem.length, problem.order
        products = cost.float64_time(count * 4 * m * n * (m if problem.full else n), gpu)
        # With no FLOPs, this is the time of cuSOLVER's chain of reflections alone.
        rest = count * cost.torch_qr_time(m, n, flops=0, gpu=gpu) if problem.full and m > n else 0
        seconds = 1.2e-3 + _eigh_time(count, n, _is_batched(count, n)) + products + rest
        return Estimate(seconds + cost.memory_time(60 * count * m * n, gpu), seconds)

    def torch_time(self, problem: Problem, gpu: Gpu) -> float:
        """Estimate Jacobi's method, matrix by matrix. A tall one is first reduced by QR."""
        m, n = problem.length, problem.order
        reduction = cost.torch_qr_time(m, n, 4 * m * n * (m if problem.full else n), gpu) if m > 2 * n else 0
        return problem.matrices * (18e-6 * n + 30e-9 * n**2 + 7e-12 * n**3 + 0.8 * reduction)

    def judge(self, sample: Sample, given: Operands) -> Compare:
        problem, is_finite = sample.problem, given.a.isfinite().flatten(1).all(1)
        a, chosen = given.a.nan_to_num(0, 0, 0), sample.columns(problem.columns)
        exact = a[..., chosen] if problem.vectors else torch.linalg.svdvals(a.double())[:, None]
        frobenius = torch.linalg.vector_norm(a.double(), dim=(1, 2)).where(is_finite, torch.nan)

        def compare(u: Tensor, s: Tensor, vh: Tensor) -> Iterator[Comparison]:
            # The largest singular value is the matrix's norm. A wrong one must not widen the bound.
            norms, product = frobenius.minimum(s[:, 0].nan_to_num(0))[:, None, None], s[:, None].double()
            if problem.vectors:
                product = u[..., : problem.order] * product @ vh[:, : problem.order, chosen].double()
                yield from (compare_orthogonal(sample, x, is_finite) for x in (u, vh.mT))
            yield compare_normwise(product, exact, norms, problem.order)

        return compare

    def bound(self, problem: Problem, plan: Plan) -> float:
        return ROUNDED_ONCE_BOUND


SVD = Svd()


def decompose(x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return U, S and V of float64 matrices that are not wide, or None if they hold Inf or NaN."""
    squares = gram(x)
    if not isfinite(squares.diagonal(dim1=1, dim2=2).sum().item()):
        return None
    u, s, v = _rotate(x, squares)
    if _resolve_the_rest(u, s, v, 0):
        for number in (s[:, -1] < GRADED * s[:, 0]).nonzero().flatten().tolist():
            _redo_if_graded(x[number], u[number], s[number], v[number])
    # Rounding may have left two neighbours out of order.
    return u.div_(or_one(s)[:, None]), s.cummin(1)[0], v


def _rotate(x: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return x @ v, the norms of its columns, and v, for the Gram matrix's eigenvectors, largest first."""
    # Negating the matrix puts the largest first, and scaling keeps cuSOLVER's own squares in range.
    largest = squares.diagonal(dim1=1, dim2=2).amax(1).clamp_(min=torch.finfo(x.dtype).tiny)
    v = _eigenvectors(squares.div_(largest.neg_()[:, None, None]))
    columns = torch.bmm(v.mT, x.mT).mT
    return columns, torch.linalg.vector_norm(columns, dim=1), v


def _eigenvectors(squares: Tensor) -> Tensor:
    """Return the eigenvectors of symmetric matrices, by cuSOLVER's routine for a batch if that is faster."""
    count, order, _ = squares.shape
    if not (squares.is_cuda and _is_batched(count, order)):
        return torch.linalg.eigh(squares)[1]
    vectors, info = cusolver.find_eigenvectors(squares)
    solvers.check_errors(info, "linalg.svd", count == 1)
    return vectors


def _eigh_time(count: int, n: int, is_batched: bool) -> float:
    """Estimate `eigh` in float64. cuSOLVER's routine for a batch is slow for each, but runs many at once."""
    if is_batched:
        return max(1.3e-3 * max(n / 128, 1) ** 2.2, count * 15e-12 * n**3)
    return count * (10.5e-6 * n + 1e-12 * n**3)


def _is_batched(count: int, n: int) -> bool:
    """Return whether cuSOLVER's `eigh` for a batch can take these matrices, and is the faster."""
    is_faster = count > 1 and _eigh_time(count, n, is_batched=True) < _eigh_time(count, n, is_batched=False)
    return is_faster and count * n * n < 2**31 and cusolver.batches_eigh()


def _resolve_the_rest(u: Tensor, s: Tensor, v: Tensor, start: int) -> bool:
    """Recompute the columns from `start` on that their Gram matrix has not resolved. Return whether any were.

    U is not yet normalised. Matrices in which as many columns are resolved go on together.
    """
    norms, order = s.cpu(), s.shape[1]
    least = torch.maximum(LEAST_RESOLVED_RATIO * norms[:, start], FLOOR * norms[:, 0])
    counts = start + (norms[:, start:] > least[:, None]).cumprod(1).sum(1)
    for done in (groups := sorted({*counts.tolist()} - {order})):
        chosen = (counts == done).nonzero().flatten()
        places = slice(None) if len(chosen) == len(s) else chosen.to(s.device)
        group = u[places], s[places], v[places]
        _decompose_from(*group, done, is_zero=done == start)
        u[places], s[places], v[places] = group
    return bool(groups)


def _decompose_from(u: Tensor, s: Tensor, v: Tensor, start: int, is_zero: bool) -> None:
    """Decompose what the columns from `start` on hold beyond the earlier ones, which may be nothing."""
    basis, rest = u[..., :start] / s[:, None, :start], u[..., start:]
    if is_zero:
        s[:, start:], rest[:] = 0, complement(basis, rest.shape[2])
        return
    # The basis is orthogonal only to about 1e-9, so one projection would leave too much.
    for _ in range(2):
        rest.baddbmm_(basis, torch.bmm(basis.mT, rest), alpha=-1)
    rest[:], s[:, start:], rotation = _rotate(rest, gram(rest))
    v[..., start:] = torch.bmm(v[..., start:], rotation)
    _resolve_the_rest(u, s, v, start)


def _redo_if_graded(x: Tensor, u: Tensor, s: Tensor, v: Tensor) -> None:
    """Give a graded matrix to PyTorch's own method, in float64."""
    norms = [torch.linalg.vector_norm(x, dim=each) for each in (1, 0)]
    down, across = (each.where(each > 0, torch.inf).min() / each.max() for each in norms)
    if down * across < GRADED:
        left, s[:], right = torch.linalg.svd(x, full_matrices=False)
        if x.is_cpu:
            # LAPACK keeps tiny values only without vectors, and with the large rows and columns first.
            rows, columns = (each.argsort(descending=True) for each in norms)
            s[:] = torch.linalg.svdvals(x[rows[:, None], columns])
        u[:], v[:] = left * or_one(s), right.mT


def complement(basis: Tensor, count: int) -> Tensor:
    """Return the given number of orthonormal columns that are orthogonal to those of an orthonormal basis."""
    matrices, rows, known = basis.shape
    found = basis.new_zeros(matrices, count, rows).mT
    found.diagonal(-known, 1, 2).fill_(1)
    return torch.ormqr(*torch.geqrf(basis), found) if known else found
