"""Who computes each pass of a convolution, and why. Rules on numbers alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Any, Literal, NamedTuple

import torch

from dotwise.hardware import Gpu, devices, toolchain
from dotwise.numerics.schemes import (
    FP16X1,
    FP16X3,
    IEEE,
    LEVELS,
    TF32_GRADE,
    Level,
    Scheme,
    grade_of,
    level_of,
    lookup,
)
from dotwise.ops import base
from dotwise.ops.conv import cost, pointwise, rival
from dotwise.ops.conv.arguments import MIN_FLOPS, Layer
from dotwise.ops.conv.grid import Grids, find_grids
from dotwise.ops.conv.plan import NARROW, Plan, find_work, make_plans
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.ops.gemm import cost as product_cost
from dotwise.ops.gemm import lookup as products
from dotwise.ops.gemm.plan import SHORT_K, without_gluon
from dotwise.ops.gemm.route import MIN_K
from dotwise.ops.names import UNASKED
from dotwise.runtime.cost import DROP_IN
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import Machine, find_machine

SCHEMES = (FP16X3, FP16X1)

MOST_ZEROS = 2
"""A level's sums are at most so many times as long with their padding, which keeps them within its bound."""
MOST_MEMORY, SPARE_MEMORY = 3, 2**26
"""The pieces may take so many times the bytes of the operands and the result, and then so many more."""
MARGIN = 1.05
"""How many times as long PyTorch's kernel must be estimated to take."""
_INDICES = 2**31 - 2**16

Way = Literal["kernels", "product", "pieces", "float32", "float64", "torch"]
"""Our kernels, or those of `ops.gemm`; the scheme in PyTorch operations; cuDNN with TF32 off for one call,
or PyTorch's kernel in float64; and PyTorch's kernel as it stands."""


class Step(NamedTuple):
    """The route of one pass."""

    problem: Problem
    way: Way
    reason: str
    scheme: Scheme | None = None
    plan: Any = None
    """A `Plan` for the kernels, and the product's route for that."""
    seconds: float = inf
    """On the card, as estimated for our kernels on one that has rates."""


class Request(NamedTuple):
    """All that a route depends on, apart from the kernels that are barred."""

    layer: Layer
    device: torch.device
    precision: str | None
    setting: str
    """PyTorch's own for cuDNN."""
    product_setting: str
    imitation: toolchain.Imitation | None
    short_of_memory: bool = False
    card: Gpu | None = None
    """For a forecast: the one that stands in for the device."""

    @property
    def uses_tf32(self) -> bool:
        """Whether PyTorch's own kernel would."""
        setting = {"cudnn": self.setting, "blas": self.product_setting, "plain": "ieee"}[self.layer.rival]
        target = self.card.target if self.card else devices.locate(self.device).target()
        return setting == "tf32" and (target is None or target.fast_reduced)


@dataclass(frozen=True)
class Route(base.Route):
    """That of a call. Its scheme is that of any pass which has one."""

    steps: tuple[Step, ...] = ()
    request: Any = None
    pipelines: dict[int, Callable] = field(default_factory=dict, init=False, compare=False)
    """Those that have been built, by the number of their step."""

    def again(self, short_of_memory: bool) -> "Route":
        return find_route(self.request._replace(short_of_memory=short_of_memory))


def leave(reason: str, device: torch.device, precision: str | None) -> Route:
    """For a call that cannot be described."""
    return Route(lookup(precision or "highest"), Machine(str(device), None), "torch", reason)


@cache_routes
def find_route(request: Request) -> Route:
    device, name, card = request.device, request.precision, request.card
    machine = Machine(str(device), card) if card else find_machine(device, False, request.imitation)
    precision = level_of("tf32" if request.uses_tf32 else "ieee") if name is None else lookup(name)
    choose: Callable[..., Step] = _of_scheme if isinstance(precision, Scheme) else _of_level
    steps = tuple(choose(problem, request, precision, machine) for problem in request.layer.problems)
    reasons = dict.fromkeys(each.reason for each in steps)
    reason = "for the input, {}; for the weight, {}".format(*reasons) if len(reasons) > 1 else steps[0].reason
    coarse = any((x.way == "torch" and request.uses_tf32) or (x.scheme is FP16X1 and not name) for x in steps)
    if coarse and name not in LEVELS and request.product_setting == "ieee":
        reason += f"; {UNASKED}"
    leader = min(steps, key=lambda each: (each.scheme is None, each.scheme is IEEE))
    engine: Any = "triton" if leader.plan else "reference" if leader.scheme else "torch"
    plan = leader.plan.plan if leader.way == "product" else leader.plan
    return Route(precision, machine, engine, reason, leader.scheme, plan, steps, request)


