"""Who computes a pass of attention, and why. Rules on numbers alone, found once for each kind of call."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dotwise.hardware import Gpu, toolchain
from dotwise.numerics.attention import FUSED, LONGEST_BLOCK
from dotwise.numerics.schemes import IEEE, TF32_GRADE, Level, Scheme, grade_of, level_of, lookup
from dotwise.ops import base
from dotwise.ops.attention import cost
from dotwise.ops.attention.plan import LARGEST_HEAD, Plan, make_plans
from dotwise.ops.attention.problem import Problem
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import Machine, find_machine
from dotwise.runtime.settings import will_do

Rival = Literal["fused", "unfused"]
"""The way that PyTorch would take."""

LEAST_HEAD = 16
LEAST_SCORES = 2**21
"""For fewer, PyTorch is done before our kernels would be launched."""
LEAST_QUERIES = 16
"""With fewer, as in decoding, splitting the keys takes longer than the whole call need."""
MARGIN = 1.15
"""By which our estimate must beat PyTorch's."""


class Request(NamedTuple):
    """All that a route depends on, apart from the kernels that are barred."""

    problem: Problem
    device: torch.device
    precision: str | None
    setting: str
    """PyTorch's own."""
    imitation: toolchain.Imitation | None
    backward: bool
    training: bool
    """Whether a forward pass must pay for its backward pass too."""
    rival: Rival | None
    """None if PyTorch cannot take the call, because its other pass is ours."""
    short_of_memory: bool = False
    card: Gpu | None = None
    """For a forecast: the one that stands in for the device."""


@dataclass(frozen=True)
class Route(base.Route):
    """That of a pass of attention."""

    plan: Plan | None = None
    request: Any = None
    pipelines: dict[tuple, Callable] = field(default_factory=dict, init=False, compare=False)
    """Those that have been built for it."""

    def again(self, short_of_memory: bool) -> "Route":
        return find_route(self.request._replace(short_of_memory=short_of_memory))

    def back(self, bias_grad: bool) -> "Route":
        """That of the backward pass, once this forward pass has been ours."""
        own, name = self.request, self.precision.name
        problem = own.problem._replace(bias_grad=True) if bias_grad else own.problem
        return find_route(Request(problem, own.device, name, own.setting, own.imitation, True, True, None))


def too_small(queries: Any, scores: Any) -> Any:
    """For any level. `scores` are those of the keys that any query sees, and sizes may be symbolic."""
    return (queries < LEAST_QUERIES) | (scores < LEAST_SCORES)


def is_small(query: Tensor, key: Tensor, *_: object, causal: bool = False) -> bool:
    """A quick test of the same. It looks at no symbolic size."""
    if type(query) is not Tensor or type(key) is not Tensor or query.is_nested or key.is_nested:
        return False
    shape, other = query.shape, key.shape
    if len(shape) < 2 or len(other) < 2 or shape[-2] < LEAST_QUERIES:
        return True
    values = max(query.numel() * other[-2], key.numel() * shape[-2])
    if causal and other[-2] > shape[-2]:
        values = values // other[-2] * shape[-2]
    return values <= (LEAST_SCORES - 1) * shape[-1]


def beyond_kernels(problem: Problem) -> str | None:
    if max(problem.key_size, problem.value_size) > LARGEST_HEAD:
        return f"heads are of size {LARGEST_HEAD} at most, not {max(problem.key_size, problem.value_size)}"
    # The rows of the pieces, and of the five query statistics, are numbered in 32 bits.
    if (
        5
        * max(
            problem.heads * (problem.queries + LONGEST_BLOCK),
            problem.key_heads * (problem.keys + LONGEST_BLOCK),
        )
        >= 2**31
    ):
        return "there are too many tokens for the kernels"
    return None


def not_fused(scheme: str) -> str:
    return f"attention has the schemes {' and '.join(FUSED)}, and not {scheme!r}"


@cache_routes
def find_route(request: Request) -> Route:
    device, name = request.device, request.precision
    machine = (
        Machine(str(device), request.card) if request.card else find_machine(device, False, request.imitation)
    )
    # Only PyTorch's unfused path reads its flag. The fused kernels keep float32's accuracy under any setting.
    precision = (
        level_of(request.setting if request.rival == "unfused" else "ieee") if name is None else lookup(name)
    )
    route = (
        _of_scheme(request, precision, machine)
        if isinstance(precision, Scheme)
        else _of_level(request, precision, machine)
    )
    return replace(route, request=request)


def their_time(request: Request, backward: bool, gpu: Gpu) -> float:
    if request.rival == "unfused":
        seconds = cost.unfused_time(request.problem, backward, request.setting == "tf32", gpu)
        return max(seconds, cost.UNFUSED_HOST[backward])
    return cost.fused_time(request.problem, backward, gpu)


