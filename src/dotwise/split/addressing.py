"""Where a program finds its operands, their pieces and their row statistics.

Both operands are seen as rows that run along K, so B's rows are its columns. A slice of K, under split-K,
is one more batch dimension, the last.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Extent(NamedTuple):
    """The sizes that both operands share."""

    batch: Any
    """The sizes of the batch's dimensions, and last the number of slices of K."""
    k: Any
    slice_k: Any
    """The number of values of K in a slice."""


class View(NamedTuple):
    """One operand's sizes and strides, as the caller laid it out."""

    rows: Any
    row_stride: Any
    k_stride: Any
    batch_strides: Any
    across: Any
    """Whether neighbours in memory belong to different rows."""


class Region(NamedTuple):
    """An operand's place among the pieces and statistics, counted in rows.

    A broadcast matrix is stored once.
    """

    first: Any
    batch: Any
    batch_strides: Any


class Workspace(NamedTuple):
    """The pieces form one matrix. It has `rows` rows for each piece, which lie `pitch` values apart."""

    rows: Any
    pitch: Any


class Panel(NamedTuple):
    """An operand's rows from a program's first one on, over one slice of K."""

    base: Any
    rows: Any
    """The number of rows that are left from `base` on."""
    depth: Any
    """The number of values of K."""
    row_stride: Any
    k_stride: Any


@triton.jit
def batch_offset(matrix: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Return the offset of a matrix, from its number in a batch of these sizes and strides."""
    offset = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += (matrix % sizes[axis]).to(tl.int64) * strides[axis]
        matrix //= sizes[axis]
    return offset + matrix.to(tl.int64) * strides[0]


@triton.jit
def row_offset(region: Region, extent: Extent, matrix: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return the place of a matrix's row among the statistics and the pieces."""
    return region.first + batch_offset(matrix, extent.batch, region.batch_strides) + row


@triton.jit
def slice_depth(extent: Extent, matrix: tl.tensor) -> tl.tensor:
    """Return the depth of the slice of K that this matrix stands for. The last may be shorter."""
    slices = extent.batch[len(extent.batch) - 1]
    return tl.minimum(extent.slice_k, extent.k - matrix % slices * extent.slice_k)


@triton.jit
def open_panel(x: tl.tensor, view: View, extent: Extent, matrix: tl.tensor, row: tl.tensor) -> Panel:
    """Return the rows of one matrix of the operand `x`, from `row` on."""
    base = x + batch_offset(matrix, extent.batch, view.batch_strides) + row.to(tl.int64) * view.row_stride
    return Panel(base, view.rows - row, slice_depth(extent, matrix), view.row_stride, view.k_stride)


@triton.jit
def load_at(panel: Panel, rows: tl.tensor, ks: tl.tensor) -> tl.tensor:
    """Load the values at these rows and places along K, which broadcast together, with zeros outside the
    operand."""
    pointers = panel.base + rows.to(tl.int64) * panel.row_stride + ks.to(tl.int64) * panel.k_stride
    return widen(tl.load(pointers, mask=(rows < panel.rows) & (ks < panel.depth), other=0.0))


@triton.jit
def load_block(panel: Panel, k: tl.tensor, ROWS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Load a panel's first `ROWS` rows, from place k on, with zeros outside the operand."""
    rows, ks = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    offsets = rows.to(tl.int64) * panel.row_stride + ks.to(tl.int64) * panel.k_stride
    start = panel.base + tl.cast(k, tl.int64) * panel.k_stride
    return widen(tl.load(start + offsets, mask=(rows < panel.rows) & (ks < panel.depth - k), other=0.0))


@triton.jit
def grid_dependency_wait() -> None:
    """Wait for the kernel before this one, under programmatic dependent launch.

    Some Tritons lack a name for it.
    """
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Return 16-bit floats as float32, and wider ones as they are."""
    if x.dtype == tl.bfloat16:
        # The interpreter's own cast loses subnormals.
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        wide = x.to(tl.float32)
    else:
        wide = x
    return wide
