"""The arguments of aten's recurrent operators, in one form for padded and for packed sequences.

`steps_of` gives the kernel that runs a composite operator as PyTorch's own steps.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.ops.recurrent.problem import GATES_OF_CELL, Problem
from dotwise.runtime.compat import dispatcher


class Weights(NamedTuple):
    """The parameters of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


class Arguments(NamedTuple):
    """A call's arguments. `cell` is aten's name for the layer, such as "lstm"."""

    cell: str
    input: Tensor
    batch_sizes: Tensor | None
    """The number of sequences at each step if they are packed, and otherwise None."""
    states: Sequence[Tensor]
    """The first hidden state, and an LSTM's first cell state."""
    parameters: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool
    is_batch_first: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that may need a gradient."""
        return [self.input, *self.states, *self.parameters]

    def with_tensors(self, tensors: Sequence[Any]) -> "Arguments":
        """Return the call with other values, in the order of `tensors`, in place of its own."""
        count = 1 + len(self.states)
        return self._replace(input=tensors[0], states=tensors[1:count], parameters=tensors[count:])

    def weights(self) -> list[list[Weights]]:
        """Return the parameters of each layer and direction."""
        directions = 1 + self.is_bidirectional
        size = len(self.parameters) // (self.layers * directions)
        groups = (self.parameters[i : i + size] for i in range(0, len(self.parameters), size))
        found = [Weights(*x) if self.has_biases else Weights(x[0], x[1], None, None, *x[2:]) for x in groups]
        return [found[i : i + directions] for i in range(0, len(found), directions)]

    def as_rows(self, x: Tensor) -> Tensor:
        """Return a tensor of the input's form with a row for each sequence and step, step by step."""
        if self.batch_sizes is not None:
            return x
        return (x.transpose(0, 1) if self.is_batch_first else x).flatten(0, 1)

    def from_rows(self, rows: Tensor) -> Tensor:
        """Undo `as_rows`, and return a tensor of the input's form."""
        if self.batch_sizes is not None:
            return rows
        x = rows.unflatten(0, (-1, self.states[0].shape[1]))
        return x.transpose(0, 1) if self.is_batch_first else x

    def by_torch(self) -> tuple[Tensor, ...]:
        """Run PyTorch's own steps of the operator, which on a GPU call cuDNN."""
        states = self.states if self.cell == "lstm" else self.states[0]
        options = states, self.parameters, *self[5:10]
        rest: tuple
        if self.batch_sizes is None:
            form, rest = "input", (*options, self.is_batch_first)
        else:
            form, rest = "data", (self.batch_sizes, *options)
        return dispatcher.steps_of(dispatcher.overload(f"{self.cell}.{form}"))(self.input, *rest)


def parse(cell: str, input: Tensor, *rest: Any) -> Arguments:
    """Take either overload's arguments. A packed sequence's batch sizes come before the states."""
    batch_sizes, (states, *others) = (rest[0], rest[1:]) if isinstance(rest[2], Sequence) else (None, rest)
    return Arguments(cell, input, batch_sizes, [states] if isinstance(states, Tensor) else states, *others)


def why_uncovered(given: Arguments) -> str | None:
    """Return why these tensors are PyTorch's whatever their sizes, or None."""
    device = given.input.device
    for x in given.tensors:
        if x.dtype is not torch.float32:
            return f"only float32 is routed, and this is {x.dtype}"
        if x.device != device or x.layout is not torch.strided or x.is_nested:
            return "the tensors are not dense, or are on different devices"
    return None


def describe_problem(given: Arguments) -> Problem | None:
    """Return the call as numbers, or None if PyTorch is to raise its own error or give empty results."""
    x, states, directions = given.input, given.states, 1 + given.is_bidirectional
    if len(states) != 1 + (given.cell == "lstm") or any(each.ndim != 3 for each in states):
        return None
    (_, batch, outputs), units = states[0].shape, states[-1].shape[2]
    steps = _count_steps(given, batch)
    if not (steps and x.numel() and units and outputs and given.layers > 0 and 0 <= given.dropout <= 1):
        return None
    sizes = x.numel() // x.shape[-1], x.shape[-1], units, outputs * (outputs != units)
    problem = Problem(given.cell, steps, batch, *sizes, given.layers, directions)
    gates = GATES_OF_CELL[given.cell] * units
    rest = [(gates, outputs), *[(gates,)] * (2 * given.has_biases), *[(outputs, units)] * (outputs != units)]
    shapes: list[tuple[int, ...]] = [
        (given.layers * directions, batch, size) for size in (outputs, units)[: len(states)]
    ]
    for size in problem.layer_inputs:
        shapes += [(gates, size), *rest] * directions
    return problem if [each.shape for each in given.tensors[1:]] == shapes else None


def _count_steps(given: Arguments, batch: int) -> int:
    """Return the length of the longest sequence, or 0 if the input does not hold such a batch."""
    shape, sizes = given.input.shape, given.batch_sizes
    if sizes is None:
        fits = len(shape) == 3 and shape[not given.is_batch_first] == batch
        return shape[given.is_batch_first] if fits else 0
    if len(shape) != 2 or sizes.ndim != 1 or not sizes.is_cpu or sizes.dtype is not torch.int64:
        return 0
    counts = sizes.tolist()
    fits = counts[:1] == [batch] and sum(counts) == shape[0] and counts[-1] > 0
    return len(counts) if fits and all(x >= y for x, y in pairwise(counts)) else 0
