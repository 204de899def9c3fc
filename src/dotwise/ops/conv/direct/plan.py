"""The plan of a direct convolution: its kernel, its tile and its estimated time.

fprop is the forward pass, dgrad the input's gradient, and wgrad the weight's. A program holds a tile of the
output's pixels, or in dgrad of the input's, and each filter tap reads the other tensor. A filter is taken in
lines along its last axis, and each line in unrolled strips of taps.

A problem's `tensors` are its two operands and its result, and its `k` is the length of each sum.
`KERNEL_START` is the card's time for an empty kernel. `TWO_LAUNCHES` is the host's time for a routed call
that makes two launches.
"""

from dataclasses import dataclass
from math import ceil, prod
from typing import ClassVar

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import IEEE
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.ops.policy import Estimate
from dotwise.runtime.cost import KERNEL_START, LAUNCH_SECONDS, TWO_LAUNCHES
from dotwise.runtime.shapes import round_up

REDUCE_KERNEL = "dotwise_direct_reduce"
STRIPS = (3, 4, 5, 7, 8)
"""The numbers of taps that a kernel may unroll."""
PROGRAMS = {True: 12, False: 4}
"""wgrad is cut into slices until each SM has about this many programs. The key tells if it is depthwise."""
LEAST_BLOCKS = 4
"""A slice has at least this many tiles of pixels."""

# The times are fitted on an H200, and counted in the FLOPs of plain FMA that would take as long.
PIXEL, TAP = 100, 12
"""What a depthwise kernel takes for each value that it holds, and for each tap of that value."""
GRADIENT = 1.15
"""How much longer a depthwise gradient takes than the forward pass."""
GEMM_PIXEL, GEMM_TERM = 2300, 2.2
"""What the implicit GEMM takes for each pixel of a tile, and for each of that pixel's products."""
GEMM_STRIDE = 2
"""The stride at which `GEMM_PIXEL` was fitted. At a longer one, a warp's loads touch more cache lines."""
GEMM_CHANNELS_LAST, GEMM_BY_FMA = 1.45, 3
"""How much longer the implicit GEMM takes to gather from channels-last images, and without float64."""


@dataclass(frozen=True)
class Form:
    """The options that are compiled into a direct kernel."""

    rows: int
    """The pixels in a tile."""
    columns: int
    """The channels in a tile, or in the implicit GEMM the channels times the taps."""
    spreads: tuple[int, ...]
    """The layer's strides in dgrad, and otherwise a 1 for each axis."""
    filters: int = 0
    """The filters in a tile of the implicit GEMM, or 0 in a depthwise kernel."""
    strip: int = 1
    strips: int = 1
    """The number of strips whose sums a program of wgrad holds."""
    ragged: bool = False
    """Whether a line's last strip reaches past the filter."""
    vectors: tuple[bool, bool] = (False, False)
    """Whether the read and the held tensor have their channels last, in aligned fours. The launch sets it."""
    in_float64: bool = False
    """Whether the implicit GEMM runs on float64 tensor cores, which is three times as fast as by FMA."""


@dataclass(frozen=True)
class DirectPlan:
    """A pass that is summed in plain float32 or in float64, with no split."""

    is_wgrad: bool
    form: Form
    slices: int = 1
    """Into how many parts the pixels of wgrad are cut, at most."""

    scheme: ClassVar = IEEE
    varying: ClassVar = ("slices",)
    """The fields that may differ between calls which share their compiled kernels."""

    def __str__(self) -> str:
        method = "an implicit GEMM" if self.form.filters else "depthwise sums"
        return f"{method} in float32" + f", pixels in up to {self.slices} slices" * (self.slices > 1)

    @property
    def name(self) -> str:
        """The main kernel's name in routes and warnings."""
        method = "direct" if self.form.filters else "depthwise"
        return f"dotwise_{method}_{'weight' if self.is_wgrad else 'images'}"

    @property
    def kernels(self) -> frozenset[str]:
        return frozenset([self.name, *[REDUCE_KERNEL] * self.is_wgrad])


