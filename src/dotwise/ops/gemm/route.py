"""Who computes a product, and why. Rules on numbers alone, so every card can be described."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import IEEE, Level, Scheme
from dotwise.ops import base
from dotwise.ops.gemm import cost
from dotwise.ops.gemm.plan import FMA, Plan, Split, fast_plans, fixed_plans, with_slices, without_gluon
from dotwise.ops.gemm.problem import MAX_DIMENSION, Problem
from dotwise.runtime.cost import TWO_LAUNCHES
from dotwise.runtime.machine import Machine

MIN_K = 128
"""The bound allows 64, but below this PyTorch's kernel is about as accurate in practice, or more so."""

MIN_FLOPS = 2**29
"""Under this, PyTorch is done before our kernels would be launched, or is bound by memory."""

COPY_FLOPS = 2**29
"""From here up, the kernel of `ieee` gains more from a contiguous B than the copy costs."""


@dataclass(frozen=True)
class Route(base.Route):
    """That of a product."""

    plan: Plan | None = None
    problem: Problem | None = None
    """None for what is not dense float32 or complex64. A complex product has that of its real form."""
    copy_b: bool = False
    """Whether it pays to make B contiguous first."""
    rival: float = inf
    """The estimate for PyTorch's kernel that a level's plan had to beat."""
    shape: tuple[int, ...] = ()
    """Of the result."""
    mirrored: "Route | None" = None
    """What to do instead if B turns out to be A's own transpose, and there is no bias."""
    in_memory: bool = False
    """Whether both operands are plain memory. A wrapper is not, nor are the zeros that autograd makes up."""
    request: Any = None
    """The `lookup.Request` that this answers."""
    pipelines: dict[tuple, Callable] = field(default_factory=dict, init=False, compare=False)
    """Those that have been built for it."""

    def again(self, short_of_memory: bool) -> "Route":
        return self.request.changed(short_of_memory=short_of_memory)

    def on(self, a: Tensor, b: Tensor) -> "Route":
        """For these very operands, and no bias."""
        return self.mirrored if self.mirrored and self.in_memory and a.data_ptr() == b.data_ptr() else self


def route_scheme(problem: Problem, scheme: Scheme, machine: Machine) -> Route:
    machine.check_runs(scheme)
    if not problem.flops:
        return Route(scheme, machine, "torch", "there is nothing to multiply", problem=problem)
    if machine.gpu is None:
        why = f"the scheme was named, and {machine.obstacle}"
        return Route(scheme, machine, "reference", why, scheme, problem=problem)
    if problem.longest > MAX_DIMENSION:
        raise ValueError(
            f"a dimension of {problem.longest} is too long for a scheme; the limit is {MAX_DIMENSION}"
        )
    plans = fixed_plans(scheme, usable_gpu(problem, scheme, machine).target)
    if scheme.pieces:
        plans = [replace(plan, gathered=problem.interleaved) for plan in plans] + plans
    if not (working := _working(plans, machine)):
        causes = "; ".join(dict.fromkeys(str(machine.barring(plan.kernels)) for plan in plans))
        raise RuntimeError(f"scheme {scheme.name!r} has no kernel that works on {machine.name}: {causes}")
    return _on_kernels(
        scheme, machine, problem, working[0], "the scheme was named" + _barred(plans[0], machine)
    )


def route_level(problem: Problem, level: Level, machine: Machine, setting: str, torch_will_do: bool) -> Route:
    """`setting` is PyTorch's own, and `torch_will_do` whether its kernel keeps the promise under it."""
    if not problem.flops:
        return Route(level, machine, "torch", "there is nothing to multiply", problem=problem)
    gpu = machine.gpu if problem.longest <= MAX_DIMENSION else None
    coarse = (
        "" if torch_will_do else f"; PyTorch is set to {setting!r}, which is too coarse for {level.name!r}"
    )
    if gpu is None:
        why = machine.obstacle or "a dimension is too long for the kernels"
    elif machine.short_of_memory:
        why = base.OUT_OF_MEMORY
    elif gpu.target.rates is None:
        why = f"the hardware table does not say that splitting pays on this {gpu.target.name} card"
    elif problem.k < MIN_K:
        why = f"K = {problem.k} is under {MIN_K}, where splitting would cost accuracy"
    else:
        theirs = inf
        if torch_will_do:
            theirs = cost.torch_time(problem, gpu.target.rates, gpu.processors, tf32=setting != "ieee")
        plan, why = _race(problem, level.fast, machine, theirs)
        if plan is not None:
            return replace(_on_kernels(level, machine, problem, plan, why + coarse), rival=theirs)

    if torch_will_do:
        return Route(level, machine, "torch", why, problem=problem)
    if gpu is not None and (plans := _working(with_slices(FMA, problem, gpu), machine)):
        filling = (each for each in plans if each.tiles(problem) * each.slices >= gpu.processors)
        plan = plans[0] if machine.short_of_memory else next(filling, plans[0])
        return _on_kernels(level, machine, problem, plan, why + coarse)
    if not machine.float64:
        raise ValueError(
            f"level {level.name!r} cannot be met on {machine.name}, which lacks float64: {why}{coarse}"
        )
    return Route(level, machine, "reference", why + _barred(FMA, machine) + coarse, IEEE, problem=problem)


