"""Recompute chosen elements of the result from the float32 operands.

The sums are taken in float64. Every product is then exact, nothing overflows or underflows on the way, and
Inf and NaN propagate by IEEE's rules. Data-centre GPUs have tensor cores for float64.

A `Panel` is the rows of A, or the columns of B, that one tile needs. An `Output` holds the layout of the
result.
"""

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.split.addressing import Panel, load_at
from dotwise.split.output import Output, OutputTile, store_at

# Up to this many elements are faster one by one than the whole strip is.
MOST_SINGLE_REDOS = tl.constexpr(16)
ELEMENT_DEPTH = tl.constexpr(1024)
"""The values of K that are summed at a time for one element."""
STRIP_DEPTH = tl.constexpr(32)
"""The values of K that are summed at a time for a whole strip of rows."""


@triton.jit
def redo_element(
    out_tile: OutputTile, out: Output, a: Panel, b: Panel, row: tl.tensor, column: tl.tensor
) -> None:
    """Recompute and store one element."""
    total = tl.zeros((ELEMENT_DEPTH,), tl.float64)
    # The interpreter of Triton 3.9 cannot mask a vector by a scalar comparison.
    rows, columns = tl.full(total.shape, row, tl.int32), tl.full(total.shape, column, tl.int32)
    for k in range(0, a.depth, ELEMENT_DEPTH):
        ks = k + tl.arange(0, ELEMENT_DEPTH)
        total += load_at(a, rows, ks).to(tl.float64) * load_at(b, columns, ks).to(tl.float64)
    store_at(out_tile, out, row, column, tl.sum(total).to(tl.float32), mask=True)


@triton.jit
def load_for_dot(panel: Panel, rows: tl.tensor, ks: tl.tensor) -> tl.tensor:
    """Load these rows and places along K as float64."""
    x = load_at(panel, rows, ks)
    if panel.base.dtype.element_ty != tl.float32:
        # Triton 3.6 crashes on a float64 dot of 16-bit loads. This sum of one term hides them from it.
        x = tl.sum(x[:, :, None], 2)
    return x.to(tl.float64)


@triton.jit
def multiply_in_float64(a: Panel, b: Panel, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return the products of these rows of A and of B, each rounded once to float32."""
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float64)
    for k in range(0, a.depth, STRIP_DEPTH):
        ks = k + tl.arange(0, STRIP_DEPTH)
        x, y = load_for_dot(a, rows, ks[None, :]), load_for_dot(b, columns, ks[:, None])
        total = tl_dot(x, y, "ieee", total)
    return total.to(tl.float32)


@triton.jit
def redo(
    out_tile: OutputTile,
    out: Output,
    a: Panel,
    b: Panel,
    rows: tl.tensor,
    columns: tl.tensor,
    spoiled: tl.tensor,
    count: tl.tensor,
) -> None:
    """Redo a strip's `count` spoiled elements. Only those are stored, so that the others keep their bits."""
    if count > MOST_SINGLE_REDOS:
        store_at(out_tile, out, rows, columns, multiply_in_float64(a, b, rows, columns), spoiled)
    else:
        WIDTH: tl.constexpr = spoiled.shape[1]
        queue = tl.where(spoiled, rows * WIDTH + columns, -1)
        for _ in range(count):
            element = tl.max(queue)
            queue = tl.where(queue == element, -1, queue)
            redo_element(out_tile, out, a, b, element // WIDTH, element % WIDTH)
