"""One persistent kernel that runs every step of a layer, forward or backward.

A step has **phases**: a product and a cell, and two more for a projection. Each phase is cut into tiles.
Programs take the tiles in order, by drawing tickets, and each waits until the phase before is done for its
**chain**, which is one block of sequences in one direction. A program only ever waits for earlier tickets,
which running programs hold. So the kernel cannot deadlock, however few of its programs fit the GPU.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.gemm.kernels.fma import multiply_by_fma
from dotwise.ops.gemm.kernels.redo import multiply_in_float64
from dotwise.ops.recurrent import plan
from dotwise.ops.recurrent.kernels.addressing import (
    Buffers,
    Place,
    Product,
    Sizes,
    add_slices,
    load_state,
    open_tile,
    store_row,
)
from dotwise.ops.recurrent.kernels.cells import collect, differentiate_cell, emit, run_cell
from dotwise.split.addressing import Panel
from dotwise.split.guard import is_sound
from dotwise.split.pieces import NONFINITE, unscale
from dotwise.split.statistics import FIELDS, RowStatistics, any_unusual, load_statistics
from dotwise.split.streaming import multiply_streamed

COUNTER_PITCH = tl.constexpr(plan.COUNTER_PITCH)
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
    total, x = multiply_streamed(
        a, operands.pieces, product.space, b_offset, SCHEME, FORM.m, FORM.n, FORM.k, False, False
    )
    y = load_statistics(operands.statistics + b_offset * FIELDS, b, columns)
    x = RowStatistics(x.shift[:, None], x.faint[:, None], x.term[:, None], x.weight[:, None])
    total = unscale(total, x.shift, y.shift)
    store_sums(out, rows, columns, total)
    if any_unusual(x) | any_unusual(y):
        sound = (x.shift != NONFINITE) & (y.shift != NONFINITE) & is_sound(total, x, y, a.depth, SCHEME)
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
    a_panel = Panel(a + start, place.count, depth, a_stride, 1)
    if FORM.backward:
        b_panel = Panel(weight + start * product.n + column, product.n - column, depth, 1, product.n)
    else:
        b_panel = Panel(weight + column * product.k + start, product.n - column, depth, product.k, 1)
    state = (slice * sizes.directions + place.direction) * sizes.batch + place.sequence
    out = Panel(operands.sums + (state * product.n + column), place.count, b_panel.rows, product.n, 1)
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
    x += (place.row.to(tl.int64) * sizes.directions + place.direction) * product.k
    multiply_tile(x, sizes.directions * product.k, operands, product, number, place, sizes, FORM)


@triton.jit
def run_phase(
    PHASE: tl.constexpr,
    number: tl.tensor,
    place: Place,
    at: Buffers,
    operands: tl.tuple,
    products: tl.tuple,
    sizes: Sizes,
    FORM: tl.constexpr,
) -> None:
    """Run one tile of a phase. The backward pass meets the same phases in the opposite order."""
    if PHASE == 0 and FORM.backward:
        multiply_rows(at.hidden_grads, operands[0], products[0], number, place, sizes, FORM)
    elif PHASE == 0:
        state = at.hidden_state + (place.direction * sizes.batch + place.sequence) * sizes.outputs
        multiply_tile(state, sizes.outputs, operands[0], products[0], number, place, sizes, FORM)
    elif PHASE == 1:
        tile = open_tile(number, place, sizes, sizes.units, FORM)
        if not FORM.backward:
            run_cell(at, operands[0].sums, products[0], tile, place.direction, sizes, FORM)
        elif FORM.projected:
            grad = add_slices(operands[1].sums, products[1], tile, sizes, FORM)
            differentiate_cell(at, grad, tile, sizes.units, FORM)
        else:
            grad = collect(at, operands[0].sums, products[0], tile, sizes, FORM)
            differentiate_cell(at, grad, tile, sizes.units, FORM)
    elif PHASE == 2:
        multiply_rows(at.projected, operands[1], products[1], number, place, sizes, FORM)
    else:
        tile = open_tile(number, place, sizes, sizes.outputs, FORM)
        if FORM.backward:
            grad = collect(at, operands[0].sums, products[0], tile, sizes, FORM)
            store_row(at.projected, tile, sizes.outputs, grad)
        else:
            before = load_state(at.hidden_state, tile, sizes.outputs)
            emit(at, tile, sizes, before, add_slices(operands[1].sums, products[1], tile, sizes, FORM))


@triton.jit
def find_place(
    turn: tl.tensor, chain: tl.tensor, starts: tl.tensor, sizes: Sizes, FORM: tl.constexpr
) -> Place:
    """Return a chain's place at that turn. `starts` has the first row of each step of a packed sequence."""
    direction, sequence = chain % sizes.directions, chain // sizes.directions * FORM.m
    step = tl.where(direction == (1 if FORM.backward else 0), turn, sizes.steps - 1 - turn)
    row, end = step * sizes.batch, (step + 1) * sizes.batch
    if sizes.is_packed:
        row, end = tl.load(starts + step), tl.load(starts + step + 1)
    return Place(direction, sequence, row + sequence, end - row - sequence)


@triton.jit
def dotwise_recurrent(
    at: Buffers,
    weight: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    projection: tl.tensor,
    projection_pieces: tl.tensor,
    projection_statistics: tl.tensor,
    projection_sums: tl.tensor,
    starts: tl.tensor,
    counters: tl.tensor,
    products: tl.tuple,
    sizes: Sizes,
    ends: tl.tuple,
    chains: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """`ends` counts a chain's tiles in a step, up to the end of each phase. `counters` starts as zeros."""
    operands = (
        Operands(weight, pieces, statistics, sums),
        Operands(projection, projection_pieces, projection_statistics, projection_sums),
    )
    LAST: tl.constexpr = len(ends) - 1
    tiles = ends[LAST] * chains
    ticket = tl.atomic_add(counters, 1, sem="relaxed")
    while ticket < sizes.steps * tiles:
        turn, number = ticket // tiles, ticket % tiles
        first, end = tl.cast(0, tl.int32), ends[0]
        for index in tl.static_range(LAST):
            is_later = number >= ends[index] * chains
            first, end = tl.where(is_later, ends[index], first), tl.where(is_later, ends[index + 1], end)
        chain, number = (number - first * chains) // (end - first), (number - first * chains) % (end - first)
        place, finished = find_place(turn, chain, starts, sizes, FORM), counters + (1 + chain) * COUNTER_PITCH

        while tl.atomic_add(finished, 0, sem="acquire") < turn * ends[LAST] + first:
            pass
        for index in tl.static_range(LAST + 1):
            if (end == ends[index]) & (place.count > 0):
                run_phase(
                    LAST - index if FORM.backward else index,
                    number,
                    place,
                    at,
                    operands,
                    products,
                    sizes,
                    FORM,
                )
        # One thread releases what all have stored.
        tl.debug_barrier()
        tl.atomic_add(finished, 1, sem="release")
        ticket = tl.atomic_add(counters, 1, sem="relaxed")
