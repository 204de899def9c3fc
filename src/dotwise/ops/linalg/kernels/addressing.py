"""Load and store blocks of a batch of matrices, in any strides.

A `Panel` takes an address, its rows and columns, and the stride along each.
"""

import triton
import triton.language as tl

from dotwise.split.addressing import Panel


@triton.jit
def open_block(
    x: tl.tensor, strides: tl.tuple, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> Panel:
    """Return one matrix of a batch as a `Panel`, whose `depth` and `k_stride` stand for its columns."""
    return Panel(x + matrix.to(tl.int64) * strides[0], rows, columns, strides[1], strides[2])


@triton.jit
def locate(block: Panel, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return pointers to these elements, and a mask of those that exist."""
    pointers = block.base + rows.to(tl.int64) * block.row_stride + columns.to(tl.int64) * block.k_stride
    return pointers, (rows < block.rows) & (columns < block.depth)


@triton.jit
def load_where(block: Panel, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load the elements under the mask, and give zero for the others without reading them."""
    pointers, inside = locate(block, rows, columns)
    return tl.load(pointers, mask=inside & mask, other=0.0)


@triton.jit
def store_where(
    block: Panel, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    """Store the values under the mask, where the block has such elements."""
    pointers, inside = locate(block, rows, columns)
    tl.store(pointers, values, mask=inside & mask)
