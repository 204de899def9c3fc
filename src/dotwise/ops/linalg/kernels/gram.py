"""Inner products of the columns of float32 matrices, taken in float64 with no copy in that type.

`open_block` picks one matrix of a batch, and `load_where` gives zeros outside it.
"""

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.ops.linalg.kernels.addressing import load_where, open_block


@triton.jit
def dotwise_inner(
    a: tl.tensor,
    b: tl.tensor,
    sums: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    is_gram: tl.tensor,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store a tile of a.T @ b over a slice of `depth` rows. The last row of tiles sums b's squares instead.

    a is `rows` by `height`, and b is `rows` by `width`. Each slice has its own `height + 1` rows of `sums`.
    If it `is_gram`, b is a, and the tiles above the diagonal get zeros.
    """
    down, across, slices = tl.cdiv(height, SIDE) + 1, tl.cdiv(width, SIDE), tl.cdiv(rows, depth)
    tile, part = tl.program_id(0) % (down * across), tl.program_id(0) // (down * across)
    top, left, first = tile % down * SIDE, tile // down * SIDE, part % slices * depth
    x = open_block(a, a_strides, part // slices, rows, height)
    y = open_block(b, b_strides, part // slices, rows, width)
    own, columns = top + tl.arange(0, SIDE)[None, :], left + tl.arange(0, SIDE)[None, :]
    block, end = tl.arange(0, BLOCK)[:, None], tl.minimum(first + depth, rows)
    sums += part.to(tl.int64) * (height + 1) * width + columns
    if top < height:
        total = tl.zeros((SIDE, SIDE), tl.float64)
        for k in range(first, tl.where((is_gram != 0) & (top < left), first, end), BLOCK):
            u, v = load_where(x, k + block, own, mask=True), load_where(y, k + block, columns, mask=True)
            total = tl_dot(u.T.to(tl.float64), v.to(tl.float64), "ieee", total)
        tl.store(sums + own.T.to(tl.int64) * width, total, (height > own.T) & (columns < width))
    else:
        squares = tl.zeros((BLOCK, SIDE), tl.float64)
        for k in tl.range(first, tl.where(is_gram != 0, first, end), BLOCK, num_stages=4):
            values = load_where(y, k + block, columns, mask=True).to(tl.float64)
            squares = tl.fma(values, values, squares)
        tl.store(
            sums + tl.cast(height, tl.int64) * width, tl.sum(squares, 0, keep_dims=True), columns < width
        )
