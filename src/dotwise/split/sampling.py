"""Sampling: the first programs of the split pass each try the guard's test on one element of the result.

The test, `is_sound`, says whether an element is within its bound despite the bits that the split has lost. It
is tried at a few places of the result, a few neighbours at each. If it fails nearly everywhere, the product
kernel does nothing, and the guard recomputes every tile. A wrong guess costs only time, and the same operands
always get the same one.

A `View` holds an operand's sizes and strides, and an `Extent` the sizes that both operands share. A value's
rank orders magnitudes, with zero last, and a row's `term` is negative unless it has a single nonzero value.
`RunningStatistics` holds each row's largest and least magnitude so far, and their sum.
"""

import triton
import triton.language as tl

from dotwise.split.addressing import Extent, View, load_block, open_panel
from dotwise.split.guard import is_sound
from dotwise.split.running import RunningStatistics, close_running, magnitude_rank
from dotwise.split.statistics import SAMPLE_COUNT, SAMPLE_PLACES

# A few failing elements in a hundred get a whole tile recomputed, so a place fails if any of its samples
# does.
SAMPLES_PER_PLACE = tl.constexpr(SAMPLE_COUNT.value // SAMPLE_PLACES.value)
# With fewer failing places than this, the product saves more recomputing than it costs.
MOST_PLACES = tl.constexpr(SAMPLE_PLACES.value * 3 // 4)
DEPTH = tl.constexpr(1024)
"""The values of K that a sample reads at a time."""


@triton.jit
def see(seen: RunningStatistics, values: tl.tensor) -> RunningStatistics:
    """Add a block of values to the running statistics of its rows."""
    sizes = tl.abs(values)
    amax = tl.maximum(seen.amax, tl.max(sizes, 1))
    least = tl.minimum(seen.least, tl.min(magnitude_rank(values), 1))
    return RunningStatistics(amax, least, seen.total + tl.sum(sizes, 1))


@triton.jit
def spread(place: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return the middle of one of `SAMPLE_PLACES` equal parts of `count`."""
    return ((place % SAMPLE_PLACES * 2 + 1).to(tl.int64) * count // (2 * SAMPLE_PLACES)).to(tl.int32)


@triton.jit
def sample(
    number: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    flags: tl.tensor,
    x_view: View,
    y_view: View,
    extent: Extent,
    SCHEME: tl.constexpr,
) -> None:
    """Compute one sampled element in float32, and record whether the guard would recompute it."""
    place, member, matrices = number % SAMPLE_PLACES, number // SAMPLE_PLACES, 1
    for axis in tl.static_range(len(extent.batch)):
        matrices *= extent.batch[axis]
    # Each part of the rows and of the columns has one place, and none lies on the diagonal.
    matrix = spread(place, matrices)
    row = spread(7 * place, x_view.rows)
    column = spread(11 * place + 5, y_view.rows)
    a = open_panel(x, x_view, extent, matrix, (row + member) % x_view.rows)
    b = open_panel(y, y_view, extent, matrix, (column + member) % y_view.rows)
    product = tl.zeros((1,), tl.float32)
    a_seen = RunningStatistics(product, magnitude_rank(product), product)
    b_seen = RunningStatistics(product, magnitude_rank(product), product)
    for k in tl.range(0, a.depth, DEPTH, num_stages=1):
        u, v = load_block(a, k, ROWS=1, DEPTH=DEPTH), load_block(b, k, ROWS=1, DEPTH=DEPTH)
        a_seen, b_seen, product = see(a_seen, u), see(b_seen, v), product + tl.sum(u * v, 1)
    a_row, b_row = close_running(a_seen, a.depth, SCHEME), close_running(b_seen, a.depth, SCHEME)
    spoiled = ~is_sound(product, a_row, b_row, a.depth, SCHEME) & (tl.maximum(a_row.term, b_row.term) < 0)
    tl.store(flags + 1 + number + tl.arange(0, 1), spoiled.to(tl.int32))


@triton.jit
def most_samples_fail(flags: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Return whether most sampled places have failed the guard's test. `places` numbers them all."""
    bad = tl.load(flags + 1 + places)
    for member in tl.static_range(1, SAMPLES_PER_PLACE):
        bad |= tl.load(flags + 1 + places + member * SAMPLE_PLACES)
    # The guard also asks where nothing was sampled, and the flags then hold anything.
    return tl.sum(bad & 1, 0) >= MOST_PLACES
