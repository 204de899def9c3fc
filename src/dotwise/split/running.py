"""Split a row as it is read, when its largest value is not known in advance.

A row is scaled by 2^shift, to just under 2^ROW_TOP. As in an online softmax, the scale follows the largest
value so far, and the sum is rescaled when that changes.

A value is **faint** if it is so small beside the largest of its row that its pieces lose bits. A row's weight
bounds the sum of its scaled magnitudes, and is `UNKNOWN_WEIGHT` if they have not been added up.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.language.rounding import magnitude_bits
from dotwise.split.pieces import ROW_TOP, cut_pieces, power_of_two, shift_for
from dotwise.split.statistics import UNKNOWN_WEIGHT, RowStatistics, summarise_rows


class RunningStatistics(NamedTuple):
    """The magnitudes that each row has shown so far."""

    amax: Any
    """The largest magnitude. It may miss a NaN, which `total` does not."""
    least: Any
    """The `magnitude_rank` of the least magnitude that is not zero."""
    total: Any


@triton.jit
def magnitude_rank(x: tl.tensor) -> tl.tensor:
    """Return unsigned integers that are ordered as |x| is, except that zero wraps around to the end."""
    return x.to(tl.uint32, bitcast=True) * 2 - 1


@triton.jit
def cut_below(x: tl.tensor, amax: tl.tensor, amax_before: tl.tensor, SCHEME: tl.constexpr) -> tl.tuple:
    """Return a block's pieces, and the factor that brings earlier sums to its scale."""
    shift = shift_for(magnitude_bits(amax))
    rescale = tl.maximum(shift - shift_for(magnitude_bits(amax_before)), -126)
    return cut_pieces(x * power_of_two(shift)[:, None], SCHEME), power_of_two(rescale)


@triton.jit
def close_running(running: RunningStatistics, depth: tl.tensor, SCHEME: tl.constexpr) -> RowStatistics:
    """Turn running statistics into a row's final ones.

    A row with any faint value is taken to be full of them.
    """
    least = ((running.least + 1) >> 1).to(tl.float32, bitcast=True)
    amax = tl.where(running.total != running.total, float("inf"), running.amax)
    shift = shift_for(magnitude_bits(amax))
    empty = amax == 0
    faint = ~empty & (least * power_of_two(shift) < SCHEME.faint)
    single = ~empty & (least == amax) & (running.total == amax)
    # The factor makes up for the total's roundings: at most 64 in a block, and one for each block.
    total = (running.total * power_of_two(shift) + depth) * (depth * 2.0**-26 + (1 + 2.0**-16))
    weight = tl.where(faint & (total < 2.0**45), (total * 2.0**-ROW_TOP).to(tl.int32) + 1, UNKNOWN_WEIGHT)
    return summarise_rows(shift, tl.where(faint, depth, 0), empty, single, weight)
