"""Turn the plan of a direct convolution into launches.

In fprop, the forward pass, a program holds a tile of the output's pixels. In dgrad, the input's gradient, it
holds a tile of the input's. Each filter tap then reads the other tensor. wgrad is the weight's gradient.

The plan's `form` and each `Constant` are compiled in, and the form's `filters` is 0 for a depthwise kernel. A
tensor's shape, strides and alignment, its `Strided`, decide whether it can be read four values at a time. The
compiled kernels with the sizes of one shape make a pipeline.

`problem.tensors[2]` is the layout of the pass's result. An `Argument` takes a type, a value, and a number
that is known to divide it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import ClassVar, NamedTuple

import torch

from dotwise.ops.conv.direct import kernels
from dotwise.ops.conv.direct.plan import REDUCE_KERNEL, DirectPlan, Form, count_tiles
from dotwise.ops.conv.parameters import (
    PARTIAL_SUMS_BUFFER,
    RESULT_BUFFER,
    launches_of_pass,
    make_divisors,
    unaligned_buffer,
)
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.runtime.launch import Argument, Constant, Launch, float_buffer, int_arguments
from dotwise.runtime.pipeline import Launches
from dotwise.runtime.shapes import Strided, round_up
from dotwise.split.operand import VECTOR_FLOATS

# These are a direct kernel's `num_warps`, and the `num_stages` of those that pipeline their loads.
WARPS, STAGES = 4, 3


class Variant(NamedTuple):
    """What is compiled in about the layouts."""

    read_in_vectors: bool
    held_in_vectors: bool
    """Whether a tensor has its channels last, and in aligned fours."""
    adjacent_taps: bool
    """Whether the neighbouring taps of a line read neighbouring values."""


@dataclass(frozen=True)
class DirectJob:
    """A plan for a problem. Its pipeline takes the two operands, and the bias or else any tensor."""

    problem: Problem
    plan: DirectPlan
    bias_stride: int | None = None

    varying: ClassVar = ("problem", "plan", "bias_stride")
    """The fields that may differ between calls which share their compiled kernels."""

    def launches(self) -> Launches:
        size, scratch = prod(self.problem.tensors[2].shape), {}
        if not self.plan.is_wgrad:
            steps = [self._images()]
        elif self.plan.slices == 1:
            steps = [self._weight(RESULT_BUFFER)]
        else:
            scratch[PARTIAL_SUMS_BUFFER[0]] = self._slices * size, torch.float32
            steps = [self._weight(PARTIAL_SUMS_BUFFER), self._reduce(size)]
        return launches_of_pass(self.problem, steps, scratch)

    @cached_property
    def variant(self) -> Variant:
        read, held = self._read_and_held
        if self.plan.form.filters:
            filters = held.shape[1] // self.problem.window.groups
            return Variant(
                read_in_vectors=False,
                held_in_vectors=_has_vectors(held) and filters % VECTOR_FLOATS == 0,
                adjacent_taps=False,
            )
        adjacent = read.strides[-1] * self.problem.window.dilation[-1] == 1 and not _has_vectors(read)
        return Variant(_has_vectors(read), _has_vectors(held), adjacent)

    @property
    def _form(self) -> Form:
        return replace(self.plan.form, vectors=self.variant[:2])

    def _images(self) -> Launch:
        """Return the launch of a depthwise fprop or dgrad."""
        variant, form = self.variant, self._form
        buffers = (
            float_buffer("a", variant.read_in_vectors),
            unaligned_buffer("b"),
            unaligned_buffer("bias"),
            RESULT_BUFFER,
        )
        bias = Argument("i32", -1 if self.bias_stride is None else self.bias_stride)
        fixed, programs = (*self._geometry(), bias, Constant(form)), count_tiles(self.problem, form)
        return Launch(
            self.plan.name, kernels.dotwise_depthwise_images, programs, buffers, fixed, warps=WARPS, stages=1
        )

    def _weight(self, sums: tuple[str, Argument]) -> Launch:
        """Return the launch of wgrad, which writes its `sums` to the result or to the partial sums."""
        problem, variant, form = self.problem, self.variant, self._form
        buffers = float_buffer("a", variant.read_in_vectors), float_buffer("b", variant.held_in_vectors), sums
        kernel, fixed = kernels.dotwise_depthwise_weight, (*self._geometry(), Argument("i32", self._depth))
        if form.filters:
            kernel, groups = kernels.dotwise_direct_weight, problem.window.groups
            filters = Argument("i32", problem.weight.shape[0] // groups, VECTOR_FLOATS if variant[1] else 1)
            fixed += (_strides(problem.weight, vectors=False), Argument("i32", groups), filters)
        programs = self._slices * count_tiles(problem, form)
        return Launch(self.plan.name, kernel, programs, buffers, (*fixed, Constant(form)), WARPS, STAGES)

    def _reduce(self, size: int) -> Launch:
        programs, fixed = ceil(size / kernels.REDUCED_VALUES.value), int_arguments(self._slices, size)
        return Launch(
            REDUCE_KERNEL,
            kernels.dotwise_direct_reduce,
            programs,
            (PARTIAL_SUMS_BUFFER, RESULT_BUFFER),
            fixed,
            warps=4,
            stages=1,
        )

    def _geometry(self) -> tuple:
        """Return the strides of the read and the held tensor, and the window."""
        (read, held), variant, weight = self._read_and_held, self.variant, self.problem.weight
        stride, padding, dilation, groups = self.problem.window
        sign, divisor = -1 if self.problem.kind is Pass.DGRAD else 1, VECTOR_FLOATS if any(variant[:2]) else 1
        step = Argument("i32", sign * dilation[-1] * read.strides[-1], VECTOR_FLOATS if variant[0] else 1)
        window = kernels.Window(
            Argument("i32", prod(held.shape) // held.shape[1]),
            Argument("i32", weight.shape[1]) if self.plan.form.filters else Argument("i32", groups, divisor),
            make_divisors(*held.shape[2:]),
            int_arguments(*read.shape[2:]),
            make_divisors(*weight.shape[2:]),
            Argument("i32", prod(weight.shape[2:-1])),
            int_arguments(*(each if sign > 0 else 1 for each in stride)),
            int_arguments(*(-sign * each for each in padding)),
            int_arguments(*(sign * each for each in dilation)),
            Constant(sign) if variant.adjacent_taps else step,
        )
        return _strides(read, variant[0]), _strides(held, variant[1]), window

    @property
    def _read_and_held(self) -> tuple[Strided, Strided]:
        """The tensor that the taps read, and the one of which a program holds a tile."""
        _, _, input, output, _ = self.problem
        return (output, input) if self.problem.kind is Pass.DGRAD else (input, output)

    @cached_property
    def _depth(self) -> int:
        """The number of pixels in a slice of wgrad."""
        return round_up(ceil(self.problem.k / self.plan.slices), self.plan.form.rows)

    @cached_property
    def _slices(self) -> int:
        return ceil(self.problem.k / self._depth)


def _has_vectors(x: Strided) -> bool:
    """Return whether a tensor has its channels last, in aligned fours."""
    others = x.shape[1], x.strides[0], *x.strides[2:]
    return x.aligned and x.strides[1] == 1 and not any(each % VECTOR_FLOATS for each in others)


def _strides(x: Strided, vectors: bool) -> kernels.Strides:
    """Return a tensor's strides as a kernel's arguments. With `vectors`, they are declared multiples of 4."""
    image, channel, *axes = (Argument("i32", each, VECTOR_FLOATS if vectors else 1) for each in x.strides)
    return kernels.Strides(image, Constant(1) if vectors else channel, tuple(axes))
