"""Who computes a product, and why: PyTorch's kernel, ours, or the scheme spelt out in PyTorch operations."""

from dataclasses import dataclass, replace
from math import inf
from typing import Literal, NamedTuple

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import IEEE, SCHEMES, Level, Scheme
from dotwise.ops.gemm import cost
from dotwise.ops.gemm.plan import FMA, Plan, fast_plans, fixed_plan, with_slices
from dotwise.ops.gemm.problem import MAX_DIMENSION, Problem

MIN_K = 128
"""The bound allows 64, but below this PyTorch's kernel is about as accurate in practice, or more so."""

MIN_FLOPS = 2**29
"""Under this, PyTorch is done before our kernels would be launched, or is bound by memory."""

COPY_FLOPS = 2**29


class Machine(NamedTuple):
    """What a device offers."""

    name: str
    gpu: Gpu | None
    """None where the kernels do not run."""
    obstacle: str = ""
    """Why they do not."""
    float64: bool = True
    detour: float = 0.0
    """Seconds that a call would spend on its way to our kernels, beyond what `matmul` does."""


@dataclass(frozen=True)
class Route:
    engine: Literal["torch", "triton", "reference"]
    reason: str
    scheme: Scheme | None = None
    plan: Plan | None = None
    copy_b: bool = False
    """Whether it pays to make B contiguous first."""
    rival: float = inf
    """The estimate for PyTorch's kernel that a level's plan had to beat."""


def route_scheme(problem: Problem, scheme: Scheme, machine: Machine) -> Route:
    if machine.gpu is None and (machine.name.startswith("cuda") or not machine.float64):
        raise ValueError(
            f"scheme {scheme.name!r} cannot run on {machine.name}: {machine.obstacle}; use a level"
        )
    if machine.gpu is not None and not machine.gpu.target.runs(scheme):
        target = machine.gpu.target
        usable = ", ".join(name for name, other in SCHEMES.items() if target.runs(other))
        raise ValueError(
            f"scheme {scheme.name!r} cannot run on {machine.name} ({target.name}); use a level or {usable}"
        )
    if not problem.flops:
        return Route("torch", "there is nothing to multiply")
    if machine.gpu is None:
        return Route("reference", f"the scheme was named, and {machine.obstacle}", scheme)
    if problem.longest > MAX_DIMENSION:
        raise ValueError(
            f"a dimension of {problem.longest} is too long for a scheme; the limit is {MAX_DIMENSION}"
        )
    plan = fixed_plan(scheme, machine.gpu.target)
    plan = replace(plan, gathered=problem.interleaved) if scheme.pieces else plan
    return _on_kernels(problem, plan, "the scheme was named")


def route_level(problem: Problem, level: Level, machine: Machine, setting: str, torch_will_do: bool) -> Route:
    """`setting` is PyTorch's own, and `torch_will_do` whether its kernel keeps the promise under it."""
    if not problem.flops:
        return Route("torch", "there is nothing to multiply")
    gpu = machine.gpu if problem.longest <= MAX_DIMENSION else None
    if gpu is None:
        why = machine.obstacle or "a dimension is too long for the kernels"
    elif gpu.target.rates is None:
        why = f"the hardware table does not say that splitting pays on this {gpu.target.name} card"
    elif problem.k < MIN_K:
        why = f"K = {problem.k} is under {MIN_K}, where splitting would cost accuracy"
    else:
        theirs = cost.torch_time(
            problem, gpu.target.rates, gpu.processors, tf32=torch_will_do and setting != "ieee"
        )
        if torch_will_do and (theirs <= cost.LAUNCHES + machine.detour or problem.flops < MIN_FLOPS):
            return Route("torch", "PyTorch is done before our kernels would be launched")
        # PyTorch copies an interleaved operand too, and more slowly, so neither copy is counted.
        times = _ranked(problem.gathered(problem.interleaved), level.fast, gpu, machine.detour)
        best = next(iter(times))
        why = f"{level.fast.name} is estimated at {times[best] * 1e6:.0f} us"
        why += f" and PyTorch at {theirs * 1e6:.0f} us" if torch_will_do else _too_coarse(setting, level)
        if times[best] < theirs or not torch_will_do:
            plain = next(plan for plan in times if not plan.fused)
            best, plain = (replace(plan, gathered=problem.interleaved) for plan in (best, plain))
            route = _on_kernels(problem, replace(best, fallback=plain) if best.fused else best, why)
            return replace(route, rival=theirs) if torch_will_do else route

    if torch_will_do:
        return Route("torch", why)
    why += _too_coarse(setting, level)
    if gpu is not None:
        plans = with_slices(FMA, problem, gpu)
        plan = next((each for each in plans if each.tiles(problem) * each.slices >= gpu.processors), FMA)
        return _on_kernels(problem, plan, why)
    if not machine.float64:
        raise ValueError(f"level {level.name!r} cannot be met on {machine.name}, which lacks float64: {why}")
    return Route("reference", why, IEEE)


def route_mirrored(problem: Problem, route: Route, machine: Machine) -> Route | None:
    """A level's route for the case that B is A's transpose, if their shapes and strides allow that."""
    gpu, plan = machine.gpu, route.plan
    if (
        problem.a != problem.b
        or not (plan and plan.scheme.pieces and gpu and gpu.target.rates)
        or plan.gathered
    ):
        return None
    times = _ranked(problem, plan.scheme, gpu, machine.detour, mirrored=True)
    best = next(iter(times))
    # A triangle needs the split pass, which a small result of a long K may not be worth.
    return replace(route, plan=best) if times[best] < route.rival else None


def _ranked(
    problem: Problem, scheme: Scheme, gpu: Gpu, detour: float, mirrored: bool = False
) -> dict[Plan, float]:
    """A level's plans and their estimates, the fastest first."""
    assert gpu.target.rates is not None
    plans = fast_plans(problem, scheme, gpu, mirrored)
    times = {plan: cost.plan_time(problem, plan, gpu.target.rates, gpu.processors) + detour for plan in plans}
    return dict(sorted(times.items(), key=lambda each: each[1]))


def _on_kernels(problem: Problem, plan: Plan, reason: str) -> Route:
    # Triton's FMA dot runs at a third of its speed on a transposed B, for bank conflicts.
    copy_b = plan.family == "fma" and problem.b.k_stride == 1 and problem.flops > COPY_FLOPS
    return Route("triton", reason, plan.scheme, plan, copy_b)


def _too_coarse(setting: str, level: Level) -> str:
    return f"; PyTorch is set to {setting!r}, which is too coarse for {level.name!r}"
