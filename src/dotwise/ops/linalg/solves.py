"""Solves with a triangle, and with the factors of Cholesky and LU.

Each is one record, a `Kind`, which holds its algorithm, its estimates and its check against float64. `steps`
does each operation on blocks: by our kernels, by PyTorch's, or as an estimate. `arithmetic_time` takes the
order at which PyTorch reaches half of the float32 rate.

`looped` is the number of a batch's matrices that PyTorch takes one after another. A `Sample` says how much of
a result is judged. `shaping` is the argument whose matrices have the problem's shape. `by_columns` describes
a column-major result.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.ops.linalg import cost
from dotwise.ops.linalg.arguments import Arguments, Operands, Result, by_columns, by_rows
from dotwise.ops.linalg.judge import Compare, Comparison, Sample, compare_factors, triangle
from dotwise.ops.linalg.kind import Kind
from dotwise.ops.linalg.plan import Plan
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps, with_rows_swapped
from dotwise.ops.linalg.triangular import solve_in_place, swapped_order


class Sweep(NamedTuple):
    """One triangular solve with the matrix that was given, from the left."""

    transposed: bool
    upper: bool
    """Whether the upper triangle counts, after any transposition."""
    unit: bool = False


class Solve(Kind):
    """A solve that is made of one or two triangular ones."""

    solves = True

    @abstractmethod
    def sweeps(self, problem: Problem) -> tuple[Sweep, ...]:
        """Return the triangular solves, in the order in which they are made."""

    def flops(self, problem: Problem) -> float:
        return len(self.sweeps(problem)) * problem.rows**2 * problem.columns

    def results(self, given: Arguments) -> list[Result]:
        return [by_columns(*given.shape)]

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        steps.copy(results[0], given.b)
        self._sweep(steps, problem, given.a, results[0])
        return True

    def _sweep(self, steps: Steps, problem: Problem, a: Tensor, x: Tensor) -> None:
        """Make each triangular solve in turn, in place on x."""
        for transposed, upper, unit in self.sweeps(problem):
            solve_in_place(steps, a.mT if transposed else a, x, upper, unit)

    def torch_time(self, problem: Problem, gpu: Gpu) -> float:
        n, count = problem.order, len(self.sweeps(problem))
        flops = problem.matrices * count * n * n * problem.columns
        # PyTorch reaches half of float32's rate at order 2500, and each row is a step that takes 0.2 µs.
        return cost.arithmetic_time(flops, n, half=2500, gpu=gpu) + 0.2e-6 * n * count * cost.looped(problem)

    def triangles(self, problem: Problem, a: Tensor) -> list[Tensor]:
        """Return the factors whose product is the matrix of the system, in float64."""
        return [triangle(a.mT if turned else a, *rest) for turned, *rest in self.sweeps(problem)]

    def judge(self, sample: Sample, given: Operands) -> Compare:
        """Return the comparison of the factors times the solution with the right-hand sides."""
        problem, chosen, pivots = sample.problem, sample.columns(sample.problem.columns), given.pivots
        a, b = given.a.clone(), given.b[..., chosen]

        def compare(x: Tensor) -> Iterator[Comparison]:
            columns, exact = x[..., chosen], b
            if pivots is not None:
                columns, exact = (
                    (with_rows_swapped(columns, pivots), b)
                    if problem.transposed
                    else (columns, with_rows_swapped(b, pivots))
                )
            yield compare_factors(self.triangles(problem, a), columns, exact)

        return compare

    def bound(self, problem: Problem, plan: Plan) -> float:
        return (1 + super().bound(problem, plan)) ** len(self.sweeps(problem)) - 1


class Triangular(Solve):
    """The record of `torch.linalg.solve_triangular`."""

    name = "triangular solve"

    def sweeps(self, problem: Problem) -> tuple[Sweep, ...]:
        return (Sweep(problem.transposed, problem.upper != problem.transposed, problem.unit),)

    def by_torch(self, given: Arguments) -> Tensor:
        return torch.linalg.solve_triangular(
            given.a, given.shaping, upper=given.upper, left=given.left, unitriangular=given.unit
        )


class CholeskySolve(Solve):
    """The record of `torch.cholesky_solve`, which solves with a factor and then with its transpose."""

    name = "Cholesky solve"

    def sweeps(self, problem: Problem) -> tuple[Sweep, ...]:
        return Sweep(problem.upper, upper=False), Sweep(not problem.upper, upper=True)

    def by_torch(self, given: Arguments) -> Tensor:
        return torch.cholesky_solve(given.shaping, given.a, given.upper)


class LuSolve(Solve):
    """The record of `torch.linalg.lu_solve`, which swaps rows and solves with L and with U."""

    name = "LU solve"

    def sweeps(self, problem: Problem) -> tuple[Sweep, ...]:
        transposed = problem.transposed
        forward = Sweep(transposed, upper=False, unit=not transposed)
        return forward, Sweep(transposed, upper=True, unit=transposed)

    def results(self, given: Arguments) -> list[Result]:
        return [by_columns(*given.shape) if given.left else by_rows(*given.shape)]

    def by_torch(self, given: Arguments) -> Tensor:
        return torch.linalg.lu_solve(given.a, given.pivots, given.b, left=given.left, adjoint=given.adjoint)

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        (x,), (a, b, pivots, _) = results, given
        assert pivots is not None
        if problem.transposed:
            super().compute(steps, problem, [unswapped := torch.empty_like(x)], given)
            steps.gather(x, unswapped, swapped_order(steps, pivots, backwards=True))
        else:
            steps.gather(x, b, swapped_order(steps, pivots, backwards=False))
            self._sweep(steps, problem, a, x)
        return True

    def why_declined(self, given: Arguments) -> str | None:
        pivots = given.pivots
        fit = pivots is not None and pivots.dtype is torch.int32 and pivots.shape == given.a.shape[:-1]
        return super().why_declined(given) or (None if fit else "the pivots do not fit")

    def is_refused_on_cpu(self, given: Arguments) -> bool:
        assert given.pivots is not None
        return bool(((given.pivots < 1) | (given.pivots > given.a.shape[-1])).any())


TRIANGULAR, CHOLESKY_SOLVE, LU_SOLVE = Triangular(), CholeskySolve(), LuSolve()
