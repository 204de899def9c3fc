"""The kernel for a small layer. A program runs one sequence, with the whole weight in its registers.

What does not fit there spills to the SM's own cache. The products are plain FMA, and no program waits for
another.

A row is one sequence at one step, and a turn counts a pass's steps in its own order. `at` holds the layer's
buffers, and `FORM` is the plan. `starts` has the first row of each step of a packed sequence. `kept` is an
LSTM's cell state before the step, or the hidden share of a GRU's new gate.

`FORM.n` is the number of units, padded to a power of two. `whole` is the sequence's place among the states.
In the backward pass the argument `sums` holds the hidden state's gradient. `carried` is the gradient that
reaches the step before without a product: that of an LSTM's cell state, or a GRU's through its update gate.
"""

import triton
import triton.language as tl

from dotwise.ops.recurrent.kernels.addressing import (
    Buffers,
    Sizes,
    Tile,
    find_place,
    load_bias,
    load_gates,
    load_row,
    load_saved,
    load_state,
    save_cell,
    store_grads,
    store_output,
    store_state,
)
from dotwise.ops.recurrent.kernels.cells import differentiate_cell, run_cell


@triton.jit
def open_row(turn: tl.tensor, starts: tl.tensor, sizes: Sizes, FORM: tl.constexpr) -> Tile:
    """Return this program's row at that turn, which is all masked if its sequence lacks the step."""
    place = find_place(tl.minimum(turn, sizes.steps - 1), tl.program_id(0), starts, sizes, FORM)
    columns = tl.arange(0, FORM.n)
    rows = place.row.to(tl.int64) * sizes.directions + place.direction
    states = place.direction * sizes.batch + place.sequence
    return Tile(rows, states, columns, columns < tl.where(place.count > 0, sizes.units, 0))


@triton.jit
def join_gates(x: tl.tuple) -> tl.tensor:
    """Join three or four gates along two new axes. They then share the barriers of each exchange."""
    return tl.join(tl.join(x[0], x[1]), tl.join(x[2], x[len(x) - 1]))


@triton.jit
def split_gates(x: tl.tensor) -> tl.tuple:
    """Undo `join_gates`, and return four gates. A GRU's last is repeated."""
    low, high = tl.split(x)
    first, second = tl.split(low)
    third, fourth = tl.split(high)
    return first, second, third, fourth


@triton.jit
def load_weight(weight: tl.tensor, units: tl.tensor, strides: tl.tuple, N: tl.constexpr) -> tl.tensor:
    """Load a gate's weight as a matrix of terms by results, with a warp's lanes along the results.

    Each thread then adds up its own terms. The load is flat, since Triton 3.6 and 3.9 lay out a matrix of
    unknown strides in opposite orders.
    """
    terms, results = tl.arange(0, N * N) // N, tl.arange(0, N * N) % N
    inside = (results < units) & (terms < units)
    return tl.reshape(tl.load(weight + results * strides[0] + terms * strides[1], inside, 0.0), (N, N))


@triton.jit
def multiply_forward(weights: tl.tuple, state: tl.tensor) -> tl.tuple:
    """Return each gate's weight times the state."""
    if len(weights) == 1:
        sums = (tl.sum(weights[0] * state[:, None], 0),)
    else:
        sums = split_gates(tl.sum(join_gates(weights) * state[:, None, None, None], 0))
    return sums


@triton.jit
def multiply_backward(weights: tl.tuple, grads: tl.tuple) -> tl.tensor:
    """Return the sum of each gate's weight times its gradient."""
    if len(weights) == 1:
        sums = multiply_forward(weights, grads[0])
    else:
        sums = split_gates(tl.sum(join_gates(weights) * join_gates(grads)[:, None, :, :], 0))
    total = sums[0]
    for gate in tl.static_range(1, len(weights)):
        total += sums[gate]
    return total


