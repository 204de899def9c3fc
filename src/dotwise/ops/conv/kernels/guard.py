"""The guard of convolutions: the product's test, with a window as the row and a filter as the column.

Each kernel ends at once unless the split has raised a flag. What fails the test is summed again in float64.
"""

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.ops.conv.kernels.addressing import (
    REDONE,
    TAP_FIELDS,
    Memory,
    Region,
    Slicing,
    Tiling,
    divide,
    find_image_tile,
    find_weight_tile,
    load_tap,
    locate,
    locate_outputs,
    scaled,
    unravel,
)
from dotwise.ops.conv.kernels.storing import load_bias, load_shift, locate_partials
from dotwise.split.addressing import grid_dependency_wait
from dotwise.split.guard import is_sound
from dotwise.split.statistics import UNWEIGHED, RowStatistics, any_unusual, summarise

SIDE = tl.constexpr(64)
DEPTH = tl.constexpr(16)
TAPS = tl.constexpr(16)


@triton.jit
def of_filters(statistics: tl.tensor, region: Region, index: tl.tensor, mask: tl.tensor) -> RowStatistics:
    counts = statistics + region.counts + 2 * index
    faint, terms = tl.load(counts, mask, 0), tl.load(counts + 1, mask, 0)
    return summarise(load_shift(statistics, region, index, mask), faint, terms == 0, terms == 1, UNWEIGHED)


@triton.jit
def of_channels(statistics: tl.tensor, region: Region, index: tl.tensor, mask: tl.tensor) -> RowStatistics:
    """Load the statistics of channels. Their terms are not counted, so none is known to have a single one."""
    faint = tl.load(statistics + region.counts + 2 * index, mask, 0)
    empty = (tl.load(statistics + region.amaxes + index, mask, 0) == 0) & (faint == 0)
    return summarise(load_shift(statistics, region, index, mask), faint, empty, faint < 0, UNWEIGHED)


