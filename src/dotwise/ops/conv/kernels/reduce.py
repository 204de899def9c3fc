"""The last pass of a weight's gradient: adds its slices in a fixed order, into the weight's own layout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.conv.kernels.addressing import REDONE, divide
from dotwise.split.addressing import wait_for_earlier_launch


class Order(NamedTuple):
    """A filter's two dimensions as the result holds them, and their strides among the partial sums."""

    filter: Any
    inner: Any
    """Both are divisors: the elements of a filter, and of its inner dimension."""
    filter_stride: Any
    outer_stride: Any
    inner_stride: Any
    slice_stride: Any


@triton.jit
def dotwise_conv_reduce(
    partials: tl.tensor,
    result: tl.tensor,
    statistics: tl.tensor,
    order: Order,
    slices: tl.tensor,
    size: tl.tensor,
    again: tl.tensor,
    SLICES: tl.constexpr,
    ELEMENTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """When it runs `again`, after the guard, it ends at once unless that has redone a sum."""
    if EARLY:
        wait_for_earlier_launch()
    if tl.load(statistics + REDONE) >= again:
        for block in range(tl.program_id(0), tl.cdiv(size, ELEMENTS), tl.num_programs(0)):
            elements = block * ELEMENTS + tl.arange(0, ELEMENTS)
            filters, rest = divide(elements, order.filter)
            outer, inner = divide(rest, order.inner)
            offsets = filters.to(tl.int64) * order.filter_stride + (
                outer * order.outer_stride + inner * order.inner_stride
            )
            total = tl.zeros((SLICES, ELEMENTS), tl.float64)
            for first in range(0, slices, SLICES):
                parts = first + tl.arange(0, SLICES)[:, None]
                inside = (parts < slices) & (elements < size)[None, :]
                total += tl.load(
                    partials + parts.to(tl.int64) * order.slice_stride + offsets[None, :], inside, 0.0
                ).to(tl.float64)
            tl.store(result + elements, tl.sum(total, 0).to(tl.float32), elements < size)