def _of_scheme(problem: Problem, request: Request, scheme: Scheme, machine: Machine) -> Step:
    coarse = request.uses_tf32 and grade_of(scheme.name) < TF32_GRADE
    if scheme not in SCHEMES:
        why = f"convolutions have the schemes fp16x3 and fp16x1, and not {scheme.name!r}"
        return _by_torch(problem, request, why, coarse)
    machine.check_runs(scheme)
    if machine.gpu is None:
        return Step(problem, "pieces", f"the scheme was named, and {machine.obstacle}", scheme)
    if product := _as_product(problem, request, scheme, machine):
        return product._replace(reason="the scheme was named")
    step, why = _fastest(problem, scheme, machine, named=True)
    if step is not None:
        return step._replace(reason=f"the scheme was named{why}")
    if machine.failures and any(str(each) in why for each in machine.failures):
        raise RuntimeError(f"scheme {scheme.name!r} cannot run on {machine.name}: {why}")
    return _by_torch(problem, request, why, coarse)


def _of_level(problem: Problem, request: Request, level: Level, machine: Machine) -> Step:
    gpu, coarse = machine.gpu, request.uses_tf32 and "tf32" not in level.settings
    if request.precision is None and not rival.surely_takes_tf32(problem):
        # The pass must then match cuDNN's float32 in accuracy, and still beat its TF32 in speed.
        level = level_of("ieee")
    # PyTorch has no way to switch TF32 off for one of these, so they would take float64.
    forced = coarse and (problem.kind is Pass.WEIGHT or request.layer.rival != "cudnn")
    if gpu is None:
        why = machine.obstacle
    elif request.short_of_memory:
        why = base.OUT_OF_MEMORY
    elif not (gpu.target.rates or (forced and gpu.target.runs(level.fast))):
        why = f"the hardware table does not say that splitting pays on this {gpu.target.name} card"
    elif request.layer.rough_flops < MIN_FLOPS[request.uses_tf32 and not coarse] and not forced:
        why = "PyTorch is done before our kernels would be launched"
    else:
        step, why = _fastest(problem, level.fast, machine, named=False)
        if gpu.target.rates:
            step, why = _race(problem, request, level, machine, step, why, coarse, forced)
        if step is not None:
            return step._replace(reason=why or "PyTorch is set to 'tf32', and would need float64")
    note = f"; PyTorch is set to 'tf32', which is too coarse for {level.name!r}"
    return _by_torch(problem, request, why + note * coarse, coarse)


def _race(
    problem: Problem,
    request: Request,
    level: Level,
    machine: Machine,
    step: Step | None,
    why: str,
    coarse: bool,
    forced: bool,
) -> tuple[Step | None, str]:
    """That step or a plain product, if it is estimated to beat PyTorch, and the reason either way."""
    assert machine.gpu is not None
    steps = list(filter(None, (_as_product(problem, request, level, machine), step)))
    if not steps:
        return None, why

    def in_a_loop(step: Step) -> float:
        return max(step.seconds, host_time(step) + cost.ARGUMENTS_HOST[request.layer.backward])

    best = min(steps, key=in_a_loop)
    ours, theirs = in_a_loop(best), rival.torch_time(problem, request.uses_tf32 and not coarse, machine.gpu)
    theirs *= rival.FLOAT64 if forced else 1
    reason = f"{level.fast.name} is estimated at {ours * 1e6:.0f} us and PyTorch at {theirs * 1e6:.0f} us"
    return best if MARGIN * ours < theirs else None, reason + (why if step else "")


def host_time(step: Step) -> float:
    """Of a step on our kernels."""
    return DROP_IN + (cost.host_time(step.plan) if step.way == "kernels" else cost.PRODUCT_HOST)


