"""Least squares, by the normal equations in float64."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, Target
from dotwise.numerics.bounds import U
from dotwise.numerics.schemes import Scheme
from dotwise.ops.linalg.arguments import UNWANTED, Arguments, Operands, Result, by_columns, by_rows
from dotwise.ops.linalg.gram import gram
from dotwise.ops.linalg.judge import Compare, Comparison, Sample, compare_normwise
from dotwise.ops.linalg.kind import ROUNDED, Kind
from dotwise.ops.linalg.plan import Plan
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.linalg.svd import RESOLVED
from dotwise.ops.policy import Estimate

SHIFTS = (2.0**-44, 2.0**-38, 2.0**-32)
"""What is added in turn to a singular Gram matrix's diagonal, relative to it. The first is the square of
four roundings of float32, so it damps only what the matrix's values do not determine."""
LEAST_VALUES = 2**16


class LeastSquares(Kind):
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
            by_rows(*batch, sides) if rows > columns and driver != "gelsy" else UNWANTED,
            by_rows(*([0] if driver == "gels" else batch), dtype=torch.int64),
            by_rows(*batch, min(rows, columns)) if driver in ("gelsd", "gelss") else UNWANTED,
        ]

    def by_torch(self, given: Arguments) -> Any:
        assert given.b is not None
        b = given.b[..., 0] if given.is_vector else given.b
        return torch.linalg.lstsq(given.a, b, given.rcond, driver=given.method)

    def obstacle(self, given: Arguments) -> str | None:
        a, b = given.a, given.b
        if b is None or b.ndim != a.ndim or b.shape[-2] != a.shape[-2] or given.shape != a.shape:
            return "the shapes do not fit, or the matrix is broadcast"
        drivers = ("gels",) if a.is_cuda else ("gels", "gelsy", "gelsd", "gelss")
        return None if _driver(given) in drivers else "the driver is unknown on this device"

    def is_small(self, problem: Problem) -> bool:
        return problem.matrices * problem.rows * problem.columns < LEAST_VALUES

    def plan(self, problem: Problem, scheme: Scheme, target: Target | None) -> Plan:
        return Plan(scheme, "the normal equations in float64")

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        (solution, residuals, rank, values), a, b = results, given.a.double(), given.b.double()
        is_wide = problem.rows < problem.columns
        squares, sides = (gram(a.mT), b) if is_wide else (gram(a), a.mT @ b)
        if not (squares.diagonal(dim1=1, dim2=2).sum() + sides.sum()).isfinite():
            return False
        if rank.numel() and not _reveal_full_rank(squares, problem, given.rcond, rank, values):
            return False
        # A shift would weigh a wide matrix's rows, and so change the problem.
        if (factor := _factorise(squares, () if is_wide else SHIFTS)) is None:
            return False
        halfway = torch.linalg.solve_triangular(factor, sides, upper=False)
        x = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
        solution.copy_(a.mT @ x if is_wide else x)
        if residuals.numel():
            whole, explained = (torch.linalg.vector_norm(each, dim=1).square_() for each in (b, halfway))
            residuals.copy_(whole.sub_(explained).clamp_(min=0))
        return True

    def time(self, problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
        return Estimate(0, 0)

    def torch_time(self, problem: Problem, gpu: Gpu) -> float:
        return 1

    def judge(self, sample: Sample, given: Operands) -> Compare:
        chosen = sample.columns(sample.problem.sides)
        a, b = given.a.double(), given.b[..., chosen].double()

        def compare(solution: Tensor, *_: Tensor) -> Iterator[Comparison]:
            """Compare the two sides of the normal equations, with each row over its column's norm."""
            x, norms = solution[..., chosen].double(), torch.linalg.vector_norm(a, dim=1, keepdim=True)
            directions = (a / norms.where(norms != 0, 1)).mT
            # A solution that is not finite fails, unless the input is not finite either.
            size = norms @ x.abs().nan_to_num(0, 0) + torch.linalg.vector_norm(b, dim=1, keepdim=True)
            judge, product = compare_normwise(directions @ (a @ x), directions @ b, size, 1)
            judge.slack.mul_(norms.sum(2, keepdim=True))
            yield judge, product

        return compare

    def bound(self, problem: Problem, plan: Plan) -> float:
        return ROUNDED


LEAST_SQUARES = LeastSquares()


def _driver(given: Arguments) -> str:
    return (given.method or ("gelsy" if given.a.device.type == "cpu" else "gels")).lower()


def _factorise(squares: Tensor, shifts: tuple[float, ...]) -> Tensor | None:
    """Return the Cholesky factors. Each matrix gets the least of the shifts that it needs, if any will do."""
    diagonal = squares.diagonal(dim1=1, dim2=2)
    sizes = diagonal.where(diagonal > 0, 1)
    for shift in (*shifts, None):
        factor, info = torch.linalg.cholesky_ex(squares)
        is_clear = (factor.diagonal(dim1=1, dim2=2).square() > SHIFTS[0] / 2 * sizes).all(1) & (info == 0)
        if is_clear.all():
            return factor
        if shift:
            diagonal.addcmul_(sizes, ~is_clear[:, None], value=shift)
    return None


def _reveal_full_rank(
    squares: Tensor, problem: Problem, rcond: float | None, rank: Tensor, values: Tensor
) -> bool:
    """Fill the results of the CPU's rank-revealing drivers, and return whether the rank is clearly full."""
    found = torch.linalg.eigvalsh(squares).clamp_(min=0).sqrt_().flip(1)
    cutoff = max(2 * U * problem.length if rcond is None else rcond, RESOLVED / 2)
    rank.fill_(problem.order)
    if values.numel():
        values.copy_(found)
    return bool((found[:, -1] > 2 * cutoff * found[:, 0]).all())