@triton.jit
def count_windows(counts: tl.tensor, taps: tl.tensor, rows: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Count the faint values and the terms in each of these windows. `taps` is their phase of the table."""
    total = load_tap(taps, 0).total
    faint, terms = tl.zeros((SIDE, TAPS), tl.int32), tl.zeros((SIDE, TAPS), tl.int32)
    for first in tl.range(0, total, TAPS, num_stages=1):
        places = first + tl.arange(0, TAPS)[None, :]
        cells = rows + tl.load(taps + places * TAP_FIELDS, places < total, 0)
        faint += tl.load(counts + 2 * cells, inside & (places < total), 0)
        terms += tl.load(counts + 2 * cells + 1, inside & (places < total), 0)
    return tl.sum(faint, 1, keep_dims=True), tl.sum(terms, 1, keep_dims=True)


@triton.jit
def sum_windows(
    a: tl.tensor,
    filters: tl.tensor,
    taps: tl.tensor,
    a_memory: Memory,
    b_memory: Memory,
    windows: tl.tuple,
    present: tl.tensor,
    is_dgrad: tl.tensor,
) -> tl.tensor:
    """Sum these windows in float64.

    Padding is zeros, which turn a filter's Inf into NaN. Dgrad has no such terms.
    """
    group, image, cell, strides = windows
    total = tl.zeros((SIDE, SIDE), tl.float64)
    for place in range(load_tap(taps, 0).total):
        tap = load_tap(taps, place)
        offset, inside = locate(a_memory, group, image, scaled(cell, strides, (tap.z, tap.y, tap.x)))
        more = total
        for first in range(0, a_memory.channels, DEPTH):
            channels = first + tl.arange(0, DEPTH).to(tl.int64)
            there = channels < a_memory.channels
            x = tl.load(
                a + offset + channels[None, :] * a_memory.channel_stride, inside & there[None, :], 0.0
            )
            y = tl.load(
                filters + tap.offset + channels[:, None] * b_memory.channel_stride,
                there[:, None] & present,
                0.0,
            )
            more = tl_dot(x.to(tl.float64), y.to(tl.float64), "ieee", more)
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
    """Check tiles of `SIDE` windows by `span` filters.

    A sum of one term is redone too, which makes it float32's.
    """
    if PDL:
        grid_dependency_wait()
    odd_filters = tl.load(statistics + 1) != 0
    if (tl.load(statistics) != 0) | odd_filters:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
            group, phase, down, across = find_image_tile(tl.cast(tile, tl.int32), tiling)
            rows, taps = down * SIDE + tl.arange(0, SIDE)[:, None], table + phase * tiling.taps * TAP_FIELDS
            image, cell, offset, inside = locate_outputs(out, tiling, group, phase, rows)
            counts = statistics + regions[0].counts + 2 * group * regions[0].group_counts
            faint, terms = count_windows(counts, taps, rows, inside)
            shift = load_shift(statistics, regions[0], group * out.number + image, inside)
            x = summarise(shift, faint, terms == 0, terms == 1, UNWEIGHED)
            odd_windows, end = any_unusual(x), tl.minimum((across + 1) * span, out.channels)
            for first in tl.range(
                across * span, tl.where(odd_windows | odd_filters, end, 0), SIDE, num_stages=1
            ):
                columns = first + tl.arange(0, SIDE)[None, :]
                present = columns < out.channels
                y = of_filters(statistics, regions[1], group * out.channels + columns, present)
                if odd_windows | any_unusual(y):
                    stored = result + offset + columns.to(tl.int64) * out.channel_stride
                    added = load_bias((bias, bias_stride), out, group, columns)
                    sound = is_sound(tl.load(stored, inside & present, 0.0) - added, x, y, k, SCHEME)
                    single = (tl.minimum(x.term, y.term) >= -1) & (tl.maximum(x.term, y.term) >= 0)
                    spoiled = inside & present & (single | ~sound)
                    if tl.max(spoiled.to(tl.int32)) > 0:
                        filters = (
                            b
                            + group.to(tl.int64) * b_memory.group_stride
                            + columns.to(tl.int64) * b_memory.image_stride
                        )
                        windows = (group, image, cell, strides)
                        total = sum_windows(a, filters, taps, a_memory, b_memory, windows, present, is_dgrad)
                        tl.store(stored, total.to(tl.float32) + added, spoiled)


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
    """Check wgrad's whole sums, and redo failing ones slice by slice.

    A tile is one unit by `SIDE` filters.
    """
    if PDL:
        grid_dependency_wait()
    if (tl.load(statistics) | tl.load(statistics + 1)) != 0:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
            part, group, unit, across, start, end = find_weight_tile(tl.cast(tile, tl.int32), slicing)
            place, chunk = divide(unit, regions[0].chunks)
            lanes, columns = tl.arange(0, WIDTH)[:, None], across * SIDE + tl.arange(0, SIDE)[None, :]
            channels = (chunk * WIDTH + lanes).to(tl.int64)
            there, present = channels < a_memory.channels, columns < slicing.filters
            x = of_channels(statistics, regions[0], group * regions[0].chunks.value * WIDTH + channels, there)
            y = of_channels(
                statistics, regions[1], group * regions[1].chunks.value * WIDTH + columns, present
            )
            if any_unusual(x) | any_unusual(y):
                tap, filters = load_tap(table, place), columns.to(tl.int64)
                stored = result + group.to(tl.int64) * out.group_stride + tap.offset
                stored += channels * out.channel_stride + filters * out.image_stride
                spoiled = there & present & ~is_sound(tl.load(stored, there & present, 0.0), x, y, k, SCHEME)
                if tl.max(spoiled.to(tl.int32)) > 0:
                    total = tl.zeros((WIDTH, SIDE), tl.float64)
                    for first in range(start, end, DEPTH):
                        image, cell = unravel(first + tl.arange(0, DEPTH), cells)
                        in_output, used = locate(b_memory, group, image, cell)
                        in_input, inside = locate(
                            a_memory, group, image, scaled(cell, strides, (tap.z, tap.y, tap.x))
                        )
                        met = there & (used & inside)[None, :]
                        u = tl.load(a + in_input[None, :] + channels * a_memory.channel_stride, met, 0.0)
                        v = tl.load(
                            b + in_output[:, None] + filters * b_memory.channel_stride,
                            used[:, None] & present,
                            0.0,
                        )
                        total = tl_dot(u.to(tl.float64), v.to(tl.float64), "ieee", total)
                    offsets = locate_partials(slicing, (part, group), unit * WIDTH + lanes, columns, WIDTH)[0]
                    tl.store(partials + offsets, total.to(tl.float32), spoiled)
                    tl.store(statistics + REDONE, 1)
