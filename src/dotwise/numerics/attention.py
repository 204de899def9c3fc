"""The constants of attention's guard, dropout and bound, as docs/bounds.md derives them."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

from dotwise.numerics.bounds import U, dot_bound, splitting_bound
from dotwise.numerics.schemes import FP16X1, FP16X3, Scheme
from dotwise.numerics.units import Unit

FUSED = {scheme.name: replace(scheme, lifted=False) for scheme in (FP16X3, FP16X1)}
"""The schemes that attention has, as its kernels cut them. Registers hold no second sum for lifted pieces."""

LONGEST_BLOCK = 128
"""The most tokens whose weights share a scale, and stay in the matrix unit together."""

SHORTEST_BLOCK = 16

MOST_SCORE_LOSS = 2.0**-12
"""Faint values may cost a score no more, however large its row's scores are.

That also keeps every score under 2^26, where a rounding cannot make its exponential overflow or vanish.
"""

LSE_ROUNDING = 2.0**-21
"""Rounding moves a saved log-sum-exp by at most `LSE_ROUNDING * (abs(lse) + 1)`.

A backward pass that finds a larger gap to its own total has been given only some of that row's keys.
"""

MIXERS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
"""The three factors of SplitMix64, as signed numbers. It turns a seed and a token into a code for dropout."""


def guard_share(scheme: Scheme) -> float:
    """What faint values may cost a row, relative to it, before it is recomputed."""
    return 2 * splitting_bound(scheme)


def dropout_threshold(probability: float) -> int:
    """A weight is kept if the product of its query's and its key's codes, as an int32, is at least this."""
    return min(round(probability * 2**32), 2**32 - 1) - 2**31


class Bound(NamedTuple):
    """Each is relative to the magnitudes of a sum's terms."""

    score: float
    """Of a sum over a head's channels, and of the exponential that follows."""
    sum: float
    """Of a sum over tokens, and of the division that follows."""
    share: float
    """The guard's."""


def attention_bound(scheme: Scheme, channels: int, tokens: int, unit: Unit | None = None) -> Bound:
    """For sums of at most these lengths. A scheme with no pieces gives that of unfused float32."""
    # Scaling a score, adding its bias, taking its row's largest off, and the exponential's 2 ulp.
    around = 10 * U
    if not scheme.pieces:
        return Bound(channels * U + around, (2 * tokens + 2) * U, 0.0)
    # The corrections are summed first, while they are small. A lone product stays in the unit throughout.
    stay = min(tokens, LONGEST_BLOCK) if scheme.steps else tokens
    # For each block, the sum and the row's total are rounded once each, and may be rescaled.
    blocks = (7 * ceil(tokens / SHORTEST_BLOCK) + 12) * U
    return Bound(
        dot_bound(scheme, channels, unit) + around,
        dot_bound(scheme, stay, unit) + blocks,
        guard_share(scheme),
    )
