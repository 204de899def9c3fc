"""Turn the policy's choice for a pass of a recurrent layer into a route.

A route says who runs a call, and a plan which kernels and tiles. A kernel that has failed is barred from all
routes. An `imitation` is set where Triton's interpreter stands in for a GPU. A forecast is the estimate of a
call's route and time on a GPU, which need not be in this machine.

`Rules` are what this operator tells the shared routing policy.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from dotwise.hardware import Gpu, toolchain
from dotwise.numerics.schemes import LEVELS, is_finer_than_tf32, lookup
from dotwise.ops import policy
from dotwise.ops.base import Route
from dotwise.ops.recurrent.problem import Problem
from dotwise.ops.recurrent.rules import Rules, rules_for
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import find_machine


class Request(NamedTuple):
    """All that a route depends on, apart from the kernels that are barred."""

    problem: Problem
    device: torch.device
    precision: str | None
    tf32: bool
    """Whether cuDNN would use TF32."""
    imitation: toolchain.Imitation | None
    is_training: bool
    is_backward: bool = False
    """Whether this is the backward pass of a forward pass of ours, which PyTorch cannot take."""
    card: Gpu | None = None
    """The GPU that stands in for the device in a forecast."""
    short_of_memory: bool = False

    def route(self) -> Route:
        return find_route(self)


@cache_routes
def find_route(request: Request) -> Route:
    """Return a pass's route. Where cuDNN would use a TF32 that the precision forbids, ours always wins."""
    problem, device, name, tf32, _, is_training, is_backward, *_ = request
    machine, falls_to_float64 = find_machine(request, device), tf32 and is_finer_than_tf32(name)
    # cuDNN keeps some layers in float32 though TF32 is allowed, so a call without a precision does too.
    lacks_scheme = falls_to_float64 and name not in Rules.schemes
    precision = LEVELS["highest"] if name is None or lacks_scheme else lookup(name)
    rules = rules_for(problem, is_backward, is_training, tf32, falls_to_float64)
    choice = policy.choose(rules, precision, machine, not (falls_to_float64 or is_backward))
    return Route(
        precision, machine, choice.engine, choice.reason, choice.scheme, choice.plan, (choice,), request
    )


def backward_route(forward: Route) -> Route:
    """Return the route of the backward pass, which stays with whoever has run the forward pass."""
    if forward.engine != "torch":
        return forward.request._replace(is_training=False, is_backward=True).route()
    choice = forward.choices[0]
    return replace(forward, choices=(choice._replace(rules=replace(choice.rules, is_backward=True)),))  # type: ignore[call-arg]
