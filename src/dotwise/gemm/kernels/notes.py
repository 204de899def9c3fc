"""What the guard must know of each row, noted while the row is split."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.gemm.kernels.addressing import Panel, load_block


class Notes(NamedTuple):
    shift: Any
    """The row was multiplied by 2^shift."""
    faint: Any
    """It holds at most this many faint values."""
    term: Any
    """The place along K of its only nonzero value; or SEVERAL, or EMPTY."""


FIELDS = tl.constexpr(len(Notes._fields))
SEVERAL = tl.constexpr(-1)
EMPTY = tl.constexpr(-2)


@triton.jit
def summarise(shift: tl.tensor, faint: tl.tensor, empty: tl.tensor, single: tl.tensor) -> Notes:
    """Notes in which a single term stands at place 0, until `store_notes` has looked for it."""
    return Notes(shift, faint, tl.where(empty, EMPTY, tl.where(single, 0, SEVERAL)))


@triton.jit
def store_notes(notes: tl.tensor, panel: Panel, taken: Notes, DEPTH: tl.constexpr) -> None:
    ROWS: tl.constexpr = taken.term.shape[0]
    term = taken.term
    # Single terms are rare, so they are sought in a pass of their own.
    if tl.max(term) >= 0:
        for k in tl.range(0, panel.depth, DEPTH, num_stages=1):
            places = tl.where(load_block(panel, k, ROWS, DEPTH) != 0, k + tl.arange(0, DEPTH)[None, :], 0)
            term = tl.where(term >= 0, tl.maximum(term, tl.max(places, 1)), term)
    rows = tl.arange(0, ROWS)
    tl.store(notes + rows * FIELDS, taken.shift, mask=rows < panel.rows)
    tl.store(notes + rows * FIELDS + 1, taken.faint, mask=rows < panel.rows)
    tl.store(notes + rows * FIELDS + 2, term, mask=rows < panel.rows)


@triton.jit
def load_notes(notes: tl.tensor, panel: Panel, rows: tl.tensor) -> Notes:
    return Notes(
        tl.load(notes + rows * FIELDS, mask=rows < panel.rows, other=0),
        tl.load(notes + rows * FIELDS + 1, mask=rows < panel.rows, other=0),
        tl.load(notes + rows * FIELDS + 2, mask=rows < panel.rows, other=EMPTY),
    )
