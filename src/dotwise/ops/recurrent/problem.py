"""A call of a recurrent layer, reduced to numbers."""

from typing import NamedTuple

GATES_OF_CELL = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
"""The number of gates of each cell, by the name of its operator in aten."""


class Problem(NamedTuple):
    """The sizes and options of a recurrent call, which are all that routing looks at."""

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
        return GATES_OF_CELL[self.cell]

    @property
    def outputs(self) -> int:
        """The size of the hidden state."""
        return self.projection or self.units

    @property
    def vector(self) -> int:
        """How many values of a state can be read at a time. Two are over twice as fast as one."""
        return next(each for each in (4, 2, 1) if not (self.units % each or self.outputs % each))

    @property
    def is_ragged(self) -> bool:
        """Whether the sequences differ in length."""
        return self.rows < self.steps * self.batch

    @property
    def layer_inputs(self) -> list[int]:
        """The size of each layer's input."""
        return [self.inputs, *[self.directions * self.outputs] * (self.layers - 1)]

    def products(self, backward: bool) -> list[tuple[int, int]]:
        """Return N and K of a step's product with the hidden weight, and of that with any projection."""
        shapes = [(self.gates * self.units, self.outputs)]
        shapes += [(self.projection, self.units)] if self.projection else []
        return [(k, n) if backward else (n, k) for n, k in shapes]

    @property
    def gate_values(self) -> int:
        """The number of the gates' values in all layers."""
        return self.layers * self.rows * self.directions * self.gates * self.units

    @property
    def step_flops(self) -> float:
        """The FLOPs of a pass's products that depend on the step before."""
        weights = sum(n * k for n, k in self.products(backward=False))
        return 2.0 * self.layers * self.rows * self.directions * weights

    def flops(self, backward: bool) -> float:
        of_inputs = 2.0 * self.gate_values / self.layers * sum(self.layer_inputs)
        return (1 + backward) * (of_inputs + self.step_flops)
