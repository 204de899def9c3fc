"""Exchange rows as LAPACK's pivots say. Those are a sequence of swaps, which here become one move."""

import triton
import triton.language as tl

from dotwise.ops.linalg.kernels.addressing import load_where, open_block, store_where


@triton.jit
def dotwise_trace(
    pivots: tl.tensor,
    moves: tl.tensor,
    pivot_strides: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    MOVES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """List the source and the target of each row that `count` swaps touch, from row `first` on.

    Each row is followed back through the swaps by itself, and may be listed more than once.
    """
    matrix = (tl.program_id(0) // (MOVES // BLOCK)).to(tl.int64)
    slots = tl.program_id(0) % (MOVES // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    pivots += matrix * pivot_strides[0]
    swaps = tl.minimum(slots % (MOVES // 2), count - 1)
    targets = tl.where(slots < MOVES // 2, first + swaps, tl.load(pivots + swaps * pivot_strides[1]) - 1)
    sources = targets
    for step in tl.range(count, loop_unroll_factor=16):
        swap = count - 1 - step
        row, other = first + swap, tl.load(pivots + swap * pivot_strides[1]) - 1
        sources = tl.where(sources == row, other, tl.where(sources == other, row, sources))
    moves += matrix * (2 * MOVES) + slots
    tl.store(moves, sources)
    tl.store(moves + MOVES, targets)


@triton.jit
def dotwise_swap(
    b: tl.tensor,
    x: tl.tensor,
    moves: tl.tensor,
    strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    backwards: tl.tensor,
    MOVES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the rows that move to x, which may be b. A pivot outside the matrix moves nothing."""
    strips = tl.cdiv(width, COLUMNS)
    matrix, left = tl.program_id(0) // strips, tl.program_id(0) % strips * COLUMNS
    moves += matrix.to(tl.int64) * (2 * MOVES) + tl.arange(0, MOVES)[:, None]
    sources, targets = tl.load(moves + backwards * MOVES), tl.load(moves + (1 - backwards) * MOVES)
    moving = (sources != targets) & (tl.minimum(sources, targets) >= 0) & (sources < height)
    columns = left + tl.arange(0, COLUMNS)[None, :]
    values = load_where(open_block(b, strides, matrix, height, width), sources, columns, moving)
    # Every thread has read before any writes.
    tl.debug_barrier()
    store_where(open_block(x, strides, matrix, height, width), targets, columns, values, moving)
