"""Turn the policy's choice for a factorisation or a solve into a route.

A route says who runs a call, and a plan which kernels and tiles. A kernel that has failed is barred from all
routes. An `imitation` is set where Triton's interpreter stands in for a GPU. A forecast is the estimate of a
call's route and time on a GPU, which need not be in this machine.
"""

from typing import NamedTuple

import torch

from dotwise.hardware import Gpu, toolchain
from dotwise.numerics.schemes import LEVELS, SCHEMES
from dotwise.ops import policy
from dotwise.ops.base import Route
from dotwise.ops.linalg import cusolver
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.rules import rules_for
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import find_machine

HIGHEST = LEVELS["highest"]
"""The level that every level means here, since PyTorch too keeps TF32 out of its factorisations."""


class Request(NamedTuple):
    """Everything that a route depends on, apart from the kernels that are barred."""

    problem: Problem
    device: torch.device
    precision: str | None
    imitation: toolchain.Imitation | None = None
    card: Gpu | None = None
    """The GPU that stands in for the device in a forecast."""
    short_of_memory: bool = False

    def route(self) -> Route:
        return find_route(self)


@cache_routes
def find_route(request: Request) -> Route:
    """Return the request's route. One that runs in PyTorch operations has a plan too."""
    problem, device, name, imitation, card, _ = request
    machine, precision = find_machine(request, device), SCHEMES.get(name or "") or HIGHEST
    if not problem.flops:
        return Route(precision, machine, "torch", "there is nothing to compute", request=request)
    needs_panels = problem.kind.needs_cusolver and machine.gpu is not None and not (card or imitation)
    choice = policy.choose(
        rules_for(problem, name in SCHEMES, needs_panels and not cusolver.is_available()), precision, machine
    )
    plan = choice.plan or (choice.scheme and problem.kind.plan(problem, choice.scheme, None))
    return Route(precision, machine, choice.engine, choice.reason, choice.scheme, plan, (choice,), request)