@triton.jit
def run_forward(
    at: Buffers, weights: tl.tuple, whole: Tile, starts: tl.tensor, sizes: Sizes, FORM: tl.constexpr
) -> None:
    """Run all steps of one sequence, and leave its last states in place of the first."""
    units, direction, biases = sizes.units, tl.program_id(0) % sizes.directions, ()
    for gate in tl.static_range(len(weights)):
        biases = biases + (load_bias(at, direction * FORM.gates + gate, whole.columns, sizes),)
    state, cell = load_state(at.hidden_state, whole, units), load_state(at.cell_state, whole, units)
    tile = open_row(tl.cast(0, tl.int32), starts, sizes, FORM)
    inputs = load_gates(at.gates, tile, units, FORM)
    for turn in tl.range(sizes.steps, num_stages=1):
        # The next step's loads are under way while this one is computed.
        next_tile = open_row(turn + 1, starts, sizes, FORM)
        next_inputs = load_gates(at.gates, next_tile, units, FORM)
        sums = multiply_forward(weights, state)
        hidden = ()
        for gate in tl.static_range(len(weights)):
            hidden = hidden + (sums[gate] + biases[gate],)
        gates, kept, after, next_cell = run_cell(inputs, hidden, state, cell, FORM.relu)
        store_output(at, tile, sizes, state, after)
        save_cell(at, tile, sizes, gates, kept)
        state, cell = tl.where(tile.inside, after, state), tl.where(tile.inside, next_cell, cell)
        tile, inputs = next_tile, next_inputs
    store_state(at.hidden_state, whole, units, state)
    if FORM.gates == 4:
        store_state(at.cell_state, whole, units, cell)


@triton.jit
def run_backward(
    at: Buffers,
    weights: tl.tuple,
    sums: tl.tensor,
    whole: Tile,
    starts: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
) -> None:
    """Run one sequence's steps in reverse, and leave the gradients of its first states."""
    units = sizes.units
    grad, carried = load_state(sums, whole, units), load_state(at.cell_state, whole, units)
    tile = open_row(tl.cast(0, tl.int32), starts, sizes, FORM)
    gates, kept, before = load_saved(at, tile, units, FORM)
    of_output = load_row(at.hidden, tile, units)
    for turn in tl.range(sizes.steps, num_stages=1):
        next_tile = open_row(turn + 1, starts, sizes, FORM)
        saved, next_output = load_saved(at, next_tile, units, FORM), load_row(at.hidden, next_tile, units)
        grads, of_hidden, passed = differentiate_cell(
            grad + of_output, carried, gates, kept, before, FORM.relu
        )
        store_grads(at, tile, units, grads, of_hidden)
        grad = tl.where(tile.inside, multiply_backward(weights, of_hidden), grad)
        carried = tl.where(tile.inside, passed, carried)
        gates, kept, before = saved
        tile, of_output = next_tile, next_output
    store_state(sums, whole, units, grad)
    store_state(at.cell_state, whole, units, carried)


@triton.jit
def dotwise_recurrent_resident(
    at: Buffers,
    weight: tl.tensor,
    sums: tl.tensor,
    starts: tl.tensor,
    sizes: Sizes,
    strides: tl.tuple,
    FORM: tl.constexpr,
) -> None:
    """Run one pass over one sequence in one direction, with the hidden weight held in registers.

    `strides` has a gate's strides along the product's results and along its sums. Neither is compiled in, so
    that no thread loads a vector of neighbouring results.
    """
    units, columns, weights = sizes.units, tl.arange(0, FORM.n), ()
    direction, sequence = tl.program_id(0) % sizes.directions, tl.program_id(0) // sizes.directions
    for gate in tl.static_range(tl.constexpr(FORM.gates)):
        own = weight + (direction * FORM.gates + gate) * units * units
        weights = weights + (load_weight(own, units, strides, FORM.n),)
    whole = Tile(sequence, direction * sizes.batch + sequence, columns, columns < units)
    if FORM.backward:
        run_backward(at, weights, sums, whole, starts, sizes, FORM)
    else:
        run_forward(at, weights, whole, starts, sizes, FORM)
