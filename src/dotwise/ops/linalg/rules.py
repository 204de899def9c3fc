"""The rules that the routing policy needs for a factorisation or a solve.

The policy takes a plan of our kernels if its estimated time beats the baseline's, which is PyTorch's. A
`limit` keeps every precision from the kernels, and `why_level_declines` keeps only levels from them. A pass
`is_small` if a level leaves it to PyTorch without an estimate. With `named`, the caller has asked for a
scheme. `owner` starts the error for a scheme that is not among `schemes`.
"""

from dataclasses import dataclass

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import FP16X1, FP16X3, Scheme
from dotwise.ops import policy
from dotwise.ops.linalg.plan import LEAST_BLOCK, Plan
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.policy import Estimate, round_size

SCHEME_ROWS = 2 * LEAST_BLOCK
"""A named scheme takes no smaller matrix, which would have no block for a product."""
MIN_COLUMNS = 128
"""With fewer right-hand sides, reading the triangle takes the time, and splitting it would add to that."""


@dataclass(frozen=True)
class Rules(policy.Rules):
    """A call with rounded sizes, so that similar calls share a route. Its `Kind` gives the estimates."""

    problem: Problem
    is_named: bool = False
    """Whether the precision is a scheme."""
    lacks_panels: bool = False
    """Whether the call is an LU, and cuSOLVER cannot be called for its panels."""

    owner = "factorisations and solves have"
    schemes = (FP16X3.name, FP16X1.name)
    why_small = "the matrix is too small, or has too few right-hand sides, for products to take its time"

    def limit(self) -> str | None:
        if self.is_named and self.problem.order < SCHEME_ROWS:
            return f"a matrix of under {SCHEME_ROWS} rows is too small to have a block for a product"
        return None

    def why_level_declines(self, gpu: Gpu) -> str | None:
        # A relative of a listed card may have its instructions at a fraction of their rate, as a B300 does.
        if not gpu.target.multiplies("fp64") or gpu.target.checked == "unknown":
            return f"it needs fast float64, which this {gpu.target.name} card is not known to have"
        if self.problem.kind.solves and self.problem.columns < MIN_COLUMNS and not self.is_small:
            return f"with under {MIN_COLUMNS} right-hand sides, a solve is bound by memory"
        if self.lacks_panels:
            return "dotwise cannot reach cuSOLVER in this build of PyTorch, for the panels"
        return None

    def plans(self, scheme: Scheme, gpu: Gpu, named: bool) -> list[Plan]:
        return [self.problem.kind.plan(self.problem, scheme, gpu.target)]

    def time(self, plan: Plan, gpu: Gpu) -> Estimate:
        return self.problem.kind.time(self.problem, plan, gpu)

    def baseline_time(self, gpu: Gpu) -> float:
        return self.problem.kind.torch_time(self.problem, gpu)


def rules_for(problem: Problem, is_named: bool, lacks_panels: bool) -> Rules:
    """Return the rules for a problem, with its sizes rounded."""
    rows, columns = round_size(problem.rows, SCHEME_ROWS), round_size(problem.columns, SCHEME_ROWS)
    matrices, sides = round_size(problem.matrices), round_size(problem.sides)
    rounded = problem._replace(matrices=matrices, rows=rows, columns=columns, sides=sides)
    return Rules(problem.kind.is_small(problem), rounded, is_named, lacks_panels)
