"""Who computes a factorisation or a solve, and why. Rules on numbers alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from dotwise.hardware import Gpu, toolchain
from dotwise.numerics.schemes import FP16X1, FP16X3, LEVELS, SCHEMES, Scheme
from dotwise.ops import base
from dotwise.ops.gemm.plan import without_gluon
from dotwise.ops.linalg import cost, cusolver
from dotwise.ops.linalg.plan import LEAST_BLOCK, Plan, make_plan
from dotwise.ops.linalg.problem import Kind, Problem
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import Machine, find_machine

HIGHEST = LEVELS["highest"]
"""What every level means here. PyTorch too keeps TF32 out of its factorisations."""

SCHEME_ROWS = 2 * LEAST_BLOCK
"""A smaller matrix has no block for a product."""
MIN_ROWS, MIN_FLOPS = 1024, 2**33
MIN_COLUMNS = 128
"""With fewer right-hand sides, reading the triangle takes the time, and splitting it would add to that."""
MARGIN = 1.1
"""How many times as long PyTorch's kernel must be estimated to take."""


class Request(NamedTuple):
    """All that a route depends on, apart from the kernels that are barred."""

    problem: Problem
    device: torch.device
    precision: str | None
    imitation: toolchain.Imitation | None = None
    card: Gpu | None = None
    """For a forecast: the one that stands in for the device."""
    short_of_memory: bool = False


@dataclass(frozen=True)
class Route(base.Route):
    """That of a factorisation or a solve. It has a plan in PyTorch's operations too."""

    request: Any = None
    pipelines: dict[tuple, Callable] = field(default_factory=dict, init=False, compare=False)
    """Those that have been built for its steps."""

    def again(self, short_of_memory: bool) -> "Route":
        return find_route(self.request._replace(short_of_memory=short_of_memory))


@cache_routes
def find_route(request: Request) -> Route:
    problem, device, name, imitation, card, _ = request
    machine = Machine(str(device), card) if card else find_machine(device, False, imitation)
    scheme = SCHEMES.get(name or "")
    route = partial(Route, scheme or HIGHEST, machine, request=request)
    if not problem.flops:
        return route("torch", "there is nothing to compute")
    plan, why = _of_scheme(problem, scheme, machine) if scheme else _of_level(request, machine)
    if plan is None:
        return route("torch", why)
    return route("triton" if plan.products else "reference", why, plan.scheme, plan)


def _of_scheme(problem: Problem, scheme: Scheme, machine: Machine) -> tuple[Plan | None, str]:
    if scheme not in (FP16X3, FP16X1):
        return None, f"factorisations and solves have the schemes fp16x3 and fp16x1, and not {scheme.name!r}"
    if problem.order < SCHEME_ROWS:
        return None, f"a matrix of under {SCHEME_ROWS} rows has no block for a product"
    machine.check_runs(scheme)
    if machine.gpu is None:
        return make_plan(problem, scheme, None), f"the scheme was named, and {machine.obstacle}"
    plan, barred = _working(problem, scheme, machine)
    if plan is None:
        raise RuntimeError(f"scheme {scheme.name!r} has no kernel that works on {machine.name}{barred}")
    return plan, f"the scheme was named{barred}"


def _of_level(request: Request, machine: Machine) -> tuple[Plan | None, str]:
    problem, gpu, scheme = request.problem, machine.gpu, HIGHEST.fast
    if gpu is None:
        return None, machine.obstacle
    if request.short_of_memory:
        return None, base.OUT_OF_MEMORY
    if gpu.target.rates is None:
        return None, f"the hardware table does not say that splitting pays on this {gpu.target.name} card"
    # A relative of a listed card may have its instructions at a fraction of their rate, as a B300 does.
    if not gpu.target.multiplies("fp64") or gpu.target.checked == "unknown":
        return (
            None,
            f"substitution needs fast float64, which this {gpu.target.name} card is not known to have",
        )
    if problem.order < MIN_ROWS or problem.flops < MIN_FLOPS:
        return None, "the matrix is too small, or has too few right-hand sides, for products to take its time"
    if problem.columns < MIN_COLUMNS:
        return None, f"with under {MIN_COLUMNS} right-hand sides, a solve is bound by memory"
    if problem.kind is Kind.LU and not (request.card or request.imitation or cusolver.is_available()):
        return None, "dotwise cannot reach cuSOLVER in this build of PyTorch, for the panels"
    plan, barred = _working(problem, scheme, machine)
    if plan is None:
        return None, f"no kernel of {scheme.name} works{barred}"
    ours, theirs = (
        cost.plan_time(problem, plan, gpu),
        cost.torch_time(problem, gpu.rates, gpu.processors),
    )
    why = f"{scheme.name} is estimated at {ours * 1e3:.1f} ms and PyTorch at {theirs * 1e3:.1f} ms{barred}"
    return plan if MARGIN * ours < theirs else None, why


def _working(problem: Problem, scheme: Scheme, machine: Machine) -> tuple[Plan | None, str]:
    """The best plan that is not barred, and what a reason adds if a better one is."""
    assert machine.gpu is not None
    target, barred = machine.gpu.target, ""
    for each in (target if machine.gluon else without_gluon(target), without_gluon(target)):
        plan = make_plan(problem, scheme, each)
        if not (failure := machine.barring(plan.kernels)):
            return plan, barred
        barred = f"; {failure}"
    return None, barred
