"""The guard of wgrad: the product's test, with an input channel as the row and a filter as the column.

wgrad is the weight's gradient. It sums over cells, each a pixel or a zero of the padding, in the slices and
tiles that a `Slicing` describes. A tap is one position of the filter, and a chunk is as many channels as one
block holds. A unit of wgrad's rows is one chunk at one tap. `Memory` holds a tensor's sizes and strides.

A value is **faint** if it is so small beside its scale that its float16 pieces lose bits. Only a channel that
is huge or has faint values is unusual, and needs the test, `is_sound`. The split's statistics lie in each
operand's `Region`. The largest magnitudes start at `amaxes`, and each gives a channel's shift, the exponent
of its scale. `UNKNOWN_WEIGHT` marks a row whose magnitudes have not been added up.

What fails the test is summed again in float64, slice by slice, and the statistic `REDONE_FLAG` tells the
reduction to add the slices again. Two sparse channels often never meet, and their sum of zero fails beside a
single faint value. So a tile with few failures is redone element by element. `load_flat` loads a tile with a
warp's lanes along its last axis.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.ops.conv.kernels.addressing import (
    REDONE_FLAG,
    Memory,
    Region,
    Slicing,
    divide,
    find_weight_tile,
    load_flat,
    load_tap,
    locate,
    scale_cell,
    unravel,
)
from dotwise.ops.conv.kernels.storing import load_shift, locate_partials
from dotwise.split.addressing import grid_dependency_wait
from dotwise.split.guard import is_sound
from dotwise.split.statistics import UNKNOWN_WEIGHT, RowStatistics, any_unusual, summarise_rows

TILE_FILTERS = tl.constexpr(64)
"""The filters in a tile."""
FEW = tl.constexpr(64)
"""With up to this many failed elements, redoing each one is faster than redoing the whole tile."""
ELEMENT_DEPTH, TILE_DEPTH = tl.constexpr(1024), tl.constexpr(32)
"""The output pixels that are summed at a time, for one element and for a whole tile."""


class Terms(NamedTuple):
    """The terms of one tap's sums over one slice of the output's pixels."""

    input: Any
    grad: Any
    """The fields `input` and `grad` point at the two operands."""
    group: Any
    tap: Any
    """The tap's offset from the pixel at which a window starts, along each axis."""
    start: Any
    end: Any
    """The slice is the cells from `start` to `end`. A cell is an output pixel, or padding."""


@triton.jit
def of_channels(statistics: tl.tensor, region: Region, index: tl.tensor, mask: tl.tensor) -> RowStatistics:
    """Load the statistics of channels. Their terms are not counted, so none is known to have a single one."""
    faint = tl.load(statistics + region.counts + 2 * index, mask, 0)
    empty = (tl.load(statistics + region.amaxes + index, mask, 0) == 0) & (faint == 0)
    return summarise_rows(
        load_shift(statistics, region, index, mask), faint, empty, faint < 0, UNKNOWN_WEIGHT
    )


@triton.jit
def load_factors(
    terms: Terms, geometry: tl.tuple, numbers: tl.tensor, channels: tl.tensor, filters: tl.tensor
) -> tl.tuple:
    """Load in float64 the input's channels and the gradient's filters at the cells with these numbers."""
    a_memory, b_memory, cells, strides = geometry
    image, cell = unravel(numbers, cells)
    in_output, used = locate(b_memory, terms.group, image, cell)
    in_input, inside = locate(a_memory, terms.group, image, scale_cell(cell, strides, terms.tap))
    used &= numbers < terms.end
    x = terms.input + in_input + channels.to(tl.int64) * a_memory.channel_stride
    y = terms.grad + in_output + filters.to(tl.int64) * b_memory.channel_stride
    return (
        load_flat(x, used & inside & (channels < a_memory.channels)).to(tl.float64),
        load_flat(y, used & (filters < b_memory.channels)).to(tl.float64),
    )


