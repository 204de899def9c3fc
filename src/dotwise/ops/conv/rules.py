"""What the routing policy needs to know of a pass of a convolution.

A pass can run on the split's pieces, on the direct kernels that need no split, or as a plain product. The
policy takes a level's plan if its estimated time beats the baseline's, which is PyTorch's. `mode_time` is
PyTorch's likely time with its TF32 flags all on or all off. With `named`, the caller has asked for a scheme,
which must run whatever it costs. `owner` starts the error for a scheme that is not among `schemes`.

Each operand is a `Strided`: a shape, strides and alignment. `Grids` holds the grids of the two, and how the
taps move over the first. wgrad is the weight's gradient. Sums of under `SHORT_K` terms take shallow blocks,
which lose less to the tensor cores' truncation. A problem's `images` describe its two operands and its
result, in that order. `work.chunks` counts each operand's chunks of channels.

`ARGUMENTS_HOST` is the host's time to parse a convolution's arguments.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Literal

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import FP16X1, FP16X3, Scheme
from dotwise.ops import policy
from dotwise.ops.conv import baseline, cost, patches
from dotwise.ops.conv.direct import plan as direct
from dotwise.ops.conv.direct.plan import DirectPlan
from dotwise.ops.conv.grid import Grids, find_grids
from dotwise.ops.conv.plan import NARROW_CHUNK, Plan, find_work, make_plans
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.ops.gemm import plan as products
from dotwise.ops.gemm.plan import SHORT_K
from dotwise.ops.gemm.rules import MIN_K
from dotwise.ops.names import CUDNN_CONVOLUTION
from dotwise.ops.policy import INDEX_LIMIT, TOO_LARGE, Choice, Estimate, round_size
from dotwise.runtime.cost import OPERATOR_SECONDS, VIEW_SECONDS
from dotwise.runtime.shapes import Strided, round_up

SCHEMES = (FP16X3, FP16X1)

MOST_ZEROS = 2
"""A level's sums are at most this many times as long with their padding, which keeps them within its
bound."""
MOST_MEMORY, SPARE_MEMORY = 3, 2**26
"""The pieces may take this many times the bytes of the operands and the result, and then this many more."""
SIZE_BITS = 4
"""Images vary in several sizes at once, so those are rounded more coarsely than a product's."""

AnyPlan = Plan | DirectPlan | products.Plan
Fallback = Literal["torch", "float32", "float64"]
"""What runs a declined pass: PyTorch's kernel as it is set, cuDNN with TF32 off, or PyTorch's kernel in
float64."""


