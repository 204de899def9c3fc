"""The last pass of a weight's gradient: add its slices in a fixed order, into the weight's own layout.

A slice is the sum over a part of the pixels, and a tap is one position of the filter. The flag `REDONE_FLAG`
says that the guard has replaced some partial sums.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.conv.kernels.addressing import REDONE_FLAG, divide
from dotwise.split.addressing import grid_dependency_wait

# These give a block of one filter, and how many slices of it are read at a time.
BLOCK_TAPS = tl.constexpr(16)
BLOCK_CHANNELS = tl.constexpr(128)
BLOCK_SLICES = tl.constexpr(4)


class Filters(NamedTuple):
    """The layout of the partial sums, which hold each filter by tap and channel, with `pitch` channels a
    tap."""

    number: Any
    taps: Any
    channels: Any
    pitch: Any
    down: Any
    across: Any
    """A filter's blocks along its channels, and in `down` along its taps. Each is a `Divisor`."""


@triton.jit
def dotwise_conv_reduce(
    partials: tl.tensor,
    result: tl.tensor,
    statistics: tl.tensor,
    filters: Filters,
    slices: tl.tensor,
    again: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add the slices. When this runs `again`, after the guard, it ends at once unless a sum was redone."""
    if PDL:
        grid_dependency_wait()
    if tl.load(statistics + REDONE_FLAG) >= again:
        blocks = filters.number * filters.down.value * filters.across.value
        for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=1):
            rest, across = divide(tl.cast(block, tl.int32), filters.across)
            filter, down = divide(rest, filters.down)
            taps = down * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)[:, None]
            channels = across * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
            total = tl.zeros((BLOCK_TAPS, BLOCK_CHANNELS), tl.float64)
            for first in tl.range(0, slices, BLOCK_SLICES, num_stages=1):
                for each in tl.static_range(BLOCK_SLICES):
                    rows = ((first + each) * filters.number + filter) * filters.taps + taps
                    held = (taps < tl.where(first + each < slices, filters.taps, 0)) & (
                        channels < filters.pitch
                    )
                    total += tl.load(partials + (rows * filters.pitch + channels), held, 0.0).to(tl.float64)
            start = result + filter * filters.taps * filters.channels
            inside = (taps < filters.taps) & (channels < filters.channels)
            if CHANNELS_LAST:
                tl.store(start + (taps * filters.channels + channels), total.to(tl.float32), inside)
            else:
                tl.store(start + (channels * filters.taps + taps), total.to(tl.float32), inside)
