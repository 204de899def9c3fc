"""Turn the policy's choice for a pass of attention into a route, once for each kind of call.

A route says who runs a call, and a plan which kernels and tiles. A kernel that has failed is barred from all
routes. An `imitation` is set where Triton's interpreter stands in for a GPU. A forecast is the estimate of a
call's route and time on a GPU, which need not be in this machine. `will_do` tells whether PyTorch's kernel is
accurate enough under its present setting. A precision's grade is lower the more accurate it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from dotwise.hardware import Gpu, toolchain
from dotwise.numerics.schemes import IEEE, TF32_GRADE, Level, grade_of, level_of, lookup
from dotwise.ops import base, policy
from dotwise.ops.attention.plan import Plan
from dotwise.ops.attention.problem import Problem
from dotwise.ops.attention.rules import Baseline, rules_for
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import find_machine
from dotwise.runtime.settings import will_do


class Request(NamedTuple):
    """All that a route depends on, apart from the kernels that are barred."""

    problem: Problem
    device: torch.device
    precision: str | None
    setting: str
    """PyTorch's own precision setting."""
    imitation: toolchain.Imitation | None
    backward: bool
    training: bool
    """Whether a forward pass must pay for its backward pass too."""
    baseline: Baseline | None
    """PyTorch's way, or None if PyTorch cannot take the call because its other pass is ours."""
    short_of_memory: bool = False
    card: Gpu | None = None
    """The GPU that stands in for the device in a forecast."""

    def route(self) -> "Route":
        return find_route(self)


@dataclass(eq=False)
class Route(base.Route):
    """The route of a pass of attention."""

    plan: Plan | None = None

    def back(self, bias_grad: bool) -> "Route":
        """Return the route of the backward pass, once this forward pass has been ours."""
        own, name = self.request, self.precision.name
        problem = own.problem._replace(bias_grad=True) if bias_grad else own.problem
        passes = True, True, None, False, own.card
        return find_route(Request(problem, own.device, name, own.setting, own.imitation, *passes))


@cache_routes
def find_route(request: Request) -> Route:
    """Return a pass's route. PyTorch keeps the pass only if its kernel is accurate enough."""
    problem, device, name, setting, _, backward, training, baseline, *_ = request
    machine = find_machine(request, device)
    # Only PyTorch's unfused path reads its flag. The fused kernels keep float32's accuracy under any setting.
    precision = level_of(setting if baseline == "unfused" else "ieee") if name is None else lookup(name)
    if isinstance(precision, Level):
        # NVIDIA's fused kernel of float32 reads no flag.
        gpu = machine.gpu
        nvidia = gpu.target.name.startswith("sm_") if gpu else device.type == "cuda" and not torch.version.hip
        coarse = not ((baseline == "fused" and nvidia) or will_do(name, setting))
    else:
        coarse = baseline == "unfused" and setting == "tf32" and grade_of(precision.name) < TF32_GRADE
    may_decline = baseline is not None and not coarse
    rules = rules_for(problem, backward, training, baseline, setting == "tf32")
    _, engine, why, scheme, plan = choice = policy.choose(rules, precision, machine, may_decline)
    if coarse and isinstance(precision, Level):
        why += policy.too_coarse(setting, precision)
    if engine == "torch" and not may_decline:
        engine, scheme = "reference", IEEE
    return Route(precision, machine, engine, why, scheme, plan, (choice,), request)
