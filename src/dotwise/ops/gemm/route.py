"""Turn the policy's choice for a product into a route, and meet a level's promise where it declines.

A route says who runs a call: our kernels, PyTorch's kernel, or the reference in PyTorch operations. A level
promises an error bound, and a scheme fixes the arithmetic. A plan says which kernels and tiles, and a kernel
that has failed is barred from all plans.

`Rules` are what this operator tells the shared routing policy. `will_do` tells whether PyTorch's kernel is
accurate enough under its present setting.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from dotwise.numerics.schemes import IEEE, Level, Scheme
from dotwise.ops import base, policy
from dotwise.ops.gemm.plan import FMA_PLAN, Plan, Split, with_slices
from dotwise.ops.gemm.problem import MAX_DIMENSION, Problem
from dotwise.ops.gemm.rules import Rules, rules_for
from dotwise.ops.policy import Choice
from dotwise.runtime.machine import Machine
from dotwise.runtime.settings import will_do

COPY_FLOPS = 2**29
"""From here up, the kernel of `ieee` gains more from a contiguous B than the copy costs."""


@dataclass(eq=False)
class Route(base.Route):
    """The route of a product."""

    plan: Plan | None = None
    problem: Problem | None = None
    """The problem, or None unless it is dense float32 or complex64. A complex product has that of its real
    form."""
    copy_b: bool = False
    """Whether it pays to make B contiguous first."""
    shape: tuple[int, ...] = ()
    """The result's shape."""
    may_mirror: bool = False
    """Whether the shapes and strides allow B to be A's own transpose, and a level could gain from that."""
    in_memory: bool = False
    """Whether both operands are plain memory. A wrapper is not, nor are the zeros that autograd makes up."""

    @classmethod
    def of(cls, choice: Choice, problem: Problem, precision: Level | Scheme, machine: Machine) -> "Route":
        """Return the route that the policy has chosen for a problem."""
        _, engine, reason, scheme, plan = choice
        return cls(precision, machine, engine, reason, scheme, plan, (choice,), problem=problem)

    def on(self, a: Tensor, b: Tensor) -> "Route":
        """Return the route for these very operands, and no bias."""
        return self.mirrored if self.may_mirror and self.in_memory and a.data_ptr() == b.data_ptr() else self

    @cached_property
    def mirrored(self) -> "Route":
        """The route to take if B turns out to be A's own transpose, and there is no bias."""
        rules, torch_will_do = self.choices[0].rules, will_do(self.request.precision, self.request.setting)
        assert isinstance(rules, Rules)
        # A triangle needs the split pass, which a small result of a long K may not be worth.
        choice = policy.choose(replace(rules, mirrored=True), self.precision, self.machine, torch_will_do)
        return replace(self, plan=choice.plan, choices=(choice,), may_mirror=False) if choice.plan else self


def route_problem(
    problem: Problem,
    precision: Level | Scheme,
    machine: Machine,
    setting: str = "ieee",
    torch_will_do: bool = True,
    complex: bool = False,
) -> Route:
    """Route a problem. `setting` is PyTorch's own, and `torch_will_do` tells whether that keeps a level's
    promise."""
    if isinstance(precision, Scheme):
        machine.check_runs(precision)
    if not problem.flops:
        return Route(precision, machine, "torch", "there is nothing to multiply", problem=problem)
    if isinstance(precision, Scheme) and machine.gpu and problem.longest > MAX_DIMENSION:
        raise ValueError(
            f"a dimension of {problem.longest} is too long for a scheme; the limit is {MAX_DIMENSION}"
        )
    choice = policy.choose(rules_for(problem, setting != "ieee", complex), precision, machine, torch_will_do)
    if isinstance(precision, Level) and not torch_will_do:
        choice = choice._replace(reason=choice.reason + policy.too_coarse(setting, precision))
        choice = choice if choice.plan else _in_float32(choice, problem, precision, machine)
    route, plan = Route.of(choice, problem, precision, machine), choice.plan
    # Triton's FMA dot runs at a third of its speed on a transposed B, for bank conflicts.
    copy_b = plan is not None and plan.split is Split.NONE and problem.b.k_stride == 1
    route.copy_b = copy_b and problem.flops > COPY_FLOPS and not machine.short_of_memory
    return route


def route_to_kernels(
    problem: Problem, shape: tuple[int, ...], precision: Level | Scheme, machine: Machine
) -> Route | None:
    """Return the best route on the kernels, or None, for an operator that has a baseline of its own."""
    if problem.longest > MAX_DIMENSION:
        return None
    choice = policy.choose(rules_for(problem), precision, machine, may_decline=False)
    return replace(Route.of(choice, problem, precision, machine), shape=shape) if choice.plan else None


def can_mirror(route: Route) -> bool:
    """Return whether B could be A's own transpose, and the plan could then compute one triangle."""
    problem, plan = route.problem, route.plan
    if not (problem and problem.a == problem.b and plan and isinstance(route.precision, Level)):
        return False
    return bool(plan.scheme.pieces) and not plan.gathered


def _in_float32(declined: Choice, problem: Problem, level: Level, machine: Machine) -> Choice:
    """Choose the kernel of `ieee`, or float64 in PyTorch operations, since PyTorch's kernel is too coarse."""
    gpu, why = machine.gpu, declined.reason
    if gpu is not None and problem.longest <= MAX_DIMENSION:
        if plans := [
            each for each in with_slices(FMA_PLAN, problem, gpu) if not machine.barring(each.kernels)
        ]:
            filling = (each for each in plans if each.tiles(problem) * each.slices >= gpu.sms)
            plan = plans[0] if machine.short_of_memory else next(filling, plans[0])
            return Choice(declined.rules, "triton", why, IEEE, plan)
        why += f"; {machine.barring(FMA_PLAN.kernels)}"
    if not machine.float64:
        raise ValueError(f"level {level.name!r} cannot be met on {machine.name}, which lacks float64: {why}")
    return Choice(declined.rules, "reference", why, IEEE)
