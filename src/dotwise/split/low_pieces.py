"""Flags that tell which rows have a low piece other than zero, so that the others' products can be skipped.

Values that came from 16 bits, small whole numbers and masks have none. Skipping changes no bit, since those
products would add zeros. Each flag lies after the flag that says whether the same rows are unusual.

A value's low piece is what its first piece leaves over. A flag is raised by storing the call's `epoch`, a
number that differs from one call to the next.
"""

import triton
import triton.language as tl

from dotwise.split.statistics import load_flags, store_flags


@triton.jit
def flag_low_pieces(flags: tl.tensor, epoch: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr) -> None:
    """Record that some of the `ROWS` rows from `offset` on have a low piece, by storing the call's
    `epoch`."""
    store_flags(flags + 1, epoch, offset, ROWS)


@triton.jit
def load_low_flags(flags: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Load the two flags that cover the `FLAG_ROWS` rows from `offset` on."""
    return load_flags(flags + 1, offset)
