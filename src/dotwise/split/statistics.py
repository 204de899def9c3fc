"""What the guard must know of each row, noted while the row is split."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.numerics import schemes
from dotwise.split.addressing import Panel, load_block
from dotwise.split.pieces import ROW_TOP, power_of_two


class Notes(NamedTuple):
    shift: Any
    """The row was multiplied by 2^shift."""
    faint: Any
    """It holds at most this many faint values."""
    term: Any
    """The place along K of its only nonzero value; or SEVERAL, or EMPTY."""
    weight: Any
    """Its scaled magnitudes add up to less than this many times 2^ROW_TOP. Only a faint row is weighed."""


FIELDS = tl.constexpr(len(Notes._fields))
SEVERAL = tl.constexpr(-1)
EMPTY = tl.constexpr(-2)
UNWEIGHED = tl.constexpr(2**31 - 1)

# The first alarm is for the whole call, and each of the others for this many rows of notes.
ALARM_ROWS = tl.constexpr(128)

# Between rows with at least this shift, no sum of 2^31 terms comes near overflow.
LEAST_SAFE_SHIFT = tl.constexpr(schemes.ROW_TOP - 47)


@triton.jit
def summarise(
    shift: tl.tensor, faint: tl.tensor, empty: tl.tensor, single: tl.tensor, weight: tl.tensor
) -> Notes:
    """Notes in which a single term stands at place 0, until it has been looked for."""
    return Notes(shift, faint, tl.where(empty, EMPTY, tl.where(single, 0, SEVERAL)), weight)


@triton.jit
def any_unusual(notes: Notes) -> tl.tensor:
    return tl.max(((notes.shift < LEAST_SAFE_SHIFT) | (notes.faint > 0) | (notes.term >= 0)).to(tl.int32)) > 0


@triton.jit
def raise_alarm(alarms: tl.tensor, stamp: tl.tensor, home: tl.tensor, ROWS: tl.constexpr) -> None:
    """For the rows from `home` on. An alarm is up if it holds this call's stamp, so none needs clearing."""
    tl.store(alarms, stamp)
    tl.store(alarms + 1 + home // ALARM_ROWS, stamp)
    tl.store(alarms + 1 + (home + ROWS - 1) // ALARM_ROWS, stamp)


@triton.jit
def alarmed(alarms: tl.tensor, stamp: tl.tensor, home: tl.tensor) -> tl.tensor:
    """Whether any of the ALARM_ROWS rows from `home` on may be unusual."""
    first, last = home // ALARM_ROWS, (home + ALARM_ROWS - 1) // ALARM_ROWS
    return (tl.load(alarms + 1 + first) == stamp) | (tl.load(alarms + 1 + last) == stamp)


@triton.jit
def store_notes(notes: tl.tensor, panel: Panel, taken: Notes, DEPTH: tl.constexpr) -> None:
    """Find single terms, weigh the faint rows that have no weight yet, and store the notes."""
    ROWS: tl.constexpr = taken.term.shape[0]
    term, weight = taken.term, taken.weight
    unweighed = (taken.faint > 0) & (weight == UNWEIGHED)
    # Both are rare, so they get a pass of their own.
    if tl.max(((term >= 0) | unweighed).to(tl.int32)) > 0:
        # Whole numbers add up to the same in any order.
        total = tl.zeros((ROWS,), tl.int64)
        for k in tl.range(0, panel.depth, DEPTH, num_stages=1):
            values = load_block(panel, k, ROWS, DEPTH)
            places = tl.where(values != 0, k + tl.arange(0, DEPTH)[None, :], 0)
            term = tl.where(term >= 0, tl.maximum(term, tl.max(places, 1)), term)
            total += tl.sum((tl.abs(values) * power_of_two(taken.shift)[:, None]).to(tl.int32), 1)
        weight = tl.where(unweighed, ((total + panel.depth) >> ROW_TOP).to(tl.int32) + 1, weight)
    put_notes(notes, panel, tl.arange(0, ROWS), Notes(taken.shift, taken.faint, term, weight))


@triton.jit
def put_notes(notes: tl.tensor, panel: Panel, rows: tl.tensor, complete: Notes) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(notes + rows * FIELDS + field, complete[field], mask=rows < panel.rows)


@triton.jit
def load_shifts(notes: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(notes + rows * FIELDS, mask=rows < count, other=0)


@triton.jit
def load_notes(notes: tl.tensor, panel: Panel, rows: tl.tensor) -> Notes:
    return Notes(
        load_shifts(notes, panel.rows, rows),
        tl.load(notes + rows * FIELDS + 1, mask=rows < panel.rows, other=0),
        tl.load(notes + rows * FIELDS + 2, mask=rows < panel.rows, other=EMPTY),
        tl.load(notes + rows * FIELDS + 3, mask=rows < panel.rows, other=0),
    )
