"""A tile of a step's matrix product, by the loop and the guard of `ops.gemm`.

A `Place` is some sequences of one direction at one step, and a `Panel` is the rows of a matrix that one tile
needs. `FORM` is the plan, with the tile's sizes m, n and k. The state is split into float16 pieces in
registers. The weight has been split beforehand, into the product's `space`.

A faint value is one whose pieces lose bits, and the guard is the test that finds the sums that those may have
spoiled. It reads each row's statistics. The shift is the exponent of the row's scale, or `NONFINITE_SHIFT` if
it holds Inf or NaN, and the `term` is the place of its only nonzero value.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.gemm.kernels.fma import multiply_by_fma
from dotwise.ops.gemm.kernels.redo import multiply_in_float64
from dotwise.ops.recurrent.kernels.addressing import Place, Product, Sizes
from dotwise.split.addressing import Panel
from dotwise.split.guard import is_sound
from dotwise.split.pieces import NONFINITE_SHIFT, unscale
from dotwise.split.statistics import STATISTICS_FIELDS, RowStatistics, any_unusual, load_statistics
from dotwise.split.streaming import multiply_streamed

REDONE_M, REDONE_N = tl.constexpr(16), tl.constexpr(32)
"""The part of a tile that is redone in float64 at a time."""


class Operands(NamedTuple):
    """The pointers of a `Product`: its weight, what the split pass has made of that, and its partial sums."""

    weight: Any
    pieces: Any
    statistics: Any
    sums: Any


@triton.jit
def store_sums(out: Panel, rows: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    """Store partial sums where the tile has such rows and columns. The panel's `depth` counts its columns."""
    tl.store(out.base + (rows * out.row_stride + columns), values, (rows < out.rows) & (columns < out.depth))


@triton.jit
def multiply_guarded(
    a: Panel,
    b: Panel,
    out: Panel,
    operands: Operands,
    product: Product,
    b_offset: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Multiply a tile on the tensor cores, and again in float64 unless the guard vouches for all of it."""
    SCHEME: tl.constexpr = FORM.scheme
    PARTS: tl.constexpr = tl.constexpr(FORM.m * FORM.n) // (REDONE_M * REDONE_N)
    rows, columns = tl.arange(0, FORM.m)[:, None], tl.arange(0, FORM.n)[None, :]
    # A's values lie along K in memory, and the pieces are loaded by pointers and not by TMA.
    total, x = multiply_streamed(
        a,
        operands.pieces,
        product.space,
        b_offset,
        SCHEME,
        FORM.m,
        FORM.n,
        FORM.k,
        ACROSS=False,
        DESCRIPTORS=False,
    )
    y = load_statistics(operands.statistics + b_offset * STATISTICS_FIELDS, b, columns)
    x = RowStatistics(x.shift[:, None], x.faint[:, None], x.term[:, None], x.weight[:, None])
    total = unscale(total, x.shift, y.shift)
    store_sums(out, rows, columns, total)
    if any_unusual(x) | any_unusual(y):
        sound = (
            (x.shift != NONFINITE_SHIFT)
            & (y.shift != NONFINITE_SHIFT)
            & is_sound(total, x, y, a.depth, SCHEME)
        )
        if tl.max((~sound & (rows < a.rows) & (columns < b.rows)).to(tl.int32)) > 0:
            # Other threads may have stored these elements. Small parts spare the product's registers.
            tl.debug_barrier()
            for part in tl.range(PARTS, num_stages=1, disable_licm=True):
                first = tl.cast(part, tl.int32) * REDONE_M
                top, left = first % FORM.m, first // FORM.m * REDONE_N
                down, across = top + tl.arange(0, REDONE_M)[:, None], left + tl.arange(0, REDONE_N)[None, :]
                store_sums(out, down, across, multiply_in_float64(a, b, down, across))


@triton.jit
def multiply_tile(
    a: tl.tensor,
    a_stride: tl.tensor,
    operands: Operands,
    product: Product,
    number: tl.tensor,
    place: Place,
    sizes: Sizes,
    FORM: tl.constexpr,
) -> None:
    """Store the partial sums of one tile and slice. The backward pass takes the weight's transpose."""
    slice, column = number % product.slices, number // product.slices * FORM.n
    start = slice * product.slice_k
    depth = tl.minimum(product.k - start, product.slice_k)
    weight = operands.weight + place.direction * product.n * product.k
    a_panel = Panel(a + start, place.count, depth, row_stride=a_stride, k_stride=1)
    if FORM.backward:
        b_panel = Panel(
            weight + start * product.n + column, product.n - column, depth, row_stride=1, k_stride=product.n
        )
    else:
        b_panel = Panel(
            weight + column * product.k + start, product.n - column, depth, row_stride=product.k, k_stride=1
        )
    state = (slice * sizes.directions + place.direction) * sizes.batch + place.sequence
    out = Panel(
        operands.sums + (state * product.n + column),
        place.count,
        b_panel.rows,
        row_stride=product.n,
        k_stride=1,
    )
    if FORM.scheme.pieces > 0:
        b_offset = (place.direction * product.slices + slice) * product.n + column
        multiply_guarded(a_panel, b_panel, out, operands, product, b_offset.to(tl.int64), FORM)
    else:
        total = multiply_by_fma(a_panel, b_panel, FORM.m, FORM.n, FORM.k)
        store_sums(out, tl.arange(0, FORM.m)[:, None], tl.arange(0, FORM.n)[None, :], total)


@triton.jit
def multiply_rows(
    x: tl.tensor,
    operands: Operands,
    product: Product,
    number: tl.tensor,
    place: Place,
    sizes: Sizes,
    FORM: tl.constexpr,
) -> None:
    """Multiply a tile as `multiply_tile` does, with A taken from a buffer of rows and not from a state."""
    x += (place.row.to(tl.int64) * sizes.directions + place.direction) * product.k
    multiply_tile(x, sizes.directions * product.k, operands, product, number, place, sizes, FORM)
