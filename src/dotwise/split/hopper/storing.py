"""The epilogue of the Gluon kernels, which brings a tile from the accumulator's layout to memory.

A **shift** is the exponent of the power of two by which the split has scaled a row or a column.

An `Output` holds the layout of the result and the bias, and an `OutputTile` points at one tile of each.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dotwise.split.output import Output, OutputTile, store_at
from dotwise.split.statistics import load_shifts

# This many columns pass through shared memory at a time. The operands' stages leave no room for more.
STORE_COLUMNS = gl.constexpr(64)


def stored_layout(warps: int, vector: int, transposed: bool) -> Any:
    """Return a layout in which a warp stores along a row, and so fills whole sectors even of unaligned
    rows."""
    step, lanes = -1 if transposed else 1, min(32, STORE_COLUMNS.value // vector)
    return gl.BlockedLayout(
        *(pair[::step] for pair in ([1, vector], [32 // lanes, lanes], [warps, 1], [1, 0]))
    )


@gluon.jit
def prefetch_shifts(statistics: gl.tensor, count: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Load the columns' shifts, one to a thread, so that they take one register while the tile is
    computed."""
    return load_shifts(
        statistics, count, gl.arange(0, COLUMNS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    )


@gluon.jit
def store_part(
    out_tile: OutputTile, out: Output, part: gl.tensor, FIRST: gl.constexpr, STORED: gl.constexpr
) -> None:
    """Store the columns of a tile from `FIRST` on, in the layout `STORED`."""
    rows = gl.arange(0, part.shape[0], gl.SliceLayout(1, STORED))[:, None]
    columns = gl.arange(FIRST, FIRST + part.shape[1], gl.SliceLayout(0, STORED))[None, :]
    store_at(out_tile, out, rows, columns, gl.convert_layout(part, STORED), mask=True)


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    """Cut a tile into its left and its right half."""
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)))


@gluon.jit
def in_parts(x: gl.tensor) -> gl.tuple:
    """Cut a tile into parts of at most `STORE_COLUMNS` columns."""
    parts = (x,)
    if x.shape[1] > STORE_COLUMNS:
        parts = halves(x)
    if x.shape[1] > 2 * STORE_COLUMNS:
        parts = halves(parts[0]) + halves(parts[1])
    return parts


@gluon.jit
def store_in_parts(out_tile: OutputTile, out: Output, products: gl.tensor, STORED: gl.constexpr) -> None:
    """Store a tile a part at a time, in the layout `STORED`."""
    parts = in_parts(products)
    for part in gl.static_range(len(parts)):
        store_part(out_tile, out, parts[part], part * STORE_COLUMNS, STORED)
