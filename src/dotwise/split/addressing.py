"""Where a program finds its operands and puts its result.

Both operands are seen as rows that run along K, so B's rows are its columns. A slice of K, under split-K,
is one more batch dimension, the last.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Tiles are visited in bands of this many rows of tiles, so that running programs share operands in the cache.
BAND = tl.constexpr(8)


class Extent(NamedTuple):
    """The sizes that both operands share."""

    batch: Any
    k: Any
    slice_k: Any


class View(NamedTuple):
    """One operand, as the caller laid it out."""

    rows: Any
    row_stride: Any
    k_stride: Any
    batch_strides: Any
    across: Any
    """Whether neighbours in memory belong to different rows."""


class Shelf(NamedTuple):
    """One operand's place among the pieces and notes, in rows. A broadcast matrix is kept once."""

    first: Any
    batch: Any
    batch_strides: Any


class Workspace(NamedTuple):
    """The pieces form one matrix, of `rows` rows for each piece, `pitch` values apart."""

    rows: Any
    pitch: Any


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


class Panel(NamedTuple):
    """The rows of an operand from a program's first one on, over one slice of K."""

    base: Any
    rows: Any
    depth: Any
    row_stride: Any
    k_stride: Any


class Window(NamedTuple):
    """The result and the bias, from a program's first element on. It gets alpha * product + beta * bias.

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
    """The first element's image across the diagonal."""
    lead: Any
    """How far under the diagonal that element lies."""


