"""The pointwise arithmetic of a step, forward and backward, with the gates in PyTorch's order.

The number of gates tells the cell: an LSTM has 4, a GRU 3, and a plain RNN 1.

A gate is the sum of two shares: the input's and the hidden state's. `kept` is an LSTM's cell state before the
step, or the hidden share of a GRU's new gate.
"""

import triton
import triton.language as tl


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return x / y for y from 1 up, within a rounding. IEEE's division has a branch, and is much slower."""
    inverse = 1 / y
    quotient = x * inverse
    return tl.where(y > 2.0**126, 0.0, tl.fma(tl.fma(-y, quotient, x), inverse, quotient))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return divide(1.0, 1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh within a few roundings. Near zero it takes five terms of Lambert's continued fraction."""
    size, square = tl.abs(x), x * x
    is_small = size < 0.625
    above = tl.where(is_small, size * square * (315 + 14 * square), 2.0)
    below = tl.where(is_small, 945 + square * (420 + 15 * square), 1 + tl.exp(2 * size))
    found = tl.where(is_small, size, 1.0) - divide(above, below)
    return tl.where(x < 0, -found, found)


@triton.jit
def run_cell(
    inputs: tl.tuple, hidden: tl.tuple, before: tl.tensor, cell: tl.tensor, RELU: tl.constexpr
) -> tl.tuple:
    """Return the gates' activations, a value to keep for the backward pass, and the next two states.

    `inputs` and `hidden` are the two shares of each gate. `before` and `cell` are the states so far.
    """
    kept = cell
    if len(inputs) == 4:
        in_gate, forget = sigmoid(inputs[0] + hidden[0]), sigmoid(inputs[1] + hidden[1])
        gates = in_gate, forget, tanh(inputs[2] + hidden[2]), sigmoid(inputs[3] + hidden[3])
        cell = tl.fma(forget, kept, in_gate * gates[2])
        after = gates[3] * tanh(cell)
    elif len(inputs) == 3:
        kept, reset, update = hidden[2], sigmoid(inputs[0] + hidden[0]), sigmoid(inputs[1] + hidden[1])
        gates = reset, update, tanh(tl.fma(reset, kept, inputs[2]))
        after = tl.fma(update, before - gates[2], gates[2])
    else:
        total = inputs[0] + hidden[0]
        after = tl.where(total < 0, 0.0, total) if RELU else tanh(total)
        gates = (after,)
    return gates, kept, after, cell


@triton.jit
def differentiate_cell(
    grad: tl.tensor,
    carried: tl.tensor,
    gates: tl.tuple,
    kept: tl.tensor,
    before: tl.tensor,
    RELU: tl.constexpr,
) -> tl.tuple:
    """Return the gradients of the gates' two shares, and what is `carried` on to the step before.

    That is the gradient of an LSTM's cell state, or what a GRU's update gate lets through of `grad`.
    """
    if len(gates) == 4:
        in_gate, forget, new, out_gate = gates
        cell_tanh = tanh(tl.fma(forget, kept, in_gate * new))
        carried += grad * out_gate * (1 - cell_tanh * cell_tanh)
        grads = (
            carried * new * (in_gate * (1 - in_gate)),
            carried * kept * (forget * (1 - forget)),
            carried * in_gate * (1 - new * new),
            grad * cell_tanh * (out_gate * (1 - out_gate)),
        )
        of_hidden, carried = grads, carried * forget
    elif len(gates) == 3:
        reset, update, new = gates
        grad += carried
        of_new = grad * (1 - update) * (1 - new * new)
        grads = of_new * kept * (reset * (1 - reset)), grad * (before - new) * (update * (1 - update)), of_new
        of_hidden, carried = (grads[0], grads[1], of_new * reset), grad * update
    else:
        grads = (tl.where(gates[0] <= 0, 0.0, grad) if RELU else grad * (1 - gates[0] * gates[0]),)
        of_hidden = grads
    return grads, of_hidden, carried
