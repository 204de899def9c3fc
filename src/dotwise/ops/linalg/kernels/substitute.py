"""Solve with a small triangle by substitution. No block is inverted, so conditioning does not matter.

`open_block` picks one matrix of a batch, as a `Panel`. `load_where` gives zeros outside it, and `store_where`
skips those places.
"""

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.ops.linalg.kernels.addressing import load_where, open_block, store_where
from dotwise.split.addressing import Panel, load_at


@triton.jit
def eliminate(
    rest: tl.tensor, triangle: Panel, top: tl.tensor, unit: tl.tensor, UPPER: tl.constexpr
) -> tl.tensor:
    """Solve with the triangle's block on the diagonal, from row `top` on."""
    SIDE: tl.constexpr = rest.shape[0]
    places = tl.arange(0, SIDE)[:, None]
    rows = top + places
    read = (rows < triangle.rows) & (tl.full(rows.shape, unit, tl.int32) == 0)
    # Float64 holds the reciprocal of every float32.
    factors = 1 / tl.where(read, load_where(triangle, rows, rows, read).to(tl.float64), 1)
    # This moves no value. It stops the dot's layout, in which each step would pass through shared memory.
    rest = tl.gather(rest, tl.broadcast_to(places, rest.shape), 0) * factors
    for step in tl.static_range(SIDE - 1):
        place = SIDE - 1 - step if UPPER else step
        later = places < place if UPPER else places > place
        column = tl.full((SIDE, 1), place, tl.int32)
        weights = load_where(triangle, rows, top + column, later).to(tl.float64) * factors
        solved = tl.gather(rest, tl.full((1, rest.shape[1]), place, tl.int32), 0)
        rest = tl.where(later, rest - weights * solved, rest)
    return rest


@triton.jit
def dotwise_substitute(
    t: tl.tensor,
    b: tl.tensor,
    x: tl.tensor,
    t_strides: tl.tuple,
    strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    unit: tl.tensor,
    UPPER: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Solve t @ x = b, where x may be b. A program takes a strip of columns through all rows, in float64."""
    strips, blocks = tl.cdiv(width, SIDE), tl.cdiv(height, SIDE)
    matrix, left = tl.program_id(0) // strips, tl.program_id(0) % strips * SIDE
    triangle = open_block(t, t_strides, matrix, height, height)
    given = open_block(b, strides, matrix, height, width)
    found = open_block(x, strides, matrix, height, width)
    places, columns = tl.arange(0, SIDE), left + tl.arange(0, SIDE)[None, :]
    for done in tl.range(blocks, num_stages=1):
        top = (blocks - 1 - done if UPPER else done) * SIDE
        first, rows = top + SIDE if UPPER else 0, top + places[:, None]
        values, total = load_at(given, rows, columns), tl.zeros((SIDE, SIDE), tl.float64)
        for block in range(done):
            ks = first + block * SIDE + places
            weights, solved = load_at(triangle, rows, ks[None, :]), load_at(found, ks[:, None], columns)
            total = tl_dot(weights.to(tl.float64), solved.to(tl.float64), "ieee", total)
        solution = eliminate(values.to(tl.float64) - total, triangle, top, unit, UPPER)
        store_where(found, rows, columns, solution.to(tl.float32), mask=True)
        # Threads read what others have stored.
        tl.debug_barrier()
