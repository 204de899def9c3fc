"""One persistent kernel that runs every step of a layer, forward or backward.

A step has **phases**: a product and a cell, and two more for a projection. Each phase is cut into tiles.
Programs take the tiles in order, by drawing tickets, and each waits until the phase before is done for its
**chain**, which is one block of sequences in one direction. A program only ever waits for earlier tickets,
which running programs hold. So the kernel cannot deadlock, however few of its programs fit the GPU.

A turn counts a pass's steps in its own order. `at` holds the layer's buffers, and `FORM` is the plan. Each
slice of a product's K leaves its partial sums in `sums`. A `Place` is some sequences of one direction at one
step. `kept` is an LSTM's cell state before the step, or the hidden share of a GRU's new gate.
"""

import triton
import triton.language as tl

from dotwise.ops.recurrent import plan
from dotwise.ops.recurrent.kernels.addressing import (
    Buffers,
    Place,
    Product,
    Sizes,
    Tile,
    add_slices,
    find_place,
    load_bias,
    load_gates,
    load_row,
    load_saved,
    load_state,
    open_tile,
    save_cell,
    store_grads,
    store_output,
    store_row,
    store_state,
)
from dotwise.ops.recurrent.kernels.cells import differentiate_cell, run_cell
from dotwise.ops.recurrent.kernels.product import Operands, multiply_rows, multiply_tile

COUNTER_PITCH = tl.constexpr(plan.COUNTER_PITCH)


@triton.jit
def forward_cell(
    at: Buffers,
    sums: tl.tensor,
    product: Product,
    tile: Tile,
    direction: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
) -> None:
    """Turn the hidden state's product into the gates, and those into the next states."""
    units, hidden = sizes.units, ()
    inputs = load_gates(at.gates, tile, units, FORM)
    for gate in tl.static_range(len(inputs)):
        bias = load_bias(at, direction * FORM.gates + gate, tile.columns, sizes)
        hidden = hidden + (add_slices(sums + gate * units, product, tile, sizes, FORM) + bias,)
    cell = load_state(at.cell_state, tile, units) if FORM.gates == 4 else inputs[0]
    before = cell if FORM.projected else load_state(at.hidden_state, tile, units)
    gates, kept, after, cell = run_cell(inputs, hidden, before, cell, FORM.relu)
    if FORM.gates == 4:
        store_state(at.cell_state, tile, units, cell)
    if FORM.projected:
        store_row(at.projected, tile, units, after)
    else:
        store_state(at.hidden_state, tile, units, after)
        store_output(at, tile, sizes, before, after)
    save_cell(at, tile, sizes, gates, kept)


@triton.jit
def backward_cell(at: Buffers, grad: tl.tensor, tile: Tile, units: tl.tensor, FORM: tl.constexpr) -> None:
    """Turn the gradient of a cell's result into those of its gates."""
    gates, kept, before = load_saved(at, tile, units, FORM)
    carried = load_state(at.cell_state, tile, units) if FORM.gates > 1 else grad
    of_inputs, of_hidden, carried = differentiate_cell(grad, carried, gates, kept, before, FORM.relu)
    store_grads(at, tile, units, of_inputs, of_hidden)
    if FORM.gates > 1:
        store_state(at.cell_state, tile, units, carried)


@triton.jit
def sum_hidden_grad(
    at: Buffers, sums: tl.tensor, product: Product, tile: Tile, sizes: Sizes, FORM: tl.constexpr
) -> tl.tensor:
    """Return the hidden state's gradient, from the output and from the step after it."""
    return add_slices(sums, product, tile, sizes, FORM) + load_row(at.hidden, tile, sizes.outputs)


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
            forward_cell(at, operands[0].sums, products[0], tile, place.direction, sizes, FORM)
        elif FORM.projected:
            grad = add_slices(operands[1].sums, products[1], tile, sizes, FORM)
            backward_cell(at, grad, tile, sizes.units, FORM)
        else:
            grad = sum_hidden_grad(at, operands[0].sums, products[0], tile, sizes, FORM)
            backward_cell(at, grad, tile, sizes.units, FORM)
    elif PHASE == 2:
        multiply_rows(at.projected, operands[1], products[1], number, place, sizes, FORM)
    else:
        tile = open_tile(number, place, sizes, sizes.outputs, FORM)
        if FORM.backward:
            grad = sum_hidden_grad(at, operands[0].sums, products[0], tile, sizes, FORM)
            store_row(at.projected, tile, sizes.outputs, grad)
        else:
            before = load_state(at.hidden_state, tile, sizes.outputs)
            after = add_slices(operands[1].sums, products[1], tile, sizes, FORM)
            store_state(at.hidden_state, tile, sizes.outputs, after)
            store_output(at, tile, sizes, before, after)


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
    """Run all steps of one layer, tile by tile.

    `ends` counts a chain's tiles in a step, up to the end of each phase. `counters` starts as zeros.
    """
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
