"""The product for skinny shapes, which splits the large operand, A, in registers as it reads it."""

import triton
import triton.language as tl

from dotwise.ops.gemm.kernels.guard import review
from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import Extent, View, Workspace, load_block, open_panel, row_offset
from dotwise.split.output import Output, find_tile, open_tile, store_tile
from dotwise.split.pieces import add_corrections, fetch, multiply, unscale
from dotwise.split.running import RunningStatistics, close_running, cut_below, rank
from dotwise.split.statistics import FIELDS, any_unusual, load_statistics, store_statistics

SEARCH_DEPTH = tl.constexpr(32)


@triton.jit
def start_running(TILE_M: tl.constexpr, TILE_K: tl.constexpr, ACROSS: tl.constexpr) -> RunningStatistics:
    """Start running statistics.

    Only the maximum is needed on the way, so the others stay with each thread.
    """
    zeros = tl.zeros((TILE_M, 8 if ACROSS else TILE_K // 4), tl.float32)
    return RunningStatistics(tl.zeros((TILE_M,), tl.float32), rank(zeros), zeros)


@triton.jit
def split_block(
    x: tl.tensor, before: RunningStatistics, SCHEME: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tuple:
    """Return a block's pieces, the new statistics, and the factor that brings earlier sums to its scale."""
    # A thread loads four neighbours along K, or across rows every eighth value of K.
    OWN: tl.constexpr = 1 if ACROSS else 2
    lanes = tl.reshape(x, (x.shape[0], x.shape[1] // (8 if ACROSS else 4), 8 if ACROSS else 4))
    least = tl.minimum(before.least, tl.min(rank(lanes), OWN))
    total = before.total + tl.sum(tl.abs(lanes), OWN)
    amax = tl.maximum(before.amax, tl.max(tl.abs(x), 1))
    pieces, rescale = cut_below(x, amax, before.amax, SCHEME)
    return pieces, RunningStatistics(amax, least, total), rescale


@triton.jit(launch_metadata=describe_product)
def dotwise_streamed(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    a_view: View,
    b_view: View,
    regions: tl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    SCHEME: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> None:
    matrix, row, column = find_tile(tl.program_id(0), out, TILE_M, TILE_N)
    a_offset = row_offset(regions[0], extent, matrix, row)
    b_offset = row_offset(regions[1], extent, matrix, column)
    a_panel = open_panel(a, a_view, extent, matrix, row)
    b_panel = open_panel(b, b_view, extent, matrix, column)

    running = start_running(TILE_M, TILE_K, a_view.across)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k in range(0, a_panel.depth, TILE_K):
        x, running, rescale = split_block(
            load_block(a_panel, k, TILE_M, TILE_K), running, SCHEME, a_view.across
        )
        y = fetch(pieces, space, b_offset, k, SCHEME, TILE_N, TILE_K, DESCRIPTORS)
        # No registers are left for a second accumulator, so the main product starts from the corrections.
        block = add_corrections(x, y, tl.zeros_like(total), SCHEME) * (1 / SCHEME.lift)
        total = tl.fma(total, rescale[:, None], multiply(x[0], y[0], block, SCHEME))

    a_statistics, b_statistics = statistics + a_offset * FIELDS, statistics + b_offset * FIELDS
    a_rows = close_running(
        RunningStatistics(running.amax, tl.min(running.least, 1), tl.sum(running.total, 1)),
        a_panel.depth,
        SCHEME,
    )
    b_rows = load_statistics(b_statistics, b_panel, tl.arange(0, TILE_N))
    out_tile = open_tile(c, (bias, alpha, beta), out, matrix, row, column)
    store_tile(out_tile, out, unscale(total, a_rows.shift[:, None], b_rows.shift[None, :]), True)
    if any_unusual(a_rows) | any_unusual(b_rows):
        # Programs that share rows store the same statistics.
        store_statistics(a_statistics, a_panel, a_rows, SEARCH_DEPTH)
        review(out_tile, out, a_panel, b_panel, a_statistics, b_statistics, SCHEME, TILE_M, TILE_N)
