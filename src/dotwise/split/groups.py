"""Addressing for a grouped product, whose matrices are runs of one operand's rows, or runs of K.

The tensor `ends` holds the end of each group, and only the device reads it. `GROUPED` is "rows", "k", or ""
for a plain product, which has no `ends`.

Group g gets the places from `start // unit + g` on, where a place is a row of tiles, or a unit of columns
among the pieces. That leaves room for every group without a running sum of their padded sizes.

The records are those of a plain product. A `View` holds an operand's sizes and strides, an `Extent` the sizes
that both operands share, and an `Output` the layout of the result. A `Panel` is the rows of an operand that
one program reads, and a `Region` is the operand's place among the pieces. `extent.batch[0]` is the number of
groups. `place_in_bands` gives a tile's row and column, and `slice_depth` a plain product's share of K.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.split.addressing import Extent, Panel, Region, View, open_panel, row_offset, slice_depth
from dotwise.split.output import Output, find_tile, place_in_bands

GROUP_UNIT = tl.constexpr(128)
"""The pieces of a run of K are padded with zeros to a multiple of this, the most that a stage holds."""
LEAST_DEPTH = tl.constexpr(64)
"""Pieces would break float32's bound on a shorter run of K, so the guard computes it in float64."""


class Work(NamedTuple):
    """A tile of the result, and the part of K that it sums over."""

    matrix: Any
    row: Any
    column: Any
    end: Any
    """The row at which the tile's matrix ends."""
    piece_k: Any
    """The column of the pieces at which the sums start."""
    depth: Any
    """The number of values of K that the tile sums over."""


@triton.jit
def find_start(ends: tl.tensor, group: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return where a group starts. It lies inside the operand, whatever `ends` holds."""
    return tl.minimum(tl.maximum(tl.load(ends + group - 1, mask=group > 0, other=0), 0), total)


@triton.jit
def find_run(ends: tl.tensor, group: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Return a group's start and its length."""
    start = find_start(ends, group, total)
    return start, tl.maximum(find_start(ends, group + 1, total) - start, 0)


@triton.jit
def find_sums(extent: Extent, ends: tl.tensor, matrix: tl.tensor, GROUPED: tl.constexpr) -> tl.tuple:
    """Return the column of the pieces at which a matrix's sums start, and their depth."""
    if GROUPED == "k":
        start, depth = find_run(ends, matrix, extent.k)
        piece_k = (start // GROUP_UNIT + matrix) * GROUP_UNIT
    else:
        piece_k, depth = 0, slice_depth(extent, matrix)
    return piece_k, depth


@triton.jit
def find_work(
    index: tl.tensor,
    out: Output,
    extent: Extent,
    ends: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    GROUPED: tl.constexpr,
) -> Work:
    """Return the tile with that index. A spare tile, which no group needs, has no rows and zero depth."""
    if GROUPED == "rows":
        groups, across = extent.batch[0], (out.columns + (TILE_N - 1)) // TILE_N
        place, column = place_in_bands(index, out.rows // TILE_M + groups, across)
        group, beyond = groups * 0, groups
        while beyond - group > 1:
            middle = (group + beyond) // 2
            if find_start(ends, middle, out.rows) // TILE_M + middle <= place:
                group = middle
            else:
                beyond = middle
        start, length = find_run(ends, group, out.rows)
        skipped = tl.minimum((place - start // TILE_M - group) * TILE_M, length)
        depth = extent.k * (skipped < length).to(tl.int32)
        work = Work(group, start + skipped, column * TILE_N, start + length, group * 0, depth)
    else:
        matrix, row, column = find_tile(index, out, TILE_M, TILE_N)
        piece_k, depth = find_sums(extent, ends, matrix, GROUPED)
        work = Work(matrix, row, column, out.rows, piece_k, depth)
    return work


@triton.jit
def find_piece_row(
    region: Region, extent: Extent, matrix: tl.tensor, row: tl.tensor, GROUPED: tl.constexpr
) -> tl.tensor:
    """Return a row's place among the pieces. Runs of K lie side by side, each with its own statistics."""
    if GROUPED == "k":
        offset = region.first // extent.batch[0] + row
    else:
        offset = row_offset(region, extent, matrix, row)
    return offset


@triton.jit
def open_rows(
    x: tl.tensor,
    view: View,
    extent: Extent,
    ends: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    GROUPED: tl.constexpr,
) -> Panel:
    """Return an operand's rows from `row` on, limited to the group's run of rows or of K."""
    panel = open_panel(x, view, extent, matrix, row)
    if GROUPED == "k":
        start, depth = find_run(ends, matrix, extent.k)
        base = panel.base + start.to(tl.int64) * panel.k_stride
        panel = Panel(base, panel.rows, depth, panel.row_stride, panel.k_stride)
    elif GROUPED == "rows":
        panel = Panel(panel.base, end - row, panel.depth, panel.row_stride, panel.k_stride)
    return panel
