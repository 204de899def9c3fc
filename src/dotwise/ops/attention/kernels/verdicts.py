"""The guard's state: a flag for the whole call, and then three int32 for each key head.

Those three are the head's flag, and the bits of two allowances that the dQ kernel leaves for the dK and dV
kernel. An allowance is the largest scale that a tile may have before its faint values, whose pieces lose
bits, count as harmful. One is for the scores, and one for dP, the gradients of the weights. A flagged head is
recomputed in float64.
"""

import triton
import triton.language as tl

from dotwise.language.rounding import INFINITY_BITS

# Each key head has three int32: its flag first, and then the two allowances at `SCORES_FIELD` and `DP_FIELD`.
VERDICT_FIELDS = tl.constexpr(3)
SCORES_FIELD, DP_FIELD = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def find_verdict(verdicts: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    """Return a pointer to a key head's flag, which its two allowances follow."""
    return verdicts + 1 + key_head.to(tl.int64) * VERDICT_FIELDS


@triton.jit
def clear_verdict(verdicts: tl.tensor, key_head: tl.tensor) -> None:
    """Lower a key head's flag and set its allowances to Inf. Head 0 also lowers the call's flag."""
    if key_head == 0:
        tl.store(verdicts, 0)
    for field in tl.static_range(VERDICT_FIELDS):
        tl.store(find_verdict(verdicts, key_head) + field, INFINITY_BITS * (field > 0))


@triton.jit
def flag_unless(passed: tl.tensor, verdicts: tl.tensor, key_head: tl.tensor) -> None:
    """Raise the flags if any row has not passed.

    Each row stores for itself, so that no warp waits for another.
    """
    zeros = passed.to(tl.int32) * 0
    tl.store(verdicts + zeros, zeros + 1, passed == 0)
    tl.store(find_verdict(verdicts, key_head) + zeros, zeros + 1, passed == 0)


@triton.jit
def lower_allowance(verdicts: tl.tensor, key_head: tl.tensor, FIELD: tl.constexpr, rows: tl.tensor) -> None:
    """Lower a key head's allowance to that of these rows.

    An atomic minimum gives the same bits in any order.
    """
    bits = rows.to(tl.int32, bitcast=True)
    tl.atomic_min(find_verdict(verdicts, key_head) + FIELD + bits * 0, bits, sem="relaxed")


@triton.jit
def load_allowance(verdicts: tl.tensor, key_head: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(find_verdict(verdicts, key_head) + FIELD).to(tl.float32, bitcast=True)