@triton.jit
def sum_tile(terms: Terms, geometry: tl.tuple, channels: tl.tensor, filters: tl.tensor) -> tl.tensor:
    """Return the sums of a column of channels against a column of filters, as channels by filters."""
    total = tl.zeros((channels.shape[0], TILE_FILTERS), tl.float64)
    for first in range(terms.start, terms.end, TILE_DEPTH):
        x, y = load_factors(terms, geometry, first + tl.arange(0, TILE_DEPTH)[None, :], channels, filters)
        total = tl_dot(x, y.T, "ieee", total)
    return total.to(tl.float32)


@triton.jit
def sum_element(terms: Terms, geometry: tl.tuple, channel: tl.tensor, filter: tl.tensor) -> tl.tensor:
    """Recompute one element of a slice of wgrad in float64."""
    total = tl.zeros((ELEMENT_DEPTH,), tl.float64)
    # The interpreter cannot mask a vector by a scalar comparison.
    channels, filters = tl.full(total.shape, channel, tl.int32), tl.full(total.shape, filter, tl.int32)
    for first in tl.range(terms.start, terms.end, ELEMENT_DEPTH, num_stages=1):
        x, y = load_factors(terms, geometry, first + tl.arange(0, ELEMENT_DEPTH), channels, filters)
        total += x * y
    return tl.sum(total).to(tl.float32)


@triton.jit
def dotwise_conv_guard_weight(
    a: tl.tensor,
    b: tl.tensor,
    result: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    a_memory: Memory,
    b_memory: Memory,
    out: Memory,
    regions: tl.tuple,
    slicing: Slicing,
    cells: tl.tuple,
    strides: tl.tuple,
    k: tl.tensor,
    tiles: tl.tensor,
    SCHEME: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Check the whole sums, and replace the partial sums of those that fail.

    A tile is `WIDTH` channels at one tap by `TILE_FILTERS` filters. The kernel ends at once unless the split
    has raised a flag.
    """
    if PDL:
        grid_dependency_wait()
    if (tl.load(statistics) | tl.load(statistics + 1)) != 0:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
            part, group, unit, across, start, end = find_weight_tile(tl.cast(tile, tl.int32), slicing)
            place, chunk = divide(unit, regions[0].chunks)
            lanes = tl.arange(0, WIDTH)[:, None]
            columns = across * TILE_FILTERS + tl.arange(0, TILE_FILTERS)[None, :]
            channels = (chunk * WIDTH + lanes).to(tl.int64)
            there, present = channels < a_memory.channels, columns < slicing.filters
            x = of_channels(statistics, regions[0], group * regions[0].chunks.value * WIDTH + channels, there)
            y = of_channels(
                statistics, regions[1], group * regions[1].chunks.value * WIDTH + columns, present
            )
            if any_unusual(x) | any_unusual(y):
                tap = load_tap(table, place)
                stored = result + group.to(tl.int64) * out.group_stride + tap.offset
                stored += channels * out.channel_stride + columns.to(tl.int64) * out.image_stride
                spoiled = there & present & ~is_sound(tl.load(stored, there & present, 0.0), x, y, k, SCHEME)
                count = tl.sum(spoiled.to(tl.int32))
                if count > 0:
                    terms = Terms(a, b, group, (tap.z, tap.y, tap.x), start, end)
                    geometry = a_memory, b_memory, cells, strides
                    if count > FEW:
                        total = sum_tile(
                            terms,
                            geometry,
                            channels,
                            across * TILE_FILTERS + tl.arange(0, TILE_FILTERS)[:, None],
                        )
                    else:
                        total = tl.zeros((WIDTH, TILE_FILTERS), tl.float32)
                        queue = tl.where(spoiled, lanes * TILE_FILTERS + columns % TILE_FILTERS, -1)
                        for _ in range(count):
                            last = tl.max(queue)
                            channel = chunk * WIDTH + last // TILE_FILTERS
                            filter = across * TILE_FILTERS + last % TILE_FILTERS
                            total = tl.where(
                                queue == last, sum_element(terms, geometry, channel, filter), total
                            )
                            queue = tl.where(queue == last, -1, queue)
                    offsets = locate_partials(slicing, (part, group), unit * WIDTH + lanes, columns, WIDTH)[0]
                    tl.store(partials + offsets, total, spoiled)
                    tl.store(statistics + REDONE_FLAG, 1)
