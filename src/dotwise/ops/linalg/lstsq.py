"""Least squares, by the normal equations in float64.

They are a.T @ a @ x = a.T @ b, where a.T @ a is the Gram matrix. The `sides` are the columns of b, a
problem's `order` is the matrix's shorter side, and its `length` the longer. `steps.inner` gives a.T @ b in
float64, with the sums of b's squares as one more row. `LEAST_RESOLVED_RATIO` is the least share of the
largest singular value that a Gram matrix resolves.

The call's record is a `Kind`. Its `compute` may return False, to leave a call to PyTorch after all. A
`Sample` says how much of a result is judged. `ROUNDED_ONCE_BOUND` is the bound of a result that is computed
in float64 and rounded once, and `U` is float32's unit roundoff. `by_columns` describes a column-major result.
"""

from collections.abc import Iterator
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, Target
from dotwise.numerics.bounds import U
from dotwise.numerics.schemes import Scheme
from dotwise.ops.linalg import cost
from dotwise.ops.linalg.arguments import EMPTY_RESULT, Arguments, Operands, Result, by_columns, by_rows
from dotwise.ops.linalg.gram import or_one
from dotwise.ops.linalg.judge import Compare, Comparison, Sample, compare_normwise
from dotwise.ops.linalg.kind import ROUNDED_ONCE_BOUND, Kind
from dotwise.ops.linalg.plan import INNER_KERNEL, Plan
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.linalg.svd import LEAST_RESOLVED_RATIO
from dotwise.ops.policy import Estimate

SHIFTS = (2.0**-44, 2.0**-38, 2.0**-32)
"""What is added in turn to a singular Gram matrix's diagonal, relative to it. The first is the square of
four roundings of float32, so it damps only what the matrix's values do not determine."""
LEAST_VALUES = 2**16
"""A level leaves a batch with fewer values to PyTorch without an estimate."""