def _of_scheme(request: Request, scheme: Scheme, machine: Machine) -> Route:
    why = beyond_kernels(request.problem) if scheme.name in FUSED else not_fused(scheme.name)
    if why:
        coarse = (
            request.rival == "unfused" and request.setting == "tf32" and grade_of(scheme.name) < TF32_GRADE
        )
        if request.rival and not coarse:
            return Route(scheme, machine, "torch", why)
        return Route(scheme, machine, "reference", why, IEEE)
    machine.check_runs(scheme)
    if machine.gpu is None:
        return Route(scheme, machine, "reference", f"the scheme was named, and {machine.obstacle}", scheme)
    plan, barred = _best_plan(request.problem, scheme, machine, request.backward)
    if plan is None:
        raise RuntimeError(f"scheme {scheme.name!r} has no kernel that works on {machine.name}{barred}")
    return Route(scheme, machine, "triton", f"the scheme was named{barred}", scheme, plan)


def _of_level(request: Request, level: Level, machine: Machine) -> Route:
    problem, gpu, plan = request.problem, machine.gpu, None
    # NVIDIA's fused kernel of float32 reads no flag.
    nvidia = (
        gpu.target.name.startswith("sm_") if gpu else request.device.type == "cuda" and not torch.version.hip
    )
    deaf = request.rival == "fused" and nvidia
    coarse = not (deaf or will_do(request.precision, request.setting))
    seen = min(problem.keys, problem.queries) if problem.causal else problem.keys
    may_leave = request.rival is not None and not coarse
    if gpu is None:
        why = machine.obstacle
    elif request.short_of_memory:
        why = base.OUT_OF_MEMORY
    elif gpu.target.rates is None:
        why = f"the hardware table does not say that splitting pays on this {gpu.target.name} card"
    elif beyond := beyond_kernels(problem):
        why = beyond
    elif min(problem.key_size, problem.value_size) < LEAST_HEAD:
        why = f"the heads are smaller than {LEAST_HEAD}, where splitting would cost accuracy"
    elif may_leave and too_small(problem.queries, problem.heads * problem.queries * seen):
        why = "PyTorch is done before our kernels would be launched"
    else:
        plan, why = _race(request, level.fast, machine, may_leave)
    why += f"; PyTorch is set to {request.setting!r}, which is too coarse for {level.name!r}" * coarse
    if plan is not None:
        return Route(level, machine, "triton", why, plan.scheme, plan)
    return Route(level, machine, "torch", why) if may_leave else Route(level, machine, "reference", why, IEEE)


def _race(request: Request, scheme: Scheme, machine: Machine, may_leave: bool) -> tuple[Plan | None, str]:
    problem, gpu = request.problem, machine.gpu
    assert gpu is not None
    passes = (False, True) if request.training and may_leave and not request.backward else (request.backward,)
    plans, ours, theirs = [], [], []
    for backward in passes:
        plan, barred = _best_plan(problem, scheme, machine, backward)
        if plan is None:
            return None, f"no kernel of {scheme.name} works{barred}"
        plans.append(plan)
        ours.append(max(cost.plan_time(problem, plan, gpu), cost.HOST[backward]))
        theirs.append(their_time(request, backward, gpu))
    why = f"{scheme.name} is estimated at {ours[0] * 1e6:.0f} us and PyTorch at {theirs[0] * 1e6:.0f} us"
    if len(passes) > 1:
        why += f", and backward at {ours[1] * 1e6:.0f} and {theirs[1] * 1e6:.0f}"
    wins = MARGIN * ours[0] < theirs[0] and MARGIN * sum(ours) < sum(theirs)
    return plans[0] if wins or not may_leave else None, why + barred


def _best_plan(problem: Problem, scheme: Scheme, machine: Machine, backward: bool) -> tuple[Plan | None, str]:
    """The fastest that works, and what a reason adds if a better one is barred."""
    gpu, barred = machine.gpu, ""
    assert gpu is not None
    # The portable kernels stand in for the warp-specialised ones.
    for gluon in (True, False) if machine.gluon and gpu.target.warpgroups else (False,):
        plans = make_plans(
            problem, scheme, replace(gpu, target=replace(gpu.target, warpgroups=gluon)), backward
        )
        if len(plans) > 1 and gpu.target.rates:
            plans.sort(key=lambda each: cost.plan_time(problem, each, gpu))
        for plan in plans:
            if not (failure := machine.barring(plan.kernels)):
                return plan, barred
            barred = barred or f"; {failure}"
    return None, barred