@triton.jit
def wait_for_earlier_launch() -> None:
    """For a kernel that starts early, on Hopper. Other vendors' Triton may lack its own name for this."""
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def find_tile(index: tl.tensor, out: Output, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tile's matrix, first row and first column."""
    down, across = (out.rows + (ROWS - 1)) // ROWS, (out.columns + (COLUMNS - 1)) // COLUMNS
    if out.mirrored:
        matrix, tile = index // triangle(down), index % triangle(down)
        top = triangle_row(tile) // BAND * BAND
        place = tile - triangle(top)
    else:
        matrix, tile = index // (down * across), index % (down * across)
        top, place = tile // (across * BAND) * BAND, tile % (across * BAND)
    height = tl.minimum(down - top, BAND)
    row, column = top + place % height, place // height
    if out.mirrored:
        # A band ends in a small triangle on the diagonal.
        if column >= top:
            place -= top * height
            row, column = top + triangle_row(place), top + place - triangle(triangle_row(place))
    return matrix, row * ROWS, column * COLUMNS


@triton.jit
def triangle(side: tl.tensor) -> tl.tensor:
    return side * (side + 1) // 2


@triton.jit
def triangle_row(place: tl.tensor) -> tl.tensor:
    """In which row of a lower triangle that place lies. The root is a little low, and is put right."""
    row = (tl.sqrt(place.to(tl.float32) * 2) - 0.75).to(tl.int32)
    return row + (triangle(row + 1) <= place).to(tl.int32)


@triton.jit
def batch_offset(matrix: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += (matrix % sizes[axis]).to(tl.int64) * strides[axis]
        matrix //= sizes[axis]
    return offset + matrix.to(tl.int64) * strides[0]


@triton.jit
def shelf_row(shelf: Shelf, extent: Extent, matrix: tl.tensor, row: tl.tensor) -> tl.tensor:
    return shelf.first + batch_offset(matrix, extent.batch, shelf.batch_strides) + row


@triton.jit
def slice_depth(extent: Extent, matrix: tl.tensor) -> tl.tensor:
    slices = extent.batch[len(extent.batch) - 1]
    return tl.minimum(extent.slice_k, extent.k - matrix % slices * extent.slice_k)


@triton.jit
def open_panel(x: tl.tensor, view: View, extent: Extent, matrix: tl.tensor, row: tl.tensor) -> Panel:
    base = x + batch_offset(matrix, extent.batch, view.batch_strides) + row.to(tl.int64) * view.row_stride
    return Panel(base, view.rows - row, slice_depth(extent, matrix), view.row_stride, view.k_stride)


@triton.jit
def load_at(panel: Panel, rows: tl.tensor, ks: tl.tensor) -> tl.tensor:
    """The values at these rows and depths, which broadcast together; zero outside the operand."""
    pointers = panel.base + rows.to(tl.int64) * panel.row_stride + ks.to(tl.int64) * panel.k_stride
    return tl.load(pointers, mask=(rows < panel.rows) & (ks < panel.depth), other=0.0)


@triton.jit
def load_block(panel: Panel, k: tl.tensor, ROWS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    rows, ks = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    offsets = rows.to(tl.int64) * panel.row_stride + ks.to(tl.int64) * panel.k_stride
    start = panel.base + tl.cast(k, tl.int64) * panel.k_stride
    return tl.load(start + offsets, mask=(rows < panel.rows) & (ks < panel.depth - k), other=0.0)


@triton.jit
def open_window(
    c: tl.tensor, epilogue: tl.tuple, out: Output, matrix: tl.tensor, row: tl.tensor, column: tl.tensor
) -> Window:
    bias, alpha, beta = epilogue
    matrix, top, left = matrix.to(tl.int64), row.to(tl.int64), column.to(tl.int64)
    c += matrix * out.matrix_stride
    mirror = c + left * out.row_stride + top * out.column_stride
    c += top * out.row_stride + left * out.column_stride
    bias += matrix * out.bias_matrix_stride + top * out.bias_row_stride + left * out.bias_column_stride
    return Window(
        c,
        out.rows - row,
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
def locate(window: Window, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Pointers to these elements of the result, and which of them exist."""
    offsets = rows.to(tl.int64) * window.row_stride + columns.to(tl.int64) * window.column_stride
    return window.base + offsets, (rows < window.rows) & (columns < window.columns)


@triton.jit
def add_bias(
    window: Window, out: Output, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    down, across = (
        rows.to(tl.int64) * window.bias_row_stride,
        columns.to(tl.int64) * window.bias_column_stride,
    )
    if out.bias_axis == 0:
        values += tl.load(window.bias + down, mask=rows < window.rows, other=0.0) * factor
    elif out.bias_axis == 1:
        values += tl.load(window.bias + across, mask=columns < window.columns, other=0.0) * factor
    elif out.bias_axis == 2:
        inside = (rows < window.rows) & (columns < window.columns)
        values += tl.load(window.bias + (down + across), mask=inside, other=0.0) * factor
    return values


@triton.jit
def load_products(
    window: Window, out: Output, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """What `store_at` was given for these elements, but for its roundings."""
    pointers, inside = locate(window, rows, columns)
    stored = tl.load(pointers, mask=inside & mask, other=0.0).to(tl.float32)
    return add_bias(window, out, rows, columns, stored, -window.beta) * (1 / window.alpha)


@triton.jit
def store_at(
    window: Window, out: Output, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    """Scale float32 products, add the bias, round them to the result's type and store them."""
    values = add_bias(window, out, rows, columns, values * window.alpha, window.beta)
    pointers, inside = locate(window, rows, columns)
    if out.mirrored:
        inside &= rows + window.lead >= columns
        offsets = columns.to(tl.int64) * window.row_stride + rows.to(tl.int64) * window.column_stride
        tl.store(window.mirror + offsets, values, mask=inside & mask)
    tl.store(pointers, values, mask=inside & mask)


@triton.jit
def store_tile(window: Window, out: Output, values: tl.tensor, mask: tl.tensor) -> None:
    rows, columns = tl.arange(0, values.shape[0]), tl.arange(0, values.shape[1])
    store_at(window, out, rows[:, None], columns[None, :], values, mask)


def describe_product(grid: tuple, kernel: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """A product kernel's name and useful FLOPs, for Triton's profiler."""
    out, extent = arguments["out"], arguments["extent"]
    flops = 2.0 * out.rows * out.columns * extent.k
    for size in extent.batch[:-1]:
        flops *= size
    return {"name": f"{kernel.name} {out.rows}x{out.columns}x{extent.k}", "flops32": flops}
