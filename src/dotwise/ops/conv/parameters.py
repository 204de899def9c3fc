"""The buffers and numbers that any kernel of a convolution takes, as the arguments of a launch.

`Images` describes a tensor as images in groups of channels. `one_step` lets a function be part of the
recorded formula from which a new shape gets its sizes.
"""

from math import prod
from typing import Literal

import torch

from dotwise.ops.conv.kernels.addressing import Divisor
from dotwise.ops.conv.problem import Images, Problem
from dotwise.runtime.launch import Argument, Launch, float_buffer
from dotwise.runtime.pipeline import Launches
from dotwise.runtime.symbolic import one_step
from dotwise.split.operand import VECTOR_FLOATS

PARTIAL_SUMS_BUFFER = float_buffer("partial sums")
RESULT_BUFFER = float_buffer("result")

Reading = Literal["vectors", "along", "across"]
"""How a kernel reads a tensor: along its channels, in vectors or value by value, or else across them."""


def launches_of_pass(problem: Problem, steps: list[Launch], scratch: dict) -> Launches:
    """Describe the launches of a pass, which reads two operands and a bias and writes one result."""
    _, _, result = problem.tensors
    return Launches(
        tuple(steps),
        inputs=("a", "b", "bias"),
        numbers=(),
        outputs={RESULT_BUFFER[0]: ((prod(result.shape),), torch.float32)},
        scratch=scratch,
        layouts=((result.shape, result.strides),),
    )


def reading_of(x: Images) -> Reading:
    """Return how a kernel loads these images: in aligned vectors of channels, along them, or across them."""
    steps = [(x.number, x.image_stride), *zip(x.sizes, x.strides, strict=True)]
    used = [stride for size, stride in steps if size > 1]
    if (
        x.channel_stride == 1
        and x.aligned
        and not any(each % VECTOR_FLOATS for each in (x.channels, x.group_stride, *used))
    ):
        return "vectors"
    return "along" if x.channel_stride < min(used, default=2) else "across"


def unaligned_buffer(name: str) -> tuple[str, Argument]:
    """Declare a float32 buffer of that name, which need not be aligned."""
    return float_buffer(name, aligned=False)


def long_integers(*values: int) -> tuple[Argument, ...]:
    return tuple(Argument("i64", each) for each in values)


def make_divisors(*values: int) -> tuple[Divisor, ...]:
    """Make divisors. The factor is 2^shift / value, rounded up, which is exact for any dividend under
    2^31."""
    return tuple(
        Divisor(Argument("i32", value), Argument("i64", _factor(value)), Argument("i32", _shift(value)))
        for value in values
    )


@one_step
def _shift(divisor: int) -> int:
    return 31 + (divisor - 1).bit_length()


@one_step
def _factor(divisor: int) -> int:
    return -(-(1 << 31 + (divisor - 1).bit_length()) // divisor)
