"""Solves with triangles, by halving: nearly all of the work is then in large products."""

from torch import Tensor

from dotwise.ops.linalg.plan import SWAPS
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps


def solve(steps: Steps, problem: Problem, x: Tensor, a: Tensor, b: Tensor, pivots: Tensor | None) -> None:
    """With a triangle, or with the factors of a matrix."""
    steps.copy(x, b)
    if pivots is not None and not problem.transposed:
        swap_rows(steps, x, pivots, 0)
    for transposed, upper, unit in problem.sweeps:
        solve_in_place(steps, a.mT if transposed else a, x, upper, unit)
    if pivots is not None and problem.transposed:
        swap_rows(steps, x, pivots, 0, backwards=True)


def solve_in_place(steps: Steps, t: Tensor, b: Tensor, upper: bool = False, unit: bool = False) -> None:
    leaf, rows = steps.plan.leaf, t.shape[1]
    if rows <= leaf:
        return steps.substitute(t, b, upper, unit)
    half = -(-rows // (2 * leaf)) * leaf
    first, second = (slice(half), slice(half, None))[:: -1 if upper else 1]
    solved, rest = b[:, first], b[:, second]
    solve_in_place(steps, t[:, first, first], solved, upper, unit)
    steps.update(rest, t[:, second, first], solved)
    solve_in_place(steps, t[:, second, second], rest, upper, unit)


def swap_rows(steps: Steps, b: Tensor, pivots: Tensor, first: int, backwards: bool = False) -> None:
    """As `Steps.swap`, for any number of pivots."""
    for start in range(0, pivots.shape[1], SWAPS)[:: -1 if backwards else 1]:
        steps.swap(b, pivots[:, start : start + SWAPS], first + start, backwards)
