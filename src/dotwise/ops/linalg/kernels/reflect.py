"""Factorise a narrow panel by Householder's reflections, in float64 and in one program's registers.

`open_block` picks one matrix of a batch. `load_where` gives zeros outside it, and `store_where` skips those
places.
"""

import triton
import triton.language as tl

from dotwise.ops.linalg.kernels.addressing import load_where, open_block, store_where

NEGLIGIBLE = tl.constexpr(2.0**-700)
"""A sum of squares under this is nothing beside any float32, and its terms are about to underflow."""


@triton.jit
def dotwise_reflect(
    a: tl.tensor,
    r: tl.tensor,
    v: tl.tensor,
    t: tl.tensor,
    a_strides: tl.tuple,
    v_strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write a's triangle to r, which may be a, and the v and t for which Q is I - v @ t @ v.T.

    As in LAPACK, a column that is zero below the diagonal is not reflected. Its v is zero.
    """
    matrix, places = tl.program_id(0), tl.arange(0, COLUMNS)
    rows, columns = tl.arange(0, ROWS)[:, None], places[None, :]
    panel = load_where(open_block(a, a_strides, matrix, height, width), rows, columns, mask=True)
    weights, negligible = tl.zeros((COLUMNS, COLUMNS), tl.float64), tl.full((), NEGLIGIBLE, tl.float64)
    is_reflected = tl.zeros((1, COLUMNS), tl.int1)
    for j in tl.range(width, num_stages=1):
        below = tl.where(rows > j, tl.sum(tl.where(columns == j, panel, 0), 1, keep_dims=True), 0)
        dots = tl.sum(below * panel, 0, keep_dims=True)
        top = tl.sum(tl.where(rows == j, panel, 0), 0, keep_dims=True)
        alpha = tl.sum(tl.where(columns == j, top, 0), 1, keep_dims=True)
        squares = tl.sum(tl.where(columns == j, dots, 0), 1, keep_dims=True)
        reflects, norm = squares > negligible, tl.sqrt(alpha * alpha + squares)
        beta = tl.where(reflects, tl.where(alpha.to(tl.int64, bitcast=True) < 0, norm, -norm), alpha)
        scale = tl.where(reflects, 1 / tl.where(reflects, alpha - beta, 1), 0)
        tau = (beta - alpha) / tl.where(reflects, beta, 1)
        # The earlier columns hold their vectors, so these are the new vector's dots with those too.
        dots = tau * (top + scale * dots)
        vector = tl.where(rows == j, 1, below * scale)
        updated = panel - vector * tl.where(columns > j, dots, 0)
        panel = tl.where((columns == j) & (rows >= j), tl.where(rows == j, beta, vector), updated)
        earlier = tl.sum(weights * tl.where(columns < j, dots, 0), 1, keep_dims=True)
        weights = tl.where(columns == j, tl.where(places[:, None] == j, tau, -earlier), weights)
        is_reflected = tl.where(columns == j, reflects, is_reflected)
    store_where(open_block(r, a_strides, matrix, height, width), rows, columns, panel, rows <= columns)
    vectors = tl.where(rows > columns, panel, tl.where((rows == columns) & is_reflected, 1, 0))
    store_where(open_block(v, v_strides, matrix, height, width), rows, columns, vectors, mask=True)
    tl.store(t + (matrix.to(tl.int64) * COLUMNS + places[:, None]) * COLUMNS + columns, weights)
