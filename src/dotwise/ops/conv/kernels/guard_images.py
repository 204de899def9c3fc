"""The guard of fprop and dgrad: the product's test, between each window and each filter.

fprop is the forward pass, and dgrad the input's gradient. A **tap** is one position of the filter. With a
stride, dgrad's pixels fall into **phases** by the taps that reach them, and a tap's `total` is the number of
taps in its phase. `Memory` holds a tensor's sizes and strides, and a `Tiling` describes the pass's tiles.

A value is **faint** if it is so small beside its scale that its float16 pieces lose bits, which costs a
scaled sum at most the scheme's `loss`. A window or a filter is **unusual** if it is huge, has faint values or
has a single term, and the split then raises a flag. Trained layers nearly always hold some faint values, so
the guard first screens the stored results in large blocks, by a quick test. Only where that fails does it
apply the exact one, and sum tiles again in float64. Blocks are filters by windows, so that a warp's lanes
read neighbouring pixels.

The split has left these statistics in each operand's `Region`:

- The largest magnitudes start at `amaxes`. Each gives a row's shift, the exponent of its scale. A row with a
  shift under `LEAST_SAFE_SHIFT` may overflow.
- A row's `term` is `NO_TERM` if it has no nonzero value, at least 0 if it has one, and -1 if it has more.
- `UNKNOWN_WEIGHT` marks a row whose magnitudes have not been added up.

An element that reaches `NEAR_OVERFLOW` is recomputed, so that no rounding of ours decides what overflows.
`load_flat` loads a tile with a warp's lanes along its last axis.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.ops.conv.kernels.addressing import (
    TAP_FIELDS,
    Memory,
    Region,
    Tiling,
    divide,
    find_image_tile,
    load_flat,
    load_tap,
    locate,
    locate_outputs,
    scale_cell,
)
from dotwise.ops.conv.kernels.storing import load_bias, load_shift
from dotwise.split.addressing import grid_dependency_wait
from dotwise.split.guard import NEAR_OVERFLOW, allowed_share, is_sound
from dotwise.split.pieces import power_of_two, shift_for
from dotwise.split.statistics import (
    LEAST_SAFE_SHIFT,
    NO_TERM,
    UNKNOWN_WEIGHT,
    RowStatistics,
    any_unusual,
    is_unusual,
    summarise_rows,
)

BAND_WINDOWS, SCREENED_FILTERS = tl.constexpr(512), tl.constexpr(16)
"""The windows that a program takes at a time, and the filters that it screens them against at a time."""
TILE_SIDE, DEPTH = tl.constexpr(64), tl.constexpr(16)
"""The windows and filters in a tile that is summed again, and the channels that it takes at a time."""
TAPS = tl.constexpr(8)
"""The taps whose counts are loaded at a time."""


class Windows(NamedTuple):
    """A row of windows. A window is the part of the first operand that one output pixel sums over."""

    image: Any
    cell: Any
    """The window's place in its image, along each axis."""
    offset: Any
    """The offset of the window's pixel in the result."""
    inside: Any
    """Whether the result has that pixel."""
    statistics: Any
    """The `RowStatistics` of the window's values."""


@triton.jit
def open_windows(
    statistics: tl.tensor,
    taps: tl.tensor,
    out: Memory,
    region: Region,
    tiling: Tiling,
    place: tl.tuple,
    numbers: tl.tensor,
) -> Windows:
    """Locate windows, and add up the counts of faint values and of terms that the split left for each pixel.

    `place` is their group and phase, and `taps` is that phase's part of the table of taps.
    """
    group, phase = place
    image, cell, offset, inside = locate_outputs(out, tiling, group, phase, numbers)
    counts = statistics + region.counts + 2 * group * region.group_counts
    total = load_tap(taps, place=0).total
    shift = load_shift(statistics, region, group * out.number + image, inside)
    faint, terms = 0 * numbers, 0 * numbers
    for first in tl.range(0, total, TAPS, num_stages=1):
        places = first + tl.arange(0, TAPS)[:, None]
        # The first field of a tap is the distance from a window's cell to the cell that the tap meets.
        cells = numbers + tl.load(taps + places * TAP_FIELDS, places < total, 0)
        met = inside & (places < total)
        faint += tl.sum(load_flat(counts + 2 * cells, met), 0, keep_dims=True)
        terms += tl.sum(load_flat(counts + 2 * cells + 1, met), 0, keep_dims=True)
    summary = summarise_rows(shift, faint, empty=terms == 0, single=terms == 1, weight=UNKNOWN_WEIGHT)
    return Windows(image, cell, offset, inside, summary)