class LeastSquares(Kind):
    """The record of `torch.linalg.lstsq`.

    Its results are the solution, residuals, rank and singular values.
    """

    name = "least squares"

    def flops(self, problem: Problem) -> float:
        m, n = problem.length, problem.order
        return 2 * n * n * (m - n / 3) + 4 * m * n * problem.sides if problem.sides else 0

    def results(self, given: Arguments) -> list[Result]:
        (*batch, rows, columns), sides, driver = given.shape, given.problem.sides, _driver(given)
        # PyTorch's solution is the top of a buffer that has held the right-hand sides.
        shape, strides = (*batch, columns, sides), by_columns(*batch, max(rows, columns), sides).strides
        return [
            Result(shape[:-1], strides[:-1]) if given.is_vector else Result(shape, strides),
            by_rows(*batch, sides) if rows > columns and driver != "gelsy" else EMPTY_RESULT,
            by_rows(*([0] if driver == "gels" else batch), dtype=torch.int64),
            by_rows(*batch, min(rows, columns)) if driver in ("gelsd", "gelss") else EMPTY_RESULT,
        ]

    def by_torch(self, given: Arguments) -> Any:
        assert given.b is not None
        b = given.b[..., 0] if given.is_vector else given.b
        return torch.linalg.lstsq(given.a, b, given.rcond, driver=given.method)

    def why_declined(self, given: Arguments) -> str | None:
        a, b = given.a, given.b
        if b is None or b.ndim != a.ndim or b.shape[-2] != a.shape[-2] or given.shape != a.shape:
            return "the shapes do not fit, or the matrix is broadcast"
        drivers = ("gels",) if a.is_cuda else ("gels", "gelsy", "gelsd", "gelss")
        return None if _driver(given) in drivers else "the driver is unknown on this device"

    def is_small(self, problem: Problem) -> bool:
        return problem.matrices * problem.rows * problem.columns < LEAST_VALUES

    def plan(self, problem: Problem, scheme: Scheme, target: Target | None) -> Plan:
        return Plan(scheme, "the normal equations in float64", own_kernels=frozenset([INNER_KERNEL]))

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        (solution, residuals, rank, values), a, b = results, given.a, given.b
        is_wide = problem.rows < problem.columns
        squares = steps.inner(a.mT if is_wide else a)[:, :-1]
        if is_wide:
            whole = (sides := b.double()).square().sum(1)
        else:
            sides, whole = (products := steps.inner(a, b))[:, :-1], products[:, -1]
        diagonal = squares.diagonal(dim1=1, dim2=2)
        sizes, total = or_one(diagonal), diagonal.sum() + whole.sum()
        if rank.numel() and not (
            total.isfinite() and _reveal_full_rank(squares, problem, given, rank, values)
        ):
            return False
        # A shift would weigh a wide matrix's rows, and so change the problem.
        for shift in (*SHIFTS[: 0 if is_wide else None], None):
            factor, info = torch.linalg.cholesky_ex(squares)
            halfway = torch.linalg.solve_triangular(factor, sides, upper=False)
            x = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
            pivots = factor.diagonal(dim1=1, dim2=2).square().div_(sizes)
            is_singular = (pivots.amin(1) > SHIFTS[0] / 2).logical_not_().logical_or_(info)
            # The host waits once, when all the work is queued.
            magnitude, singular = torch.stack([total, is_singular.sum()]).tolist()
            if not isfinite(magnitude) or (singular and shift is None):
                return False
            if not (singular and shift):
                break
            diagonal.addcmul_(sizes, is_singular[:, None], value=shift)
        solution.copy_(torch.bmm(a.mT.double(), x) if is_wide else x)
        if residuals.numel():
            residuals.copy_(whole.sub_(halfway.square_().sum(1)).clamp_(min=0))
        return True

    def time(self, problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
        """Estimate the products, their traffic and Cholesky's chain, as fitted on an H200."""
        count, m, n, sides = problem.matrices, problem.length, problem.order, problem.sides
        flops = count * n * (1.2 * m * n + n * n / 3 + 2 * (m + n) * sides)
        card = cost.float64_time(flops, gpu) + cost.memory_time(8 * count * m * (n + sides), gpu)
        return Estimate(card=card + 1e-3 + 0.8e-6 * n, host=1.7e-3)

    def torch_time(self, problem: Problem, gpu: Gpu) -> float:
        count, m, n = problem.matrices, problem.length, problem.order
        looped = count * (0.3e-3 + 0.7 * cost.torch_qr_time(m, n, self.flops(problem), gpu))
        # cuBLAS takes a batch of short matrices side by side.
        return min(looped, 40e-9 * m * n * n) if count > 1 and m <= 512 else looped

    def judge(self, sample: Sample, given: Operands) -> Compare:
        chosen = sample.columns(sample.problem.sides)
        a, b = given.a.double(), given.b[..., chosen].double()

        def compare(solution: Tensor, *_: Tensor) -> Iterator[Comparison]:
            """Compare the two sides of the normal equations, with each row over its column's norm."""
            x, norms = solution[..., chosen].double(), torch.linalg.vector_norm(a, dim=1, keepdim=True)
            directions = (a / or_one(norms)).mT
            # A solution that is not finite fails, unless the input is not finite either, or may overflow it.
            sides = torch.linalg.vector_norm(b, dim=1, keepdim=True)
            largest = sides / (SHIFTS[0] ** 0.5 * norms.where(norms > 0, torch.inf).amin(2, keepdim=True))
            overflows = x.isinf().any(1, keepdim=True) & (largest > torch.finfo(torch.float32).max)
            size = (norms @ x.abs().nan_to_num(0, 0) + sides).masked_fill(overflows, torch.inf)
            # One term may underflow.
            judge, product = compare_normwise(directions @ (a @ x), directions @ b, size, terms=1)
            judge.slack.mul_(norms.sum(2, keepdim=True))
            yield judge, product

        return compare

    def bound(self, problem: Problem, plan: Plan) -> float:
        return ROUNDED_ONCE_BOUND


LEAST_SQUARES = LeastSquares()


def _driver(given: Arguments) -> str:
    """Return the LAPACK driver that the call names, or PyTorch's default on its device."""
    return (given.method or ("gelsy" if given.a.device.type == "cpu" else "gels")).lower()


def _reveal_full_rank(
    squares: Tensor, problem: Problem, given: Operands, rank: Tensor, values: Tensor
) -> bool:
    """Fill the results of the CPU's rank-revealing drivers, and return whether the rank is clearly full."""
    found = torch.linalg.eigvalsh(squares).clamp_(min=0).sqrt_().flip(1)
    cutoff = max(2 * U * problem.length if given.rcond is None else given.rcond, LEAST_RESOLVED_RATIO / 2)
    rank.fill_(problem.order)
    if values.numel():
        values.copy_(found)
    return bool((found[:, -1] > 2 * cutoff * found[:, 0]).all())
