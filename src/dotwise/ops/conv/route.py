"""Turn the policy's choice for each pass of a convolution into the route of the call.

A route says who runs a call, and a plan which kernels and tiles. A kernel that has failed is barred from all
routes. An `imitation` is set where Triton's interpreter stands in for a GPU. A forecast is the estimate of a
call's route and time on a GPU, which need not be in this machine. A layer is a call as numbers, with a
problem for each pass. Its `baseline` is what PyTorch would run: cuDNN, BLAS or a plain kernel.

`Rules` are what this operator tells the shared routing policy. Sums of under `SHORT_K` terms take shallow
blocks, which lose less to truncation. A precision's grade is lower the more accurate it is.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from dotwise.hardware import Gpu, devices, toolchain
from dotwise.numerics.schemes import (
    FP16X1,
    IEEE,
    LEVELS,
    TF32_GRADE,
    Level,
    Scheme,
    grade_of,
    level_of,
    lookup,
)
from dotwise.ops import base, policy
from dotwise.ops.conv import baseline, patches, pointwise
from dotwise.ops.conv.arguments import MIN_FLOPS, Layer
from dotwise.ops.conv.direct.plan import DirectPlan
from dotwise.ops.conv.plan import Plan
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.ops.conv.rules import Fallback, Rules, round_problem
from dotwise.ops.gemm import route as products
from dotwise.ops.gemm.plan import SHORT_K
from dotwise.ops.names import TF32_BY_DEFAULT
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import Machine, find_machine
from dotwise.runtime.shapes import element_span

Way = Literal["kernels", "direct", "product", "pieces"] | Fallback
"""What runs a pass: our kernels with a split or without, those of `ops.gemm`, the scheme in PyTorch
operations, or PyTorch's kernel."""


class Step(NamedTuple):
    """The route of one pass."""

    problem: Problem
    way: Way
    reason: str
    scheme: Scheme | None = None
    plan: Any = None
    """The plan of our kernels, or the product's route if the way is "product"."""
    choice: Any = None
    """The routing policy's choice for this pass."""


class Request(NamedTuple):
    """All that a route depends on, apart from the kernels that are barred."""

    layer: Layer
    device: torch.device
    precision: str | None
    setting: str
    """PyTorch's own precision setting for cuDNN."""
    product_setting: str
    """PyTorch's own precision setting for products."""
    imitation: toolchain.Imitation | None
    short_of_memory: bool = False
    card: Gpu | None = None
    """The GPU that stands in for the device in a forecast."""

    @property
    def uses_tf32(self) -> bool:
        """Whether PyTorch's own kernel would use TF32."""
        setting = {"cudnn": self.setting, "blas": self.product_setting, "plain": "ieee"}[self.layer.baseline]
        if setting != "tf32":
            return False
        target = self.card.target if self.card else devices.locate(self.device).target()
        return target is None or target.has_tf32

    def route(self) -> "Route":
        return find_route(self)


@dataclass(eq=False)
class Route(base.Route):
    """The route of a call. Its scheme is that of any pass which has one."""

    steps: tuple[Step, ...] = ()


def route_to_pytorch(reason: str, device: torch.device, precision: str | None) -> Route:
    """Return a route to PyTorch for a call that cannot be described."""
    return Route(lookup(precision or "highest"), Machine(str(device), gpu=None), "torch", reason)


@cache_routes
def find_route(request: Request) -> Route:
    """Route each pass of a call, and join their routes into one."""
    name, machine, tf32 = request.precision, find_machine(request, request.device), request.uses_tf32
    precision = level_of("tf32" if tf32 else "ieee") if name is None else lookup(name)
    steps = tuple([_find_step(each, request, precision, machine, tf32) for each in request.layer.problems])
    reasons = dict.fromkeys(each.reason for each in steps)
    reason = "for the input, {}; for the weight, {}".format(*reasons) if len(reasons) > 1 else steps[0].reason
    coarse = any((x.way == "torch" and tf32) or (x.scheme is FP16X1 and not name) for x in steps)
    if coarse and name not in LEVELS and request.product_setting == "ieee":
        reason += f"; {TF32_BY_DEFAULT}"
    leader = min(steps, key=lambda each: (each.scheme is None, each.scheme is IEEE, each.plan is None))
    engine: Any = "triton" if leader.plan else "reference" if leader.scheme else "torch"
    plan = leader.plan.plan if leader.way == "product" else leader.plan
    choices = tuple([each.choice for each in steps])
    return Route(precision, machine, engine, reason, leader.scheme, plan, choices, request, steps)


def _find_step(
    problem: Problem, request: Request, precision: Level | Scheme, machine: Machine, tf32: bool
) -> Step:
    """Route one pass. If cuDNN's TF32 is too coarse for the precision, a declined pass must avoid it too."""
    layer, is_wgrad = request.layer, problem.kind is Pass.WGRAD
    fallback: Fallback = "torch"
    if coarse := tf32 and grade_of(precision.name) < TF32_GRADE:
        # PyTorch can switch TF32 off for one call only in cuDNN's other two passes.
        fallback = "float64" if is_wgrad or layer.baseline != "cudnn" else "float32"
    if request.precision is None and not (tf32 and baseline.surely_takes_tf32(problem)):
        # The pass must then match cuDNN's float32 in accuracy, and still beat its TF32 in speed.
        precision = level_of("ieee")
    small = layer.rough_flops < MIN_FLOPS[tf32 and not coarse]
    product = _as_product(problem, layer, precision, machine) if machine.gpu else None
    is_far_apart = (
        max(problem.k, *(element_span(x.shape, x.strides) for x in problem.tensors)) > policy.INDEX_LIMIT
    )
    is_by_image = product is not None and pointwise.is_by_image(problem, product.shape)
    as_product = product.choices[0] if product else None, is_by_image, patches.has_patches(problem)
    rest = fallback, layer.backward, is_far_apart, *as_product
    rules = Rules(small, round_problem(problem), min(problem.k, SHORT_K) if is_wgrad else 0, tf32, *rest)
    # Float64 is the last resort, for a pass that no kernel of ours can take.
    choice = policy.choose(rules, precision, machine, fallback != "float64")
    if fallback == "float64" and choice.engine == "torch" and isinstance(precision, Scheme):
        unsplit = policy.choose(
            replace(rules, product=None, is_unsplit=True), LEVELS["highest"], machine, may_decline=False
        )
        choice = unsplit._replace(reason=choice.reason) if unsplit.plan else choice
    _, engine, why, scheme, plan = choice
    if engine == "reference":
        return Step(problem, "pieces", why, scheme, None, choice)
    if isinstance(plan, Plan | DirectPlan):
        return Step(problem, "kernels" if isinstance(plan, Plan) else "direct", why, scheme, plan, choice)
    if plan is not None:
        return Step(problem, "product", why, scheme, product, choice)
    if coarse and isinstance(precision, Level):
        why += policy.too_coarse("tf32", precision)
    return Step(problem, fallback, why, IEEE if coarse else None, None, choice)


def _as_product(
    problem: Problem, layer: Layer, precision: Level | Scheme, machine: Machine
) -> products.Route | None:
    """Return the route of the pass as a plain product, if the kernels can run that."""
    lacks_scheme = isinstance(precision, Scheme) and precision.name not in Rules.schemes
    # The bias of a transposed layer is shared by the taps, which the product would take as channels.
    shares_bias = problem.kind is Pass.DGRAD and problem.taps > 1 and layer.bias_stride is not None
    return None if lacks_scheme or shares_bias else pointwise.find_route(problem, precision, machine)
