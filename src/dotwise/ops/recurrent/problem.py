"""A call of a recurrent layer, reduced to numbers."""

from typing import NamedTuple

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
"""The number of gates of each cell, by the name of its operator in aten."""


class Problem(NamedTuple):
    cell: str
    steps: int
    batch: int
    rows: int
    """The number of steps of all sequences together, which is under steps * batch if their lengths differ."""
    inputs: int
    units: int
    projection: int
    """The size to which an LSTM projects its hidden state, or 0."""
    layers: int
    directions: int

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def outputs(self) -> int:
        """The size of the hidden state."""
        return self.projection or self.units

    @property
    def layer_inputs(self) -> list[int]:
        """The size of each layer's input."""
        return [self.inputs, *[self.directions * self.outputs] * (self.layers - 1)]

    def products(self, backward: bool) -> list[tuple[int, int]]:
        """Return N and K of a step's product with the hidden weight, and of that with any projection."""
        shapes = [(self.gates * self.units, self.outputs)]
        shapes += [(self.projection, self.units)] if self.projection else []
        return [(k, n) if backward else (n, k) for n, k in shapes]

    def gate_bytes(self, backward: bool) -> int:
        """Return the bytes of the gates that the products over all steps write, or backward read."""
        return (4, 16)[backward] * self.layers * self.rows * self.directions * self.gates * self.units

    def flops(self, backward: bool) -> float:
        weights = self.gates * self.units * sum(self.layer_inputs)
        weights += self.layers * sum(n * k for n, k in self.products(False))
        return 2.0 * (1 + backward) * self.rows * self.directions * weights
