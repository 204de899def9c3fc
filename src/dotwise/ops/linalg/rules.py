"""The rules that the routing policy needs for a factorisation or a solve."""

from dataclasses import dataclass

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import FP16X1, FP16X3, Scheme
from dotwise.ops import policy
from dotwise.ops.linalg import cost
from dotwise.ops.linalg.plan import LEAST_BLOCK, Plan, make_plan
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.policy import Estimate, round_size

SCHEME_ROWS = 2 * LEAST_BLOCK
"""A smaller matrix has no block for a product."""
MIN_ROWS, MIN_FLOPS = 1024, 2**33
MIN_COLUMNS = 128
"""With fewer right-hand sides, reading the triangle takes the time, and splitting it would add to that."""


@dataclass(frozen=True)
class Rules(policy.Rules):
    problem: Problem
    lacks_panels: bool = False
    """Whether the call is an LU, and cuSOLVER cannot be called for its panels."""

    owner = "factorisations and solves have"
    schemes = (FP16X3.name, FP16X1.name)
    why_small = "the matrix is too small, or has too few right-hand sides, for products to take its time"

    def limit(self) -> str | None:
        if self.problem.order < SCHEME_ROWS:
            return f"a matrix of under {SCHEME_ROWS} rows is too small to have a block for a product"
        return None

    def obstacle(self, gpu: Gpu) -> str | None:
        # A relative of a listed card may have its instructions at a fraction of their rate, as a B300 does.
        if not gpu.target.multiplies("fp64") or gpu.target.checked == "unknown":
            return f"substitution needs fast float64, which this {gpu.target.name} card is not known to have"
        if self.problem.columns < MIN_COLUMNS and not self.is_small:
            return f"with under {MIN_COLUMNS} right-hand sides, a solve is bound by memory"
        if self.lacks_panels:
            return "dotwise cannot reach cuSOLVER in this build of PyTorch, for the panels"
        return None

    def plans(self, scheme: Scheme, gpu: Gpu, named: bool) -> list[Plan]:
        return [make_plan(self.problem, scheme, gpu.target)]

    def time(self, plan: Plan, gpu: Gpu) -> Estimate:
        return cost.plan_time(self.problem, plan, gpu)

    def baseline_time(self, gpu: Gpu) -> float:
        return cost.torch_time(self.problem, gpu.rates, gpu.sms)


def rules_for(problem: Problem, lacks_panels: bool) -> Rules:
    rows, columns = round_size(problem.rows, SCHEME_ROWS), round_size(problem.columns, SCHEME_ROWS)
    rounded = problem._replace(matrices=round_size(problem.matrices), rows=rows, columns=columns)
    return Rules(problem.order < MIN_ROWS or problem.flops < MIN_FLOPS, rounded, lacks_panels)