def route_mirrored(route: Route) -> Route | None:
    """A level's route for the case that B is A's transpose, if their shapes and strides allow that."""
    problem, plan = route.problem, route.plan
    if not (problem and problem.a == problem.b and plan and plan.scheme.pieces and not plan.gathered):
        return None
    times = estimates(problem, plan.scheme, route.machine, mirrored=True)
    best = next(iter(_working(times, route.machine)), None)
    # A triangle needs the split pass, which a small result of a long K may not be worth.
    return replace(route, plan=best) if best and times[best] < route.rival else None


def _race(problem: Problem, scheme: Scheme, machine: Machine, theirs: float) -> tuple[Plan | None, str]:
    """The fastest plan that works, if it takes less than PyTorch's estimate, and the reason either way."""
    if theirs < inf and (theirs <= TWO_LAUNCHES + machine.detour or problem.flops < MIN_FLOPS):
        return None, "PyTorch is done before our kernels would be launched"
    times = estimates(problem, scheme, machine)
    best, without = next(iter(_working(times, machine)), None), _barred(next(iter(times)), machine)
    if best is None:
        return None, f"no kernel of {scheme.name} works{without}"
    why = f"{scheme.name} is estimated at {times[best] * 1e6:.0f} us"
    why += f" and PyTorch at {theirs * 1e6:.0f} us" if theirs < inf else ""
    return best if times[best] < theirs else None, why + without


def estimates(
    problem: Problem, scheme: Scheme, machine: Machine, mirrored: bool = False
) -> dict[Plan, float]:
    """A level's plans and their seconds, the fastest first."""
    # PyTorch copies an interleaved operand too, and more slowly, so neither copy is counted.
    gathered, gpu = problem.interleaved, usable_gpu(problem, scheme, machine)
    problem = problem.gathered(gathered)
    plans = list(fast_plans(problem, scheme, gpu, mirrored))
    # The plain kernel of large tiles is only there to stand in for the warp-specialised one.
    if machine.barring(replace(plans[0], gathered=gathered).kernels):
        plans += fast_plans(problem, scheme, replace(gpu, target=without_gluon(gpu.target)), mirrored)
    times = {plan: cost.plan_time(problem, plan, gpu.rates, gpu.processors) for plan in plans}
    ranked = sorted(times, key=times.__getitem__)
    return {replace(plan, gathered=gathered): times[plan] + machine.detour for plan in ranked}


def usable_gpu(problem: Problem, scheme: Scheme, machine: Machine) -> Gpu:
    """The card, less the features that this call cannot use."""
    assert machine.gpu is not None
    target = machine.gpu.target
    # A descriptor's coordinates have 32 bits.
    if scheme.pieces * (problem.rows(problem.a) + problem.rows(problem.b)) >= 2**31:
        target = without_gluon(replace(target, descriptors=False))
    return replace(machine.gpu, target=target if machine.gluon else without_gluon(target))


def _working(plans: Iterable[Plan], machine: Machine) -> list[Plan]:
    return [plan for plan in plans if not (machine.failures and machine.barring(plan.kernels))]


def _barred(plan: Plan, machine: Machine) -> str:
    """What a reason adds if this plan, which would have been chosen, cannot run."""
    failure = machine.barring(plan.kernels)
    return f"; {failure}" if failure else ""


def _on_kernels(precision: Level | Scheme, machine: Machine, problem: Problem, plan: Plan, why: str) -> Route:
    # Triton's FMA dot runs at a third of its speed on a transposed B, for bank conflicts.
    copy_b = plan.split is Split.NONE and problem.b.k_stride == 1 and problem.flops > COPY_FLOPS
    return Route(
        precision, machine, "triton", why, plan.scheme, plan, problem, copy_b and not machine.short_of_memory
    )