def _by_torch(problem: Problem, request: Request, why: str, coarse: bool) -> Step:
    if not coarse:
        return Step(problem, "torch", why)
    told = problem.kind is not Pass.WEIGHT and request.layer.rival == "cudnn"
    return Step(problem, "float32" if told else "float64", why, IEEE)


def _as_product(
    problem: Problem, request: Request, precision: Level | Scheme, machine: Machine
) -> Step | None:
    if not (factors := pointwise.as_matrices(problem)):
        return None
    a, b = (
        (x.shape, torch.float32, request.device, torch.strided, x.strides, 4 * (not x.aligned))
        for x in factors
    )
    setting = precision.settings[-1] if isinstance(precision, Level) and request.uses_tf32 else "ieee"
    route = products.Request(
        a, b, precision.name, setting, request.imitation, True, card=request.card
    ).changed()
    if route.plan is None or route.problem is None:
        return None
    gpu, seconds = machine.gpu, inf
    if gpu is not None and gpu.target.rates:
        gathered = route.problem.gathered(route.plan.gathered)
        seconds = product_cost.plan_time(gathered, route.plan, gpu.target.rates, gpu.processors)
    return Step(problem, "product", route.reason, route.scheme, route, seconds)


def _fastest(problem: Problem, scheme: Scheme, machine: Machine, named: bool) -> tuple[Step | None, str]:
    """On our kernels, with what a reason adds if a better plan is barred. Or None, and why."""
    assert machine.gpu is not None
    grids = find_grids(problem)
    terms = problem.k if problem.kind is Pass.WEIGHT else problem.images[0].channels * grids.taps
    if not named and terms < MIN_K:
        return None, f"K = {terms} is under {MIN_K}, where splitting would cost accuracy"
    # The portable kernels stand in for the warp-specialised ones.
    cards = [machine.gpu] * (machine.gluon and machine.gpu.target.warpgroups)
    cards.append(replace(machine.gpu, target=without_gluon(machine.gpu.target)))
    why, barred = "", ""
    for gpu in cards:
        for seconds, plan in _ranked(problem, grids, scheme, gpu):
            if not named and terms < SHORT_K and scheme.steps and plan.tile.depth > NARROW:
                continue
            if failure := machine.barring(plan.kernels):
                barred = barred or f"; {failure}"
            elif not (why := _obstacle(problem, grids, plan, named)):
                return Step(problem, "kernels", "", scheme, plan, seconds), barred
    return None, why or f"no kernel of {scheme.name} works{barred}"


def _ranked(problem: Problem, grids: Grids, scheme: Scheme, gpu: Gpu) -> Iterator[tuple[float, Plan]]:
    """A card without rates is taken to be like an H100."""
    timed = gpu if gpu.target.rates else replace(devices.usual_card("sm_90"), processors=gpu.processors)
    times = ((cost.plan_time(problem, grids, x, timed), x) for x in make_plans(problem, grids, scheme, gpu))
    return iter(sorted(times, key=lambda each: each[0]))


def padded_k(problem: Problem, plan: Plan) -> int:
    """With the zeros that the kernels add up too."""
    if plan.of_weight:
        return find_grids(problem).windows
    return -(-problem.images[0].channels // plan.tile.width) * plan.tile.width * problem.taps


def _obstacle(problem: Problem, grids: Grids, plan: Plan, named: bool) -> str:
    work, width = find_work(problem, grids, plan), plan.tile.width
    rows, filters = plan.scheme.pieces * sum(work.rows), problem.weight.shape[0]
    partials = work.slices * filters * problem.taps * work.chunks[0] * width * plan.of_weight
    counts = (
        4 * sum(work.rows),
        grids.first.places,
        grids.second.places,
        prod(problem.weight.shape),
        partials,
    )
    if max(*counts, problem.images[2].pixels, problem.k, 64 * work.tiles) > _INDICES:
        return "it is too large for the kernels"
    if 2 * width * rows + 4 * partials > MOST_MEMORY * problem.bytes + SPARE_MEMORY:
        return "with so few channels or pixels, the pieces would be mostly padding"
    if not named and padded_k(problem, plan) > MOST_ZEROS * problem.k:
        return "with so few channels or pixels, the sums would be mostly padding"
    return ""