@triton.jit
def of_filters(statistics: tl.tensor, region: Region, index: tl.tensor, mask: tl.tensor) -> RowStatistics:
    """Load the scales and the counts that the split has left for these filters."""
    counts = statistics + region.counts + 2 * index
    faint, terms = tl.load(counts, mask, 0), tl.load(counts + 1, mask, 0)
    shift = load_shift(statistics, region, index, mask)
    return summarise_rows(shift, faint, empty=terms == 0, single=terms == 1, weight=UNKNOWN_WEIGHT)


@triton.jit
def least_sum(x: RowStatistics, k: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """Return a window's or a filter's share of the scaled size over which a sum surely passes `is_sound`."""
    # It is doubled, so that no rounding here matters.
    least = x.faint.to(tl.float32) * (2 * SCHEME.loss / allowed_share(k))
    least = tl.where((x.shift < LEAST_SAFE_SHIFT) | (x.term >= 0), float("inf"), least)
    return tl.where(x.term == NO_TERM, float("-inf"), least)


@triton.jit
def screen(
    buffers: tl.tuple,
    out: Memory,
    region: Region,
    group: tl.tensor,
    band: Windows,
    span: tl.tuple,
    k: tl.tensor,
    SCHEME: tl.constexpr,
) -> tl.tensor:
    """Return 1 for each window that may have a spoiled sum with any filter in the `span`, and otherwise 0.

    It takes every filter to be as faint as the faintest, which leaves few instructions for each element.
    """
    result, bias, statistics = buffers
    start, end = span
    worst = tl.zeros((BAND_WINDOWS,), tl.float32)
    for first in tl.range(start, end, BAND_WINDOWS, num_stages=1):
        own = first + tl.arange(0, BAND_WINDOWS)
        y = of_filters(statistics, region, group * out.channels + own, own < end)
        worst = tl.maximum(worst, least_sum(y, k, SCHEME))
    of_span = tl.max(worst)
    doubted = band.inside & (is_unusual(band.statistics) | (tl.full((1, 1), of_span, tl.float32) > 0))
    least = (least_sum(band.statistics, k, SCHEME) + of_span) * power_of_two(-band.statistics.shift)
    failing = 0 * band.image
    for first in tl.range(
        start, tl.where(tl.max(doubted.to(tl.int32)) > 0, end, 0), SCREENED_FILTERS, num_stages=1
    ):
        filters = tl.minimum(first + tl.arange(0, SCREENED_FILTERS)[:, None], end - 1)
        amax = tl.load(statistics + region.amaxes + group * out.channels + filters)
        stored = result + band.offset + filters.to(tl.int64) * out.channel_stride
        sums = load_flat(stored, tl.broadcast_to(doubted, stored.shape)) - load_bias(
            bias, out, group, filters
        )
        # A filter of zeros passes with any finite sum.
        size = tl.fma(tl.abs(sums), power_of_two(shift_for(amax)), tl.where(amax == 0, float("inf"), 0.0))
        passes = (size > least) & (tl.abs(sums) < NEAR_OVERFLOW)
        failing |= tl.max((~passes).to(tl.int32), 0, keep_dims=True)
    return tl.where(doubted, failing, 0)


@triton.jit
def find_spoiled(
    buffers: tl.tuple,
    out: Memory,
    region: Region,
    group: tl.tensor,
    windows: Windows,
    filters: tl.tensor,
    k: tl.tensor,
    SCHEME: tl.constexpr,
) -> tl.tuple:
    """Return pointers to these windows' results for a column of filters, the bias, and which to redo.

    A sum of one term is redone too, which makes it float32's.
    """
    result, bias, statistics = buffers
    present = filters < out.channels
    x, y = windows.statistics, of_filters(statistics, region, group * out.channels + filters, present)
    stored = result + windows.offset + filters.to(tl.int64) * out.channel_stride
    added, exists = load_bias(bias, out, group, filters), windows.inside & present
    sound = is_sound(load_flat(stored, exists) - added, x, y, k, SCHEME)
    single = (tl.minimum(x.term, y.term) >= -1) & (tl.maximum(x.term, y.term) >= 0)
    return stored, added, exists & (single | ~sound)


@triton.jit
def sum_windows(
    operands: tl.tuple,
    memories: tl.tuple,
    taps: tl.tensor,
    group: tl.tensor,
    windows: Windows,
    filters: tl.tensor,
    strides: tl.tuple,
    is_dgrad: tl.tensor,
) -> tl.tensor:
    """Sum a tile of filters by windows in float64.

    Padding is zeros, which turn a filter's Inf into NaN. Dgrad has no such terms.
    """
    a, b = operands
    a_memory, b_memory = memories
    weights = b + group.to(tl.int64) * b_memory.group_stride + filters.to(tl.int64) * b_memory.image_stride
    total = tl.zeros((TILE_SIDE, TILE_SIDE), tl.float64)
    for place in range(load_tap(taps, place=0).total):
        tap = load_tap(taps, place)
        pixel = scale_cell(windows.cell, strides, (tap.z, tap.y, tap.x))
        offset, inside = locate(a_memory, group, windows.image, pixel)
        more = total
        for first in range(0, a_memory.channels, DEPTH):
            channels = first + tl.arange(0, DEPTH).to(tl.int64)
            there = channels < a_memory.channels
            x = load_flat(a + offset + channels[:, None] * a_memory.channel_stride, inside & there[:, None])
            y = load_flat(
                weights + tap.offset + channels[None, :] * b_memory.channel_stride,
                there[None, :] & (filters < b_memory.number),
            )
            more = tl_dot(y.to(tl.float64), x.to(tl.float64), "ieee", more)
        total = tl.where(inside | (is_dgrad == 0), more, total)
    return total


@triton.jit
def dotwise_conv_guard_images(
    a: tl.tensor,
    b: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    bias_stride: tl.tensor,
    a_memory: Memory,
    b_memory: Memory,
    out: Memory,
    regions: tl.tuple,
    tiling: Tiling,
    strides: tl.tuple,
    is_dgrad: tl.tensor,
    k: tl.tensor,
    span: tl.tensor,
    tiles: tl.tensor,
    SCHEME: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Check `BAND_WINDOWS` windows by `span` filters at a time, unless the split raised no flag."""
    if PDL:
        grid_dependency_wait()
    # The first two statistics are the flags of the images and of the filters.
    odd_filters, buffers = tl.load(statistics + 1) != 0, (result, (bias, bias_stride), statistics)
    if (tl.load(statistics) != 0) | odd_filters:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
            group, phase, down, across = find_image_tile(tl.cast(tile, tl.int32), tiling)
            numbers = down * BAND_WINDOWS + tl.arange(0, BAND_WINDOWS)[None, :]
            taps = table + phase * tiling.taps * TAP_FIELDS
            band = open_windows(statistics, taps, out, regions[0], tiling, (group, phase), numbers)
            # One filter may spoil all its sums, so a program's tiles must not all hold the same filters.
            turn = (tl.cast(tile, tl.int32) - across) // tl.num_programs(0)
            across = divide(across + turn, tiling.across).remainder
            start, end = across * span, tl.minimum((across + 1) * span, out.channels)
            # With a stride, dgrad has phases without any tap.
            if any_unusual(band.statistics) | (odd_filters & (load_tap(taps, place=0).total > 0)):
                failing = screen(buffers, out, regions[1], group, band, (start, end), k, SCHEME)
            else:
                failing = 0 * numbers
            queue = tl.where(failing > 0, numbers // TILE_SIDE, -1)
            part = tl.max(queue)
            while part >= 0:
                own = part * TILE_SIDE + tl.arange(0, TILE_SIDE)[None, :]
                windows = open_windows(statistics, taps, out, regions[0], tiling, (group, phase), own)
                for left in tl.range(start, end, TILE_SIDE, num_stages=1):
                    filters = left + tl.arange(0, TILE_SIDE)[:, None]
                    stored, added, spoiled = find_spoiled(
                        buffers, out, regions[1], group, windows, filters, k, SCHEME
                    )
                    if tl.max(spoiled.to(tl.int32)) > 0:
                        total = sum_windows(
                            (a, b), (a_memory, b_memory), taps, group, windows, filters, strides, is_dgrad
                        )
                        tl.store(stored, total.to(tl.float32) + added, spoiled)
                part = tl.max(tl.where(queue < part, queue, -1))
