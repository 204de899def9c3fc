"""The product of two operands that the split pass has cut into pieces.

The pieces lie in one matrix, the `Workspace`. Each row has been scaled by a power of two, whose exponent, the
shift, is among the row's statistics. The scale is undone as the tile is stored, and the guard then recomputes
any element that the split may have spoiled. With `SAMPLED`, the split pass has tried the guard's test at a
few places of the result. If most fail, the kernel ends at once and leaves every tile to the guard.

A scheme's `corrections` are its products with a low piece, whose sum is divided by its `low_piece_scale`. If
its `steps` is None, the main product stays on the tensor cores for all of K.

A `View` holds an operand's sizes and strides, an `Extent` the sizes that both operands share, and an `Output`
the layout of the result. `GROUPED` is "rows" or "k" if `ends` cuts that dimension into groups, and is empty
for a plain product.
"""

import triton
import triton.language as tl

from dotwise.ops.gemm.kernels.guard import review_strips
from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import Extent, View, Workspace, row_offset
from dotwise.split.groups import find_piece_row, find_work, open_rows
from dotwise.split.output import Output, open_tile, store_tile
from dotwise.split.pieces import add_corrections, load_pieces, multiply, unscale
from dotwise.split.sampling import most_samples_fail
from dotwise.split.statistics import SAMPLE_PLACES, STATISTICS_FIELDS, any_unusual, load_statistics


@triton.jit(launch_metadata=describe_product)
def dotwise_presplit(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    flags: tl.tensor,
    ends: tl.tensor,
    a_view: View,
    b_view: View,
    regions: tl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    one: tl.tensor,
    SCHEME: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    GUARDED: tl.constexpr,
    SAMPLED: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Compute and store one tile from both operands' pieces. With `GUARDED`, run the guard on it too."""
    tl.static_assert(TILE_M == TILE_N, "one descriptor serves both operands")
    if SAMPLED:
        if most_samples_fail(flags, tl.arange(0, SAMPLE_PLACES)):
            return
    matrix, row, column, end, piece_k, depth = find_work(
        tl.program_id(0), out, extent, ends, TILE_M, TILE_N, GROUPED
    )
    a_offset = row_offset(regions[0], extent, matrix, row)
    b_offset = row_offset(regions[1], extent, matrix, column)
    a_panel = open_rows(a, a_view, extent, ends, matrix, row, end, GROUPED)
    b_panel = open_rows(b, b_view, extent, ends, matrix, column, b_view.rows, GROUPED)
    a_statistics = statistics + a_offset * STATISTICS_FIELDS
    b_statistics = statistics + b_offset * STATISTICS_FIELDS

    a_row = find_piece_row(regions[0], extent, matrix, row, GROUPED)
    b_row = find_piece_row(regions[1], extent, matrix, column, GROUPED)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    corrections = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k in range(0, depth, TILE_K):
        x = load_pieces(pieces, space, a_row, piece_k + k, SCHEME, TILE_M, TILE_K, DESCRIPTORS)
        y = load_pieces(pieces, space, b_row, piece_k + k, SCHEME, TILE_N, TILE_K, DESCRIPTORS)
        if SCHEME.steps is None:
            total = multiply(x[0], y[0], total, SCHEME)
        else:
            # Tensor cores truncate as they add, so the main product restarts from zero in every block. It
            # joins the sum by a rounded addition, which runs while they work on the corrections. Triton would
            # fold a plain sum back into the dot, and a factor of 1.0 that it cannot see stops that.
            block = multiply(x[0], y[0], total=None, SCHEME=SCHEME)
            corrections = add_corrections(x, y, corrections, SCHEME)
            total = tl.fma(block, one, total)
    if len(SCHEME.corrections) > 0:
        total += corrections * (1 / SCHEME.low_piece_scale)

    a_rows = load_statistics(a_statistics, a_panel, tl.arange(0, TILE_M))
    b_rows = load_statistics(b_statistics, b_panel, tl.arange(0, TILE_N))
    out_tile = open_tile(c, (bias, alpha, beta), out, matrix, row, column, end)
    store_tile(out_tile, out, unscale(total, a_rows.shift[:, None], b_rows.shift[None, :]), mask=True)
    if GUARDED:
        if any_unusual(a_rows) | any_unusual(b_rows):
            review_strips(out_tile, out, a_panel, b_panel, a_statistics, b_statistics, SCHEME, TILE_M, TILE_N)
