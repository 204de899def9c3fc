"""Row statistics: what the guard must know of each row, recorded while the row is split.

A value is **faint** if it is so small beside the largest of its row that its pieces lose bits.

Each row is scaled so that its largest value lies just under 2^ROW_TOP. A `Panel` is the rows of an operand
that one program reads. A flag is raised by storing the call's `epoch`, a number that differs from one call to
the next.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.numerics import schemes
from dotwise.split.addressing import Panel, load_block
from dotwise.split.pieces import ROW_TOP, power_of_two


class RowStatistics(NamedTuple):
    """Four int32 for each row. A row is unusual if it is huge, has faint values or has a single term."""

    shift: Any
    """The row was multiplied by 2^shift."""
    faint: Any
    """The row holds at most this many faint values."""
    term: Any
    """The place along K of the row's only nonzero value, or else `SEVERAL_TERMS` or `NO_TERM`."""
    weight: Any
    """The row's scaled magnitudes add up to less than this times 2^ROW_TOP. It is known only for a faint
    row."""


STATISTICS_FIELDS = tl.constexpr(len(RowStatistics._fields))
SEVERAL_TERMS = tl.constexpr(-1)
NO_TERM = tl.constexpr(-2)
UNKNOWN_WEIGHT = tl.constexpr(2**31 - 1)
"""The `weight` of a row whose magnitudes have not been added up."""

# A flag says that rows are unusual. The first is for the whole call, and each later pair for this many rows.
FLAG_ROWS = tl.constexpr(128)
# After the first flag lie the outcomes of this many samples, taken at this many places of the result.
SAMPLE_COUNT, SAMPLE_PLACES = tl.constexpr(64), tl.constexpr(16)
# The flags of the rows start here, after the samples.
ROW_FLAGS = tl.constexpr(1 + SAMPLE_COUNT.value)

# Between rows with at least this shift, no sum of 2^31 terms comes near overflow.
LEAST_SAFE_SHIFT = tl.constexpr(schemes.ROW_TOP - 47)


@triton.jit
def summarise_rows(
    shift: tl.tensor, faint: tl.tensor, empty: tl.tensor, single: tl.tensor, weight: tl.tensor
) -> RowStatistics:
    """Return statistics in which a single term stands at place 0, until its real place has been found."""
    return RowStatistics(shift, faint, tl.where(empty, NO_TERM, tl.where(single, 0, SEVERAL_TERMS)), weight)


@triton.jit
def is_unusual(statistics: RowStatistics) -> tl.tensor:
    """Return for each row whether it is huge, has faint values or has a single term."""
    return (statistics.shift < LEAST_SAFE_SHIFT) | (statistics.faint > 0) | (statistics.term >= 0)


@triton.jit
def any_unusual(statistics: RowStatistics) -> tl.tensor:
    """Return whether any of these rows is unusual."""
    return tl.max(is_unusual(statistics).to(tl.int32)) > 0


@triton.jit
def locate_flags(flags: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Return the addresses of the flags of the first and of the last of a block of rows from `offset` on."""
    first, last = offset // FLAG_ROWS * 2, (offset + ROWS - 1) // FLAG_ROWS * 2
    return flags + ROW_FLAGS + first, flags + ROW_FLAGS + last


@triton.jit
def store_flags(flags: tl.tensor, epoch: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr) -> None:
    """Store the call's `epoch` in the flags of a block of rows from `offset` on."""
    first, last = locate_flags(flags, offset, ROWS)
    tl.store(first, epoch)
    tl.store(last, epoch)


@triton.jit
def load_flags(flags: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Load the two flags that cover `FLAG_ROWS` rows from `offset` on."""
    first, last = locate_flags(flags, offset, FLAG_ROWS)
    return tl.load(first), tl.load(last)


@triton.jit
def is_either_up(loaded: tl.tuple, epoch: tl.tensor) -> tl.tensor:
    """Return whether either of two loaded flags has been raised in this call."""
    return (loaded[0] == epoch) | (loaded[1] == epoch)


@triton.jit
def raise_flag(flags: tl.tensor, epoch: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr) -> None:
    """Flag the rows from `offset` on. A flag is up if it holds this call's epoch, so none needs clearing."""
    tl.store(flags, epoch)
    store_flags(flags, epoch, offset, ROWS)


@triton.jit
def any_row_flagged(flags: tl.tensor, epoch: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Return whether any of the `FLAG_ROWS` rows from `offset` on may be unusual."""
    return is_either_up(load_flags(flags, offset), epoch)


@triton.jit
def store_statistics(statistics: tl.tensor, panel: Panel, taken: RowStatistics, DEPTH: tl.constexpr) -> None:
    """Find single terms, add up the magnitudes of faint rows that have no weight yet, and store the
    statistics."""
    ROWS: tl.constexpr = taken.term.shape[0]
    term, weight = taken.term, taken.weight
    unweighed = (taken.faint > 0) & (weight == UNKNOWN_WEIGHT)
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
    put_statistics(
        statistics, panel, tl.arange(0, ROWS), RowStatistics(taken.shift, taken.faint, term, weight)
    )


@triton.jit
def put_statistics(statistics: tl.tensor, panel: Panel, rows: tl.tensor, complete: RowStatistics) -> None:
    """Store these rows' finished statistics."""
    for field in tl.static_range(STATISTICS_FIELDS):
        tl.store(statistics + rows * STATISTICS_FIELDS + field, complete[field], mask=rows < panel.rows)


@triton.jit
def load_shifts(statistics: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Load the exponents of these rows' scales, or 0 for a row past the `count`."""
    return tl.load(statistics + rows * STATISTICS_FIELDS, mask=rows < count, other=0)


@triton.jit
def load_statistics(statistics: tl.tensor, panel: Panel, rows: tl.tensor) -> RowStatistics:
    """Load these rows' statistics. A row past the operand's last counts as empty."""
    return RowStatistics(
        load_shifts(statistics, panel.rows, rows),
        tl.load(statistics + rows * STATISTICS_FIELDS + 1, mask=rows < panel.rows, other=0),
        tl.load(statistics + rows * STATISTICS_FIELDS + 2, mask=rows < panel.rows, other=NO_TERM),
        tl.load(statistics + rows * STATISTICS_FIELDS + 3, mask=rows < panel.rows, other=0),
    )
