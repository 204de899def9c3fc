"""The record of one kind of factorisation or solve, which holds all that is particular to it.

`steps` does each operation on blocks: by our kernels, by PyTorch's, or as an estimate. `given` holds the
call's arguments.

A `Sample` says how much of a result is judged. `U` is float32's unit roundoff.

`share_of` gives a power of two near 1 / `share` of the matrix's order, up to `most`. `dry_run` adds up the
estimates of an algorithm's steps, on tensors that hold no data.
"""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from dotwise.hardware import Gpu, Target
from dotwise.numerics.bounds import U, relative_bound
from dotwise.numerics.schemes import FP16X3, Scheme
from dotwise.ops.linalg import cost
from dotwise.ops.linalg.arguments import Arguments, Operands, Result
from dotwise.ops.linalg.judge import Compare, Sample
from dotwise.ops.linalg.plan import Plan, blocked_plan, share_of
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.policy import Estimate

MIN_ROWS, MIN_FLOPS = 1024, 2**33
"""A level routes no smaller problem by blocks."""
ROUNDED_ONCE_BOUND = 8 * U
"""The bound of a result that is computed in float64 and rounded once. docs/bounds.md derives it."""


class Kind(ABC):
    """A kind of call. The defaults are those of an algorithm by blocks, on our products."""

    name: str
    """What the report calls it."""
    solves = False
    """Whether it solves with a square matrix, so that its result has the right-hand sides' shape."""
    name_in_errors = ""
    """What PyTorch calls it in the error for a nonzero `info`."""
    calls_its_out_form = False
    """Whether PyTorch's kernel calls the operator's `out=` form, which the drop-in sees too."""
    needs_cusolver = False
    """Whether it calls cuSOLVER directly, and so stays PyTorch's where that cannot be loaded."""

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def flops(self, problem: Problem) -> float:
        """Return the FLOPs for one matrix, by the usual count."""

    @abstractmethod
    def results(self, given: Arguments) -> list[Result]:
        """List the results' shapes, strides and dtypes, as PyTorch lays them out."""

    @abstractmethod
    def by_torch(self, given: Arguments) -> Any:
        """Run the call by PyTorch's own function."""

    @abstractmethod
    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        """Fill the results, which have one batch dimension. Return False if the values are PyTorch's."""

    @abstractmethod
    def torch_time(self, problem: Problem, gpu: Gpu) -> float:
        """Estimate the seconds of PyTorch's kernel."""

    @abstractmethod
    def judge(self, sample: Sample, given: Operands) -> Compare:
        """Copy what the call may overwrite, and return the function that forms the results' residuals."""

    def why_declined(self, given: Arguments) -> str | None:
        """Return why PyTorch must take these arguments at any precision, or None."""
        return None if given.a.shape[-2:] == (given.problem.rows,) * 2 else "the shapes do not fit"

    def is_refused_on_cpu(self, given: Arguments) -> bool:
        """Return whether PyTorch raises for the values themselves, as it does only on a CPU."""
        return False

    def is_small(self, problem: Problem) -> bool:
        """Return whether a level leaves the problem to PyTorch without an estimate."""
        return problem.order < MIN_ROWS or problem.flops < MIN_FLOPS

    def plan(self, problem: Problem, scheme: Scheme, target: Target | None) -> Plan:
        """Plan a problem's blocks and kernels. With no target, the plan is for PyTorch operations."""
        panel = max(share_of(problem, share=4, most=1024), share_of(problem, share=8, most=2048))
        return blocked_plan(problem, scheme, target, panel, panel)

    def time(self, problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
        """Estimate a plan's seconds on the card and on the host."""
        return cost.dry_run(problem, plan, gpu)

    def bound(self, problem: Problem, plan: Plan) -> float:
        """Return the bound of each element of a residual. For `fp16x3` it is LAPACK's."""
        terms, scheme = (problem.order + 1) * U, plan.scheme
        return terms / (1 - terms) + (0 if scheme is FP16X3 else relative_bound(scheme, problem.order))
