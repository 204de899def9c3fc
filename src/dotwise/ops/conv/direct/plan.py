"""The plan of a direct convolution: its kernel, its tile and its estimated time."""

from dataclasses import dataclass
from math import ceil, prod
from typing import ClassVar

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import IEEE
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.ops.policy import Estimate
from dotwise.runtime.cost import KERNEL_START, LAUNCH, TWO_LAUNCHES

REDUCE_KERNEL = "dotwise_direct_reduce"
STRIPS = (3, 4, 5, 7, 8)
"""The numbers of taps that a kernel may unroll."""
PROGRAMS = 8
"""wgrad is cut into slices until each SM has about so many programs."""
LEAST_BLOCKS = 4
"""A slice has at least so many tiles of pixels."""


@dataclass(frozen=True)
class Form:
    """What is compiled into a kernel of `kernels.py`, whose docstring has the terms."""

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
    backward: bool = False
    precision: str = "highest"
    warps: int = 4
    stages: int = 2


@dataclass(frozen=True)
class DirectPlan:
    is_wgrad: bool
    form: Form
    slices: int = 1
    """Into how many parts the pixels of wgrad are cut, at most."""

    scheme: ClassVar = IEEE
    varying: ClassVar = ("slices",)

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
    form = _depthwise_form(problem) if problem.is_depthwise else _gemm_form(problem)
    if not is_wgrad:
        return DirectPlan(False, form)
    slices = min(PROGRAMS * gpu.sms // count_tiles(problem, form), problem.k // (LEAST_BLOCKS * form.rows))
    return DirectPlan(True, form, max(slices, 1))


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
    return Estimate(KERNEL_START + 2 * problem.bytes / gpu.rates.memory / gpu.sms, TWO_LAUNCHES - LAUNCH)


def _depthwise_form(problem: Problem) -> Form:
    *lines, width = problem.weight.shape[2:]
    strip = min(STRIPS, key=lambda each: ceil(width / each) * (each + 1))
    is_dgrad, is_channels_last = problem.kind is Pass.DGRAD, problem.tensors[0].strides[1] == 1
    spreads = tuple(each if is_dgrad else 1 for each in problem.window.stride)
    if problem.kind is Pass.WGRAD:
        tile, strips = (16, 32) if is_channels_last else (128, 4), 3 if strip == 3 and prod(lines) > 1 else 1
        return Form(*tile, spreads, strip=strip, strips=strips)
    tile = (64, 32) if is_channels_last else (256, 8)
    return Form(*tile, spreads, strip=strip, ragged=width % strip > 0, backward=is_dgrad)


def _gemm_form(problem: Problem) -> Form:
    return Form(32, 32, (1,) * len(problem.window.stride), 64)
