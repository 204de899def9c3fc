"""The constants of attention's guard, dropout and bound, as docs/bounds.md derives them.

A value is faint if it is so small beside its scale that its pieces lose bits. The guard recomputes the rows
that those may have spoiled. A lifted piece is scaled up by itself, and so needs a sum of its own. `U` is
float32's unit roundoff, and a `Unit` the model of one kind of tensor core.
"""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

from dotwise.numerics.bounds import U, dot_bound, splitting_bound
from dotwise.numerics.schemes import FP16X1, FP16X3, Scheme
from dotwise.numerics.units import Unit

ATTENTION_SCHEMES = {scheme.name: replace(scheme, lifted=False) for scheme in (FP16X3, FP16X1)}
"""The schemes that attention has, as its kernels cut them. Registers hold no second sum for lifted pieces."""

LONGEST_BLOCK = 128
"""The most tokens whose weights share a scale, and are summed in the tensor core together."""

SHORTEST_BLOCK = 16
"""The fewest tokens in a block, which gives the most roundings between blocks."""

MOST_SCORE_LOSS = 2.0**-12
"""The most that faint values may cost a score, however large its row's scores are.

That also keeps every score under 2^26, where a rounding cannot make its exponential overflow or vanish.
"""

LSE_ROUNDING = 2.0**-21
"""Rounding moves a saved log-sum-exp by at most `LSE_ROUNDING * (abs(lse) + 1)`.

A backward pass that finds a larger gap to its own total has been given only some of that row's keys.
"""

SPLITMIX64_FACTORS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
"""The three factors of SplitMix64, as signed numbers. It turns a seed and a token into a code for dropout."""


def guard_share(scheme: Scheme) -> float:
    """Return the relative error that faint values may cause in a row before it is recomputed."""
    return 2 * splitting_bound(scheme)


def dropout_threshold(probability: float) -> int:
    """Return the least product of a query's and a key's codes, as an int32, for which a weight is kept."""
    return min(round(probability * 2**32), 2**32 - 1) - 2**31


class Bound(NamedTuple):
    """The three parts of attention's bound, each relative to the magnitudes of a sum's terms."""

    score: float
    """The error of a sum over a head's channels, and of the exponential that follows."""
    sum: float
    """The error of a sum over tokens, and of the division that follows."""
    share: float
    """The error that the guard lets pass."""


def attention_bound(scheme: Scheme, channels: int, tokens: int, unit: Unit | None = None) -> Bound:
    """Return the bound for sums of at most these lengths.

    A scheme with no pieces gives the bound of unfused float32.
    """
    # Scaling a score, adding its bias, taking its row's largest off, and the exponential's 2 ulp.
    around = 10 * U
    if not scheme.pieces:
        return Bound(channels * U + around, (2 * tokens + 2) * U, 0.0)
    # The corrections are summed first, while they are small. A lone product never leaves the tensor core.
    stay = min(tokens, LONGEST_BLOCK) if scheme.steps else tokens
    # For each block, the sum and the row's total are rounded once each, and may be rescaled.
    blocks = (7 * ceil(tokens / SHORTEST_BLOCK) + 12) * U
    return Bound(
        dot_bound(scheme, channels, unit) + around,
        dot_bound(scheme, stay, unit) + blocks,
        guard_share(scheme),
    )
