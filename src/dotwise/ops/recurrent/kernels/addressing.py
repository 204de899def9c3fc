"""The buffers of a recurrent layer, and the place of one step's work in them.

A **row** is one sequence at one step. Rows lie step by step, as in a packed sequence, and each holds the
values of all directions. A **state** holds the latest values of each direction and sequence.

A **chain** is one block of sequences in one direction, and a **turn** counts a pass's steps in its own order.

A gate is the sum of two shares: the input's and the hidden state's.

`FORM` is the plan. A chain has `FORM.m` sequences, and a cell's tile is `cell_m` sequences by `cell_n` units.
A cell has `FORM.gates` gates, and a product's K is cut into at most `FORM.slices` slices.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Buffers(NamedTuple):
    """The pointers that the cells use. One that a layer has no use for points at any tensor."""

    gates: Any
    """Rows of the input's share of the gates, which the forward pass replaces by their activations."""
    kept: Any
    """Rows of an LSTM's cell state before the step, or of the hidden share of a GRU's new gate."""
    previous: Any
    """Rows of the hidden state before the step."""
    hidden: Any
    """Rows of the layer's output, or backward of its gradient."""
    projected: Any
    """Rows of the projection's input, or backward of the gradient of its output."""
    bias: Any
    hidden_state: Any
    """The hidden state. The backward pass holds its gradient as the partial sums of a product instead."""
    cell_state: Any
    """An LSTM's cell state. Backward it is its gradient, or what a GRU's update gate lets through."""
    input_grads: Any
    """Rows of the gradient of the input's share of the gates."""
    hidden_grads: Any
    """Rows of the gradient of the hidden state's share, which differs from the input's only in a GRU."""


class Sizes(NamedTuple):
    """The sizes and switches of one layer, which a kernel reads at run time."""

    steps: Any
    batch: Any
    directions: Any
    units: Any
    """The number of hidden units."""
    outputs: Any
    """The size of the hidden state, which is that of the projection if there is one."""
    is_packed: Any
    has_bias: Any
    is_saving: Any
    """Whether the forward pass stores what a backward pass needs."""


class Product(NamedTuple):
    """A step's product of the batch with a weight. Each slice of K leaves its partial sums apart."""

    n: Any
    k: Any
    slice_k: Any
    slices: Any
    space: Any
    """The `Workspace` of the weight's pieces."""


class Place(NamedTuple):
    """Some sequences of one direction at one step."""

    direction: Any
    sequence: Any
    """The first of the sequences."""
    row: Any
    """That sequence's row."""
    count: Any
    """How many sequences from that one on are long enough to have this step."""


class Tile(NamedTuple):
    """A cell's tile. Its offsets count whole rows or states, and are multiplied by a buffer's width."""

    rows: Any
    """The offsets of the tile's sequences in a buffer of rows, which has one for every step."""
    states: Any
    """The offsets of those sequences in a state, which holds only the latest step."""
    columns: Any
    inside: Any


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
def open_tile(number: tl.tensor, place: Place, sizes: Sizes, width: tl.tensor, FORM: tl.constexpr) -> Tile:
    """Return a tile of the values of a place, which are `width` to a sequence."""
    DOWN: tl.constexpr = FORM.m // FORM.cell_m
    own = number % DOWN * FORM.cell_m + tl.arange(0, FORM.cell_m)[:, None]
    columns = number // DOWN * FORM.cell_n + tl.arange(0, FORM.cell_n)[None, :]
    rows = (place.row + own).to(tl.int64) * sizes.directions + place.direction
    states = place.direction * sizes.batch + place.sequence + own
    return Tile(rows, states, columns, (own < place.count) & (columns < width))


@triton.jit
def load_row(x: tl.tensor, tile: Tile, width: tl.tensor) -> tl.tensor:
    return tl.load(x + tile.rows * width + tile.columns, tile.inside, 0.0)


@triton.jit
def store_row(x: tl.tensor, tile: Tile, width: tl.tensor, values: tl.tensor) -> None:
    tl.store(x + tile.rows * width + tile.columns, values, tile.inside)


@triton.jit
def load_state(x: tl.tensor, tile: Tile, width: tl.tensor) -> tl.tensor:
    return tl.load(x + (tile.states * width + tile.columns), tile.inside, 0.0)


@triton.jit
def store_state(x: tl.tensor, tile: Tile, width: tl.tensor, values: tl.tensor) -> None:
    tl.store(x + (tile.states * width + tile.columns), values, tile.inside)


@triton.jit
def add_slices(sums: tl.tensor, product: Product, tile: Tile, sizes: Sizes, FORM: tl.constexpr) -> tl.tensor:
    """Add up a product's partial sums in a fixed order. Each slice lies as a state does."""
    total = load_state(sums, tile, product.n)
    for slice in tl.static_range(1, tl.constexpr(FORM.slices)):
        offsets = (slice * sizes.directions * sizes.batch + tile.states) * product.n + tile.columns
        total += tl.load(
            sums + offsets, tile.inside & (tl.full((1, 1), slice, tl.int32) < product.slices), 0.0
        )
    return total


@triton.jit
def load_gates(x: tl.tensor, tile: Tile, units: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Load a tile of each gate from a buffer of rows."""
    gates = ()
    for gate in tl.static_range(tl.constexpr(FORM.gates)):
        gates = gates + (load_row(x + gate * units, tile, FORM.gates * units),)
    return gates


@triton.jit
def store_gates(x: tl.tensor, tile: Tile, units: tl.tensor, gates: tl.tuple) -> None:
    for gate in tl.static_range(len(gates)):
        store_row(x + gate * units, tile, len(gates) * units, gates[gate])


@triton.jit
def load_bias(at: Buffers, gate: tl.tensor, columns: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Load the hidden share's bias of a gate, counted over all directions, or zeros if there is none."""
    return tl.load(at.bias + gate * sizes.units + columns, columns < sizes.units * sizes.has_bias, 0.0)


@triton.jit
def save_cell(at: Buffers, tile: Tile, sizes: Sizes, gates: tl.tuple, kept: tl.tensor) -> None:
    """Store the gates' activations and the kept value, if a backward pass will need them."""
    if sizes.is_saving:
        store_gates(at.gates, tile, sizes.units, gates)
        if len(gates) > 1:
            store_row(at.kept, tile, sizes.units, kept)


@triton.jit
def load_saved(at: Buffers, tile: Tile, units: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Load the gates, the kept value and the previous state, with any value for one that the cell lacks."""
    gates = load_gates(at.gates, tile, units, FORM)
    kept = load_row(at.kept, tile, units) if FORM.gates > 1 else gates[0]
    return gates, kept, load_row(at.previous, tile, units) if FORM.gates == 3 else kept


@triton.jit
def store_grads(at: Buffers, tile: Tile, units: tl.tensor, of_inputs: tl.tuple, of_hidden: tl.tuple) -> None:
    """Store the gradients of the gates' two shares. Only a GRU's differ."""
    store_gates(at.input_grads, tile, units, of_inputs)
    if len(of_hidden) == 3:
        store_gates(at.hidden_grads, tile, units, of_hidden)


@triton.jit
def store_output(at: Buffers, tile: Tile, sizes: Sizes, before: tl.tensor, after: tl.tensor) -> None:
    """Store a step's output, and the hidden state before it if a backward pass will need that."""
    store_row(at.hidden, tile, sizes.outputs, after)
    if sizes.is_saving:
        store_row(at.previous, tile, sizes.outputs, before)