def make_plan(problem: Problem, gpu: Gpu) -> DirectPlan | None:
    """Return the plan of a depthwise pass or of any wgrad, and None for other passes."""
    is_wgrad = problem.kind is Pass.WGRAD
    if not (problem.is_depthwise or is_wgrad):
        return None
    form = _depthwise_form(problem) if problem.is_depthwise else _gemm_form(problem, gpu)
    if not is_wgrad:
        return DirectPlan(is_wgrad=False, form=form)
    programs = PROGRAMS[problem.is_depthwise] * gpu.sms
    slices = min(programs // count_tiles(problem, form), problem.k // (LEAST_BLOCKS * form.rows))
    return DirectPlan(is_wgrad=True, form=form, slices=max(slices, 1))


def count_tiles(problem: Problem, form: Form) -> int:
    """Return the number of programs, or in wgrad of those for one slice."""
    (filters, channels, *lines, width), groups = problem.weight.shape, problem.window.groups
    if form.filters:
        return groups * ceil(filters / groups / form.filters) * ceil(channels * problem.taps / form.columns)
    if problem.kind is Pass.WGRAD:
        down = ceil(prod(lines) * ceil(width / form.strip) / form.strips)
    else:
        down = ceil(prod(problem.tensors[2].shape) // filters / form.rows)
    return down * ceil(filters / form.columns)


def estimate(problem: Problem, plan: DirectPlan, gpu: Gpu) -> Estimate:
    """Return a plan's seconds on the card and on the host."""
    form, launches = plan.form, 1 + (plan.slices > 1)
    if form.filters:
        gather = GEMM_PIXEL * max(problem.window.stride[-1] / GEMM_STRIDE, 1)
        work = problem.k * count_tiles(problem, form) * (gather + GEMM_TERM * form.filters * form.columns)
        work *= GEMM_CHANNELS_LAST if _has_channels_last(problem) else 1
        work *= 1 if form.in_float64 else GEMM_BY_FMA
    else:
        filters, _, *lines, width = problem.weight.shape
        held = prod((problem.input if problem.kind is Pass.DGRAD else problem.output).shape) // filters
        taps = prod(lines) * round_up(width, form.strip)
        work = held * round_up(filters, form.columns) * (PIXEL + TAP * taps)
        work *= 1 if problem.kind is Pass.FPROP else GRADIENT
    card = max(work / gpu.rates.fp32, problem.bytes / gpu.rates.memory) / gpu.sms
    return Estimate(card + (1 + launches) * KERNEL_START, TWO_LAUNCHES + (launches - 2) * LAUNCH_SECONDS)


def _has_channels_last(problem: Problem) -> bool:
    return problem.tensors[0].strides[1] == 1 and problem.tensors[0].shape[1] > 1


def _depthwise_form(problem: Problem) -> Form:
    """Pick a depthwise kernel's tile, and how many taps it unrolls."""
    *lines, width = problem.weight.shape[2:]
    strip = min(STRIPS, key=lambda each: ceil(width / each) * (each + 1))
    is_dgrad, is_last = problem.kind is Pass.DGRAD, _has_channels_last(problem)
    spreads = tuple(each if is_dgrad else 1 for each in problem.window.stride)
    if problem.kind is Pass.WGRAD:
        strips = {3: 3, 7: 2}.get(strip, 1) if prod(lines) > 1 and not is_last else 1
        return Form(*((16, 32) if is_last else (128, 4)), spreads, strip=strip, strips=strips)
    if is_last:
        tile = 32 if strip == 3 else 64, 32
    else:
        tile = (256, 8) if max(spreads) > 1 else (256, 4) if is_dgrad or strip > 5 else (512, 4)
    return Form(*tile, spreads, strip=strip, ragged=width % strip > 0)


def _gemm_form(problem: Problem, gpu: Gpu) -> Form:
    """Pick the tile of wgrad's implicit GEMM."""
    tile = (64, 16) if prod(problem.weight.shape[1:]) <= 16 else (32, 32)
    return Form(*tile, (1,) * len(problem.window.stride), 32, in_float64=gpu.target.multiplies("fp64"))
