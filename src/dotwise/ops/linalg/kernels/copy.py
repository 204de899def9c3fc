"""Copy matrices from one layout to another, reading and writing whole lines of the cache.

`open_block` picks one matrix of a batch. `load_where` gives zeros outside it, and `store_where` skips those
places.
"""

import triton
import triton.language as tl

from dotwise.ops.linalg.kernels.addressing import load_where, open_block, store_where


@triton.jit
def dotwise_copy(
    source: tl.tensor,
    target: tl.tensor,
    order: tl.tensor,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    SIDE: tl.constexpr,
    MIRRORED: tl.constexpr,
    GATHERED: tl.constexpr,
) -> None:
    """Copy a tile. With `MIRRORED`, only the lower triangle is read, and the target is symmetric.

    With `GATHERED`, `order` holds the number of each row's source, as a float.
    """
    down, across = tl.cdiv(height, SIDE), tl.cdiv(width, SIDE)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top, left = tile % down * SIDE, tile // down * SIDE
    rows, columns = top + tl.arange(0, SIDE)[:, None], left + tl.arange(0, SIDE)[None, :]
    x = open_block(source, source_strides, matrix, height, width)
    y = open_block(target, target_strides, matrix, height, width)
    if MIRRORED and top == left:
        values = load_where(x, rows, columns, rows >= columns)
        store_where(y, rows, columns, tl.where(rows >= columns, values, values.T), mask=True)
    elif not MIRRORED or top > left:
        sources = rows
        if GATHERED:
            sources = tl.load(order + matrix.to(tl.int64) * height + rows, rows < height, 0.0).to(tl.int32)
        values = load_where(x, sources, columns, mask=True)
        store_where(y, rows, columns, values, mask=True)
        if MIRRORED:
            store_where(y, columns, rows, values, mask=True)
