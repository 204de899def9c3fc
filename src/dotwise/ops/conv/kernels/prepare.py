"""The first launch of a pass: clear the statistics, and write the table of taps for the other kernels.

A tap is one position of the filter. The split lays an image out in **cells**, each a pixel or a zero of the
padding, and a stride deals those out to several **phases**.

dgrad is the input's gradient. The statistics are each operand's largest magnitudes and counts, which the
split fills in. `Lines` describes an operand's cells along each axis.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.conv.kernels.addressing import TAP_FIELDS, Lines, Tap
from dotwise.split.addressing import grid_dependency_wait

WORDS_PER_CLEAR = tl.constexpr(4096)
"""The words of statistics that one program clears."""
TAPS = tl.constexpr(128)
"""The entries of the table that are written at a time."""


class Filter(NamedTuple):
    """What the table is made from. Each of the first six fields has a value for each axis."""

    taps: Any
    strides: Any
    """The filter's strides in memory."""
    spreads: Any
    """How many pixels of the result a cell makes: the stride in dgrad, and otherwise 1."""
    periods: Any
    """In dgrad, taps that lie so far apart go to the same pixels."""
    paddings: Any
    dilations: Any
    is_dgrad: Any
    cells: Any
    """The number of cells in a phase of the first operand."""
    most: Any
    """The most taps that a phase of the result has."""


@triton.jit
def write_taps(table: tl.tensor, numbers: tl.tensor, filter: Filter, lines: Lines) -> None:
    """Write the entries of the taps with these numbers, by the phase of the result that each feeds."""
    count = filter.taps[0] * filter.taps[1] * filter.taps[2]
    zero = numbers * 0
    # Built up axis by axis: the result's phase that a tap feeds, and its rank among that phase's total taps.
    phase, rank, total = zero, zero, zero + 1
    # Likewise the operand's phase and cell that it reads, and its offsets in the filter and in the window.
    read_phase, cell, offset, shifts = zero, zero, zero.to(tl.int64), ()
    inner = count
    for axis in tl.static_range(3):
        inner //= filter.taps[axis]
        tap, spread, period = numbers // inner % filter.taps[axis], filter.spreads[axis], filter.periods[axis]
        # Whole spreads are added and taken off again, so that the division rounds down.
        padding = filter.paddings[axis]
        moved = tap * filter.dilations[axis] - padding + padding * spread
        shift = tl.where(filter.is_dgrad != 0, padding - moved // spread, moved - padding)
        alike = (filter.taps[axis] - tap % period + period - 1) // period
        phase, rank, total = phase * spread + moved % spread, rank * alike + tap // period, total * alike
        place, phases = (shift + lines.leads[axis]) // lines.steps[axis], lines.phases[axis].value
        read_phase, cell = read_phase * phases + place % phases, cell * lines.cells[axis] + place // phases
        offset += tap.to(tl.int64) * filter.strides[axis]
        shifts = shifts + (shift,)
    entry = Tap(read_phase * filter.cells + cell, numbers, offset, shifts[0], shifts[1], shifts[2], total)
    for field in tl.static_range(TAP_FIELDS):
        tl.store(
            table + (phase * filter.most + rank) * TAP_FIELDS + field, entry[field], mask=numbers < count
        )


@triton.jit
def dotwise_conv_prepare(
    statistics: tl.tensor,
    table: tl.tensor,
    words: tl.tensor,
    entries: tl.tensor,
    filter: Filter,
    lines: Lines,
    PDL: tl.constexpr,
) -> None:
    """Write the table in the first program, and clear the statistics in the others."""
    if PDL:
        grid_dependency_wait()
    if tl.program_id(0) > 0:
        cleared = (tl.program_id(0) - 1) * WORDS_PER_CLEAR + tl.arange(0, WORDS_PER_CLEAR)
        tl.store(statistics + cleared, 0, mask=cleared < words)
    else:
        # A phase may have no taps.
        for first in range(0, entries * TAP_FIELDS, TAPS):
            tl.store(
                table + first + tl.arange(0, TAPS), 0, mask=first + tl.arange(0, TAPS) < entries * TAP_FIELDS
            )
        tl.debug_barrier()
        for first in range(0, filter.taps[0] * filter.taps[1] * filter.taps[2], TAPS):
            write_taps(table, first + tl.arange(0, TAPS), filter, lines)
