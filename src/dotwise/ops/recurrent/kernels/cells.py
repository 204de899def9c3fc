"""The pointwise part of a step, forward and backward, with the gates in PyTorch's order.

`FORM.gates` tells the cell: an LSTM has 4, a GRU 3, and a plain RNN 1.
"""

import triton
import triton.language as tl

from dotwise.ops.recurrent.kernels.addressing import (
    Buffers,
    Product,
    Sizes,
    Tile,
    add_slices,
    load_row,
    load_state,
    store_row,
    store_state,
)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, 1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh within a few roundings. Near zero it takes five terms of Lambert's continued fraction."""
    size, square = tl.abs(x), x * x
    is_small = size < 0.625
    above = tl.where(is_small, size * square * (315 + 14 * square), 2.0)
    below = tl.where(is_small, 945 + square * (420 + 15 * square), 1 + tl.exp(2 * size))
    found = tl.where(is_small, size, 1.0) - tl.div_rn(above, below)
    return tl.where(x < 0, -found, found)


@triton.jit
def load_gates(x: tl.tensor, tile: Tile, units: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    gates = ()
    for gate in tl.static_range(tl.constexpr(FORM.gates)):
        gates = gates + (load_row(x + gate * units, tile, FORM.gates * units),)
    return gates


@triton.jit
def store_gates(x: tl.tensor, tile: Tile, units: tl.tensor, gates: tl.tuple) -> None:
    for gate in tl.static_range(len(gates)):
        store_row(x + gate * units, tile, len(gates) * units, gates[gate])


@triton.jit
def run_cell(
    at: Buffers,
    sums: tl.tensor,
    product: Product,
    tile: Tile,
    direction: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
) -> None:
    """Turn the hidden state's product into the gates, and those into the next state."""
    units, hidden = sizes.units, ()
    inputs = load_gates(at.gates, tile, units, FORM)
    for gate in tl.static_range(tl.constexpr(FORM.gates)):
        biases = at.bias + (direction * FORM.gates + gate) * units + tile.columns
        bias = tl.load(biases, tile.columns < units * sizes.has_bias, 0.0)
        hidden = hidden + (add_slices(sums + gate * units, product, tile, sizes, FORM) + bias,)
    before = 0.0 if FORM.projected else load_state(at.hidden_state, tile, units)

    if FORM.gates == 4:
        kept = load_state(at.cell_state, tile, units)
        opened, forget = sigmoid(inputs[0] + hidden[0]), sigmoid(inputs[1] + hidden[1])
        gates = opened, forget, tanh(inputs[2] + hidden[2]), sigmoid(inputs[3] + hidden[3])
        cell = tl.fma(forget, kept, opened * gates[2])
        store_state(at.cell_state, tile, units, cell)
        after = gates[3] * tanh(cell)
    elif FORM.gates == 3:
        kept, reset, update = hidden[2], sigmoid(inputs[0] + hidden[0]), sigmoid(inputs[1] + hidden[1])
        gates = reset, update, tanh(tl.fma(reset, kept, inputs[2]))
        after = tl.fma(update, before - gates[2], gates[2])
    else:
        total = inputs[0] + hidden[0]
        after = tl.where(total < 0, 0.0, total) if FORM.relu else tanh(total)
        gates = (after,)

    if sizes.is_saving:
        store_gates(at.gates, tile, units, gates)
        if FORM.gates > 1:
            store_row(at.kept, tile, units, kept)
    if FORM.projected:
        store_row(at.projected, tile, units, after)
    else:
        emit(at, tile, sizes, before, after)


@triton.jit
def emit(at: Buffers, tile: Tile, sizes: Sizes, before: tl.tensor, after: tl.tensor) -> None:
    """Store the hidden state that a step has given."""
    store_state(at.hidden_state, tile, sizes.outputs, after)
    store_row(at.hidden, tile, sizes.outputs, after)
    if sizes.is_saving:
        store_row(at.previous, tile, sizes.outputs, before)


@triton.jit
def collect(
    at: Buffers, sums: tl.tensor, product: Product, tile: Tile, sizes: Sizes, FORM: tl.constexpr
) -> tl.tensor:
    """Return the hidden state's gradient, from the output and from the step after it."""
    return add_slices(sums, product, tile, sizes, FORM) + load_row(at.hidden, tile, sizes.outputs)


@triton.jit
def differentiate_cell(
    at: Buffers, grad: tl.tensor, tile: Tile, units: tl.tensor, FORM: tl.constexpr
) -> None:
    """Turn the gradient of a cell's result into those of its gates."""
    gates = load_gates(at.gates, tile, units, FORM)
    if FORM.gates > 1:
        kept, carried = load_row(at.kept, tile, units), load_state(at.cell_state, tile, units)
    if FORM.gates == 4:
        opened, forget, new, shown = gates
        squashed = tanh(tl.fma(forget, kept, opened * new))
        carried += grad * shown * (1 - squashed * squashed)
        store_state(at.cell_state, tile, units, carried * forget)
        grads = (
            carried * new * (opened * (1 - opened)),
            carried * kept * (forget * (1 - forget)),
            carried * opened * (1 - new * new),
            grad * squashed * (shown * (1 - shown)),
        )
    elif FORM.gates == 3:
        reset, update, new = gates
        grad += carried
        of_new = grad * (1 - update) * (1 - new * new)
        of_update = grad * (load_row(at.previous, tile, units) - new) * (update * (1 - update))
        grads = of_new * kept * (reset * (1 - reset)), of_update, of_new
        store_state(at.cell_state, tile, units, grad * update)
        store_gates(at.hidden_grads, tile, units, (grads[0], of_update, of_new * reset))
    else:
        grads = (tl.where(gates[0] <= 0, 0.0, grad) if FORM.relu else grad * (1 - gates[0] * gates[0]),)
    store_gates(at.input_grads, tile, units, grads)