@dataclass(frozen=True)
class Rules(policy.Rules):
    """A pass with rounded sizes, so that similar calls share a route, and the estimates that the policy
    compares."""

    problem: Problem
    short_k: int
    """The exact length of a weight gradient's sums, or `SHORT_K` if they are longer."""
    tf32: bool
    """Whether PyTorch's kernel would use TF32 without dotwise."""
    fallback: Fallback
    """What runs if the policy declines."""
    of_backward: bool
    """Whether the pass belongs to a call of `convolution_backward`."""
    is_far_apart: bool
    """Whether a tensor spans more values than the 32-bit offsets of the direct kernels reach."""
    product: Choice | None
    """The choice for the same pass as a plain product, if that has a plan."""
    is_by_image: bool
    """Whether that is one product for each image, whose results must be added up."""
    has_patches: bool
    """Whether that product needs a copy of the image's patches."""
    is_unsplit: bool = False
    """Whether only the direct kernels may take it."""

    owner = "convolutions have"
    schemes = tuple(each.name for each in SCHEMES)

    def why_level_declines(self, gpu: Gpu) -> str | None:
        if self._terms < MIN_K and not (self.product or direct.make_plan(self.problem, gpu)):
            return f"K = {self._terms} is under {MIN_K}, where splitting would cost accuracy"
        return None

    def plans(self, scheme: Scheme, gpu: Gpu, named: bool) -> Iterable[AnyPlan]:
        if self.product and named:
            return [self.product.plan]
        unsplit = None if named else direct.make_plan(self.problem, gpu)
        others = [*filter(None, (self.product and self.product.plan, unsplit))]
        if not named and (self._terms < MIN_K or self.problem.is_depthwise or self.is_unsplit):
            return others
        short = not named and self._terms < SHORT_K and scheme.steps
        plans = make_plans(self.problem, self._grids, scheme, gpu)
        return others + [each for each in plans if not (short and each.tile.k > NARROW_CHUNK)]

    def scheme_of(self, plan: AnyPlan, scheme: Scheme) -> Scheme:
        return plan.scheme

    def why_unusable(self, plan: AnyPlan, named: bool) -> str | None:
        """Return why a plan cannot or should not run this pass, or None."""
        if isinstance(plan, DirectPlan):
            return TOO_LARGE if self.is_far_apart else None
        if not isinstance(plan, Plan):
            return None
        problem, grids, width = self.problem, self._grids, plan.tile.width
        work = find_work(problem, grids, plan)
        rows, filters = plan.scheme.pieces * sum(work.rows), problem.weight.shape[0]
        partials = plan.slices * filters * problem.taps * work.chunks[0] * width * plan.is_wgrad
        counts = 4 * sum(work.rows), grids.first.places, grids.second.places, prod(problem.weight.shape)
        if max(*counts, partials, problem.images[2].pixels, problem.k, 64 * work.tiles) > INDEX_LIMIT:
            return TOO_LARGE
        if 2 * width * rows + 4 * partials > MOST_MEMORY * problem.bytes + SPARE_MEMORY:
            return "with so few channels or pixels, the pieces would be mostly padding"
        if not named and padded_k(problem, plan) > MOST_ZEROS * problem.k:
            return "with so few channels or pixels, the sums would be mostly padding"
        return None

    def time(self, plan: AnyPlan, gpu: Gpu) -> Estimate:
        if isinstance(plan, Plan):
            card, host = cost.plan_time(self.problem, self._grids, plan, gpu), cost.host_time(plan)
        elif isinstance(plan, DirectPlan):
            card, host = direct.estimate(self.problem, plan, gpu)
        else:
            assert self.product is not None
            card, host = self.product.rules.time(plan, gpu)
            if self.is_by_image:
                card, host = card + cost.sum_time(self.problem, gpu), host + OPERATOR_SECONDS
            if self.has_patches:
                card += cost.copy_time(patches.count_copied(self.problem), gpu)
                host += 2 * OPERATOR_SECONDS + 4 * VIEW_SECONDS
        return Estimate(card, host + cost.ARGUMENTS_HOST[self.of_backward])

    def baseline_time(self, gpu: Gpu) -> float:
        return baseline.torch_time(self.problem, self._falls_to_tf32, gpu) * self._slowdown

    def plain_time(self, gpu: Gpu) -> float:
        return baseline.likely_time(self.problem, self.tf32, gpu)

    def mode_time(self, gpu: Gpu, tf32: bool) -> float:
        return replace(self, tf32=tf32).plain_time(gpu)

    def tf32_library(self, declined: bool) -> str | None:
        return CUDNN_CONVOLUTION if (self._falls_to_tf32 if declined else self.tf32) else None

    def declined_time(self, gpu: Gpu) -> float:
        return baseline.likely_time(self.problem, self._falls_to_tf32, gpu) * self._slowdown

    @property
    def falls_to_float64(self) -> bool:
        return self.fallback == "float64"

    @property
    def _falls_to_tf32(self) -> bool:
        return self.tf32 and self.fallback == "torch"

    @property
    def _slowdown(self) -> float:
        return baseline.FLOAT64_SLOWDOWN if self.fallback == "float64" else 1

    @cached_property
    def _grids(self) -> Grids:
        return find_grids(self.problem)

    @cached_property
    def _terms(self) -> int:
        """The length of a sum, exact up to `SHORT_K`."""
        weight = self.problem.kind is Pass.WGRAD
        return self.short_k if weight else self.problem.images[0].channels * self._grids.taps


def round_problem(problem: Problem) -> Problem:
    """Round the batch and the images up. The strides then tell only whether the channels come last."""
    kind, window, input, output, weight = problem
    # Even the smallest sizes are rounded.
    batch, sizes = round_size(output.shape[0], exact=0, bits=SIZE_BITS), output.shape[2:]
    steps = [round_size(each, exact=0, bits=SIZE_BITS) for each in sizes]
    spans = [
        x + (new - old) * by
        for x, new, old, by in zip(input.shape[2:], steps, sizes, window.stride, strict=True)
    ]

    def stand_in(x: Strided, *shape: int) -> Strided:
        return Strided(shape, (0, int(x.strides[1] == 1), *[0] * len(sizes)))

    images = stand_in(input, batch, input.shape[1], *spans), stand_in(output, batch, output.shape[1], *steps)
    return Problem(kind, window, *images, stand_in(weight, *weight.shape))


def padded_k(problem: Problem, plan: Plan) -> int:
    """Return the length of a sum, with the zeros of padding that the kernels add up too."""
    if plan.is_wgrad:
        return find_grids(problem).windows
    return round_up(problem.images[0].channels, plan.tile.width) * problem.taps
