"""The epilogue: which tile of the result a program computes, and how it is stored with alpha, beta and the
bias."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Tiles are visited in bands of this many tile rows, so that running programs share operands in L2.
BAND = tl.constexpr(8)


class Output(NamedTuple):
    """The layout of the result's matrices, which lie one after another, and of the bias."""

    rows: Any
    columns: Any
    row_stride: Any
    column_stride: Any
    matrix_stride: Any
    bias_axis: Any
    """The axis along which the bias runs: 2 for both, or -1 for none."""
    bias_row_stride: Any
    bias_column_stride: Any
    bias_matrix_stride: Any
    mirrored: Any
    """Whether the result is symmetric, so that the lower triangle is computed, and stored twice."""


class OutputTile(NamedTuple):
    """A tile of the result and of the bias. The result gets alpha * product + beta * bias.

    What is compiled in stays in `Output`, since Triton 3.6 returns a constant from a function as a tensor.
    """

    base: Any
    rows: Any
    columns: Any
    row_stride: Any
    column_stride: Any
    bias: Any
    bias_row_stride: Any
    bias_column_stride: Any
    alpha: Any
    beta: Any
    mirror: Any
    """The address of the tile's first element, mirrored across the diagonal."""
    lead: Any
    """How far under the diagonal the first element lies."""


@triton.jit
def find_tile(index: tl.tensor, out: Output, TILE_M: tl.constexpr, TILE_N: tl.constexpr) -> tl.tuple:
    """Return a tile's matrix, its first row and its first column."""
    down, across = (out.rows + (TILE_M - 1)) // TILE_M, (out.columns + (TILE_N - 1)) // TILE_N
    if out.mirrored:
        matrix = index // triangle(down)
        row, column = place_in_triangle(index % triangle(down), down)
    else:
        matrix = index // (down * across)
        row, column = place_in_bands(index % (down * across), down, across)
    return matrix, row * TILE_M, column * TILE_N


@triton.jit
def place_in_bands(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Return the row and the column of a matrix's tile, counted in tiles."""
    top, place = tile // (across * BAND) * BAND, tile % (across * BAND)
    height = tl.minimum(down - top, BAND)
    return top + place % height, place // height


@triton.jit
def place_in_triangle(tile: tl.tensor, side: tl.tensor) -> tl.tuple:
    """Return the row and the column of a lower triangle's tile, counted in tiles."""
    top = triangle_row(tile) // BAND * BAND
    place, height = tile - triangle(top), tl.minimum(side - top, BAND)
    row, column = top + place % height, place // height
    # A band ends in a small triangle on the diagonal.
    if column >= top:
        place -= top * height
        row, column = top + triangle_row(place), top + place - triangle(triangle_row(place))
    return row, column


@triton.jit
def triangle(side: tl.tensor) -> tl.tensor:
    """Return the number of tiles in a triangle with that side, the diagonal included."""
    return side * (side + 1) // 2


@triton.jit
def triangle_row(place: tl.tensor) -> tl.tensor:
    """Return the row of a lower triangle in which that place lies.

    The root is a little low, and is corrected.
    """
    row = (tl.sqrt(place.to(tl.float32) * 2) - 0.75).to(tl.int32)
    return row + (triangle(row + 1) <= place).to(tl.int32)


@triton.jit
def open_tile(
    c: tl.tensor,
    epilogue: tl.tuple,
    out: Output,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    end: tl.tensor = None,
) -> OutputTile:
    """Return the tile from that row and column on. A group of rows has an `end` of its own."""
    bias, alpha, beta = epilogue
    matrix, top, left = matrix.to(tl.int64), row.to(tl.int64), column.to(tl.int64)
    c += matrix * out.matrix_stride
    mirror = c + left * out.row_stride + top * out.column_stride
    c += top * out.row_stride + left * out.column_stride
    bias += matrix * out.bias_matrix_stride + top * out.bias_row_stride + left * out.bias_column_stride
    return OutputTile(
        c,
        (out.rows if end is None else end) - row,
        out.columns - column,
        out.row_stride,
        out.column_stride,
        bias,
        out.bias_row_stride,
        out.bias_column_stride,
        alpha,
        beta,
        mirror,
        row - column,
    )


@triton.jit
def locate(out_tile: OutputTile, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return pointers to these elements of the result, and a mask of those that exist."""
    offsets = rows.to(tl.int64) * out_tile.row_stride + columns.to(tl.int64) * out_tile.column_stride
    return out_tile.base + offsets, (rows < out_tile.rows) & (columns < out_tile.columns)


@triton.jit
def add_bias(
    out_tile: OutputTile,
    out: Output,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    factor: tl.tensor,
) -> tl.tensor:
    """Return the values plus `factor` times their bias, if the result has one."""
    down = rows.to(tl.int64) * out_tile.bias_row_stride
    across = columns.to(tl.int64) * out_tile.bias_column_stride
    if out.bias_axis == 0:
        values += tl.load(out_tile.bias + down, mask=rows < out_tile.rows, other=0.0) * factor
    elif out.bias_axis == 1:
        values += tl.load(out_tile.bias + across, mask=columns < out_tile.columns, other=0.0) * factor
    elif out.bias_axis == 2:
        inside = (rows < out_tile.rows) & (columns < out_tile.columns)
        values += tl.load(out_tile.bias + (down + across), mask=inside, other=0.0) * factor
    return values


@triton.jit
def load_products(
    out_tile: OutputTile, out: Output, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Load stored elements and undo alpha and the bias, which gives back the products but for roundings."""
    pointers, inside = locate(out_tile, rows, columns)
    stored = tl.load(pointers, mask=inside & mask, other=0.0).to(tl.float32)
    return add_bias(out_tile, out, rows, columns, stored, -out_tile.beta) * (1 / out_tile.alpha)


@triton.jit
def store_at(
    out_tile: OutputTile, out: Output, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    """Scale float32 products, add the bias, round them to the result's type and store them."""
    values = add_bias(out_tile, out, rows, columns, values * out_tile.alpha, out_tile.beta)
    pointers, inside = locate(out_tile, rows, columns)
    if out.mirrored:
        inside &= rows + out_tile.lead >= columns
        offsets = columns.to(tl.int64) * out_tile.row_stride + rows.to(tl.int64) * out_tile.column_stride
        tl.store(out_tile.mirror + offsets, values, mask=inside & mask)
    tl.store(pointers, values, mask=inside & mask)


@triton.jit
def store_tile(out_tile: OutputTile, out: Output, values: tl.tensor, mask: tl.tensor) -> None:
    rows, columns = tl.arange(0, values.shape[0]), tl.arange(0, values.shape[1])
    store_at(out_tile, out, rows[:, None], columns[None, :], values, mask)
