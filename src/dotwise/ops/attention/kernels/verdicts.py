"""What the guard has found: a flag for the whole call, and then three int32 for each key head.

Those are its flag, and the bits of two allowances that its queries leave for the kernel of the keys.
"""

import triton
import triton.language as tl

FIELDS = tl.constexpr(3)
SCORES, SLOPES = tl.constexpr(1), tl.constexpr(2)
INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def find_verdict(verdicts: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    return verdicts + 1 + key_head.to(tl.int64) * FIELDS


@triton.jit
def clear_verdict(verdicts: tl.tensor, key_head: tl.tensor) -> None:
    if key_head == 0:
        tl.store(verdicts, 0)
    for field in tl.static_range(FIELDS):
        tl.store(find_verdict(verdicts, key_head) + field, INFINITY * (field > 0))


@triton.jit
def flag_unless(sound: tl.tensor, verdicts: tl.tensor, key_head: tl.tensor) -> None:
    """Each row speaks for itself, here and in `lower_allowance`, so that no warp waits for another."""
    zeros = sound.to(tl.int32) * 0
    tl.store(verdicts + zeros, zeros + 1, sound == 0)
    tl.store(find_verdict(verdicts, key_head) + zeros, zeros + 1, sound == 0)


@triton.jit
def lower_allowance(verdicts: tl.tensor, key_head: tl.tensor, FIELD: tl.constexpr, rows: tl.tensor) -> None:
    """A minimum is the same in any order."""
    bits = rows.to(tl.int32, bitcast=True)
    tl.atomic_min(find_verdict(verdicts, key_head) + FIELD + bits * 0, bits, sem="relaxed")


@triton.jit
def load_allowance(verdicts: tl.tensor, key_head: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(find_verdict(verdicts, key_head) + FIELD).to(tl.float32, bitcast=True)
