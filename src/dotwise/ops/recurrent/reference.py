"""A recurrent layer step by step in PyTorch operations, which can be differentiated any number of times.

It runs a scheme on a CPU, gives second derivatives, and in float64 judges the kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.ops.recurrent.arguments import Arguments, Weights

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A function that computes as `torch.nn.functional.linear` does."""


class Step(NamedTuple):
    """The values of one step: the gates' activations, and the hidden state before and after it.

    `kept` is an LSTM's cell state before the step, or the hidden share of a GRU's new gate.
    """

    gates: tuple[Tensor, ...]
    kept: Tensor
    previous: Tensor
    hidden: Tensor
    states: Sequence[Tensor]
    """The states of all sequences, of which those without this step have kept theirs."""


def draw_masks(given: Arguments, rows: int, width: int) -> list[Tensor]:
    """Draw which outputs of each layer but the last are kept by dropout."""
    count = given.layers - 1 if given.is_training and given.dropout else 0
    return [
        given.input.new_empty(rows, width, dtype=torch.bool).bernoulli_(1 - given.dropout)
        for _ in range(count)
    ]


def apply_dropout(x: Tensor, mask: Tensor, dropout: float) -> Tensor:
    """Apply dropout with this mask of the values that are kept."""
    return (x * mask).mul_(1 / (1 - dropout) if dropout < 1 else 0)


def run_layers(given: Arguments, masks: Sequence[Tensor], linear: Linear) -> tuple[Tensor, ...]:
    """Return the output and the last states, as aten's operators do."""
    x, batch, finals = given.as_rows(given.input), given.states[0].shape[1], list[Sequence[Tensor]]()
    sizes = [batch] * (len(x) // batch) if given.batch_sizes is None else given.batch_sizes.tolist()
    for number, layer in enumerate(given.weights()):
        x, outputs = apply_dropout(x, masks[number - 1], given.dropout) if number and masks else x, []
        for direction, weights in enumerate(layer):
            order, states = -1 if direction else 1, [each[len(finals)] for each in given.states]
            shares = linear(x, weights.input, weights.input_bias).split(sizes)
            steps = list(run_direction(given.cell, shares[::order], states, weights, linear))
            outputs.append(torch.cat([each.hidden for each in steps[::order]]))
            finals.append(steps[-1].states)
        x = torch.cat(outputs, 1)
    return given.from_rows(x), *map(torch.stack, zip(*finals, strict=True))


def run_direction(
    cell: str, shares: Sequence[Tensor], states: Sequence[Tensor], weights: Weights, linear: Linear
) -> Iterator[Step]:
    """Run one direction of a layer, given the input's share of the gates at each step."""
    for share in shares:
        previous, kept = states[0][: len(share)], states[-1][: len(share)]
        hidden = linear(previous, weights.hidden, weights.hidden_bias)
        gates: tuple[Tensor, ...]
        if cell == "lstm":
            in_gate, forget, new, out_gate = (share + hidden).chunk(4, 1)
            gates = in_gate.sigmoid(), forget.sigmoid(), new.tanh(), out_gate.sigmoid()
            inner = gates[1] * kept + gates[0] * gates[2]
            hidden = gates[3] * inner.tanh()
            updated = [
                hidden if weights.projection is None else linear(hidden, weights.projection, None),
                inner,
            ]
        elif cell == "gru":
            *of_hidden, kept = hidden.chunk(3, 1)
            *of_input, new = share.chunk(3, 1)
            reset, update = ((x + y).sigmoid() for x, y in zip(of_hidden, of_input, strict=True))
            gates = reset, update, (new + reset * kept).tanh()
            updated = [gates[2] + update * (previous - gates[2])]
        else:
            gates = ((share + hidden).relu() if cell == "rnn_relu" else (share + hidden).tanh(),)
            updated = [*gates]
        states = [
            x if len(x) == len(y) else torch.cat([x, y[len(x) :]])
            for x, y in zip(updated, states, strict=True)
        ]
        yield Step(gates, kept, previous, updated[0], states)


def differentiate(
    run: Callable[[Arguments], Sequence[Tensor]], given: Arguments, wanted: Sequence[bool]
) -> Callable[[Sequence[Tensor | None]], list[Tensor | None]]:
    """Run a forward pass now, and return a function that gives the `wanted` gradients of `given.tensors`.

    If gradients are on, as they are for a second derivative, these get a graph of their own.
    """
    with torch.enable_grad():
        # An alias apart for each use keeps a tied weight's two gradients apart.
        tensors = [
            x.view_as(x) if x.requires_grad else x.detach().requires_grad_(is_wanted)
            for x, is_wanted in zip(given.tensors, wanted, strict=True)
        ]
        outputs = run(given.with_tensors(tensors)._replace(is_training=True))

    def gradients(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        used = [(x, grad) for x, grad in zip(outputs, grads, strict=True) if grad is not None]
        leaves = [x for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
        results, grads = zip(*used, strict=True)
        found = iter(
            torch.autograd.grad(
                results,
                leaves,
                grads,
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                materialize_grads=True,
            )
        )
        return [next(found) if is_wanted else None for is_wanted in wanted]

    return gradients
