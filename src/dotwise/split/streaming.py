"""The portable product loop that splits A in registers as it reads it, against B's pieces.

A row's scale follows its largest value so far. `ACROSS` is set if neighbours in memory belong to different
rows. A `Panel` is the rows of an operand that one program reads.

A value's rank orders magnitudes, with zero last. The corrections are the products with a low piece, which the
split has multiplied by the scheme's `low_piece_scale`. The `Workspace` is the matrix that holds all pieces.
`RunningStatistics` holds each row's largest and least magnitude so far, and their sum. `cut_below` splits a
block at its rows' running scales, and returns the factor for the earlier sums.
"""

import triton
import triton.language as tl

from dotwise.split.addressing import Panel, Workspace, load_block
from dotwise.split.pieces import add_corrections, load_pieces, multiply
from dotwise.split.running import RunningStatistics, close_running, cut_below, magnitude_rank


@triton.jit
def start_running(TILE_M: tl.constexpr, TILE_K: tl.constexpr, ACROSS: tl.constexpr) -> RunningStatistics:
    """Start running statistics.

    Only the maximum is needed on the way, so the others stay with each thread.
    """
    zeros = tl.zeros((TILE_M, 8 if ACROSS else TILE_K // 4), tl.float32)
    return RunningStatistics(tl.zeros((TILE_M,), tl.float32), magnitude_rank(zeros), zeros)


@triton.jit
def split_block(
    x: tl.tensor, before: RunningStatistics, SCHEME: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tuple:
    """Return a block's pieces, the new statistics, and the factor that brings earlier sums to its scale."""
    # A thread loads four neighbours along K, or across rows every eighth value of K.
    OWN: tl.constexpr = 1 if ACROSS else 2
    lanes = tl.reshape(x, (x.shape[0], x.shape[1] // (8 if ACROSS else 4), 8 if ACROSS else 4))
    least = tl.minimum(before.least, tl.min(magnitude_rank(lanes), OWN))
    total = before.total + tl.sum(tl.abs(lanes), OWN)
    amax = tl.maximum(before.amax, tl.max(tl.abs(x), 1))
    pieces, rescale = cut_below(x, amax, before.amax, SCHEME)
    return pieces, RunningStatistics(amax, least, total), rescale


@triton.jit
def multiply_streamed(
    a: Panel,
    pieces: tl.tensor,
    space: Workspace,
    b_offset: tl.tensor,
    SCHEME: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    ACROSS: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tl.tuple:
    """Return a tile's sums, which still have both operands' scales, and the statistics of A's rows."""
    running = start_running(TILE_M, TILE_K, ACROSS)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k in range(0, a.depth, TILE_K):
        x, running, rescale = split_block(load_block(a, k, TILE_M, TILE_K), running, SCHEME, ACROSS)
        y = load_pieces(pieces, space, b_offset, k, SCHEME, TILE_N, TILE_K, DESCRIPTORS)
        # No registers are left for a second accumulator, so the main product starts from the corrections.
        block = add_corrections(x, y, tl.zeros_like(total), SCHEME) * (1 / SCHEME.low_piece_scale)
        total = tl.fma(total, rescale[:, None], multiply(x[0], y[0], block, SCHEME))
    whole = RunningStatistics(running.amax, tl.min(running.least, 1), tl.sum(running.total, 1))
    return total, close_running(whole, a.depth, SCHEME)
