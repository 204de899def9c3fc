"""The choice of an algorithm for each kind of problem."""

from torch import Tensor

from dotwise.ops.linalg import cholesky, lu, triangular
from dotwise.ops.linalg.problem import Kind, Problem
from dotwise.ops.linalg.steps import Steps


def compute(
    steps: Steps, problem: Problem, results: list[Tensor], a: Tensor, b: Tensor | None, pivots: Tensor | None
) -> None:
    """Solve or factorise, on tensors with one batch dimension.

    The results are dense, and factors column-major.
    """
    x = results[0]
    if b is not None:
        triangular.solve(steps, problem, x, a, b, pivots)
    elif problem.kind is Kind.LU:
        lu.factorise(steps, x, results[1], results[2], a)
    elif problem.kind is Kind.CHOLESKY:
        cholesky.factorise(steps, x.mT if problem.upper else x, results[1], a.mT if problem.upper else a)
    else:
        cholesky.invert(steps, x.mT, a if problem.upper else a.mT)
