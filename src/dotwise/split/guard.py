"""The guard's test of one element, on the device. `host.py` states the same rule in PyTorch operations.

A value is **faint** if it is so small beside the largest of its row that its pieces lose bits, which costs a
scaled sum at most `SCHEME.loss`. The test reads four statistics of each row:

- its number of faint values;
- its `weight`, which bounds the sum of its scaled magnitudes;
- its `shift`, the exponent of its scale;
- its `term`, the place of its only nonzero value, or `NO_TERM` if it has none.

Faint values may cost an element `GUARD_SHARE * min(K, GUARD_TERMS)` of itself. An element that reaches
`NEAR_OVERFLOW` is recomputed, so that no rounding of ours decides what overflows.
"""

import triton
import triton.language as tl

from dotwise.numerics import schemes
from dotwise.split.pieces import unscale
from dotwise.split.statistics import NO_TERM, RowStatistics

GUARD_SHARE = tl.constexpr(schemes.GUARD_SHARE)
GUARD_TERMS = tl.constexpr(schemes.GUARD_TERMS)
NEAR_OVERFLOW = tl.constexpr(schemes.NEAR_OVERFLOW)


@triton.jit
def allowed_share(depth: tl.tensor) -> tl.tensor:
    """Return the share of an element that faint values may cost it, in a sum of this depth."""
    return tl.minimum(depth, GUARD_TERMS).to(tl.float32) * GUARD_SHARE


@triton.jit
def is_sound(
    product: tl.tensor, a: RowStatistics, b: RowStatistics, depth: tl.tensor, SCHEME: tl.constexpr
) -> tl.tensor:
    """Return whether the most that faint values may have cost an element is small beside that element."""
    faint = tl.minimum(a.faint, b.weight).to(tl.float32) + tl.minimum(b.faint, a.weight).to(tl.float32)
    # A faint value costs nothing against a row of zeros.
    loss = tl.where((a.term != NO_TERM) & (b.term != NO_TERM), faint * SCHEME.loss, 0.0)
    least = unscale(loss * (1 / allowed_share(depth)), a.shift, b.shift)
    return (least <= tl.abs(product)) & (tl.abs(product) < NEAR_OVERFLOW)
