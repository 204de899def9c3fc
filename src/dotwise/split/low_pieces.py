"""Flags that tell which rows have a low piece other than zero, so that the others' products can be skipped.

Values that came from 16 bits, small whole numbers and masks have none. Skipping changes no bit, since those
products would add zeros. Each flag lies after the flag that says whether the same rows are unusual.
"""

import triton
import triton.language as tl

from dotwise.split.statistics import FLAG_ROWS, ROW_FLAGS


@triton.jit
def flag_low_pieces(flags: tl.tensor, epoch: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr) -> None:
    tl.store(flags + ROW_FLAGS + 1 + offset // FLAG_ROWS * 2, epoch)
    tl.store(flags + ROW_FLAGS + 1 + (offset + ROWS - 1) // FLAG_ROWS * 2, epoch)


@triton.jit
def load_low_flags(flags: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Load the two flags that cover the `FLAG_ROWS` rows from `offset` on."""
    first, last = offset // FLAG_ROWS * 2, (offset + FLAG_ROWS - 1) // FLAG_ROWS * 2
    return tl.load(flags + ROW_FLAGS + 1 + first), tl.load(flags + ROW_FLAGS + 1 + last)


@triton.jit
def is_either_up(loaded: tl.tuple, epoch: tl.tensor) -> tl.tensor:
    return (loaded[0] == epoch) | (loaded[1] == epoch)
