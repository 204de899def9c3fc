"""An estimate of the instructions that a float32 dot in a kernel's loop compiles to, and of their time.

The counts are read from the machine code of matmul and attention loops. A level takes the dot with the least
time, and `dotwise info` ranks precisions by it.

A scheme runs a main product, and its `corrections`, which are the products with a low piece. A target's
`speedups` are the rates of those matrix instructions over that of FMA. A guarded dot also scales its tiles,
and first tests whether they could overflow.
"""

from math import sqrt
from typing import NamedTuple

from dotwise.hardware import Dot, Instruction, Target
from dotwise.numerics.schemes import Scheme

LOAD = 4
"""The time to bring one value from shared memory, in vector instructions."""
FMA_LOAD = 2.5
"""The time to bring a value that FMA reads from shared memory. Several threads share that load."""
PIECE, PIECE_BY_HAND = 3, 6
"""The instructions to cut one piece off a value: in Triton's own modes, and in `tl_dot`'s."""
JOIN = 3
"""The instructions for each result, to join a split scheme's corrections, main product and accumulator."""
GUARDED_VALUE, GUARDED_RESULT, GUARDED_TILE = 8.5, 1, 150
"""A guarded dot's instructions: for each value, for each result, and for its reductions over all threads."""
GUARD_WAIT = 120
"""The time for which a guarded dot waits at its reductions' barriers, in vector instructions."""


class Cost(NamedTuple):
    """The instructions of one dot, and their estimated time."""

    matrix: int
    """The matrix instructions of the whole tile, counted in the instruction's least shape."""
    vector: int
    """The vector instructions of each thread."""
    time: float
    """The time of both and of the loads, in vector instructions of each thread."""


def estimate(
    target: Target, instruction: Instruction | None, dot: Dot, scheme: Scheme, by_hand: bool, guarded: bool
) -> Cost:
    """Estimate a dot's cost. `by_hand` says that `tl_dot` cuts the pieces, and not Triton."""
    # A tile that is smaller than the instruction takes the whole instruction's time.
    tile = dot.at_least(instruction.shape) if instruction else dot
    batch, threads = tile.batch or 1, tile.warps * target.lanes
    values = max(batch * (tile.m + tile.n) * tile.k / threads, 2)
    results = max(batch * tile.m * tile.n / threads, 1)

    if guarded:
        vector = values * GUARDED_VALUE + results * GUARDED_RESULT + GUARDED_TILE
    else:
        each_value = scheme.pieces * (PIECE_BY_HAND if by_hand else PIECE * (scheme.pieces > 1))
        vector = values * each_value + results * JOIN * bool(scheme.corrections)
    if instruction is None:
        vector += scheme.products * tile.k * results
        loads = scheme.products * tile.k * 2 * sqrt(results) * FMA_LOAD
        return Cost(0, round(vector), vector + loads + LOAD * values)

    m, n, k = instruction.shape
    matrix = scheme.products * batch * (tile.m // m) * (tile.n // n) * (tile.k // k)
    # Warps that have no part of the result repeat another's.
    repeats = max(m * n / (results * target.lanes * instruction.family.warps), 1)
    products = matrix * m * n * k / threads * repeats / getattr(target.speedups, instruction.type)
    waiting = GUARD_WAIT * (guarded and tile.warps > 1)
    return Cost(matrix, round(vector), vector + products + LOAD * values + waiting)
