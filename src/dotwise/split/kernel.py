"""The split pass: read operands of any strides, and write their pieces along K and each row's statistics.

A `View` holds an operand's sizes and strides, and an `Extent` the sizes that both operands share. One program
reads a `Panel` of rows, and writes their pieces to the operand's `Region` of one matrix, the `Workspace`.
`GROUPED` is "rows" or "k" if `ends` cuts that dimension into groups, and is empty for a plain product. The
pieces of each group's K are padded to a multiple of `GROUP_UNIT`.

A row is multiplied by 2^shift before it is cut. A value is **faint** if it is so small beside the largest of
its row that its pieces lose bits, and any other nonzero value is strong. Each row has four statistics, in
which the shift `NONFINITE_SHIFT` marks a row that holds Inf or NaN, and `UNKNOWN_WEIGHT` one whose magnitudes
have not been added up. A row is unusual if it is huge, has faint values or has a single term, and then it
raises a flag for the guard by storing the call's `epoch`.
"""

import triton
import triton.language as tl

from dotwise.language.rounding import magnitude_bits
from dotwise.split.addressing import (
    Extent,
    Panel,
    Region,
    View,
    Workspace,
    load_block,
    row_offset,
)
from dotwise.split.groups import GROUP_UNIT, LEAST_DEPTH, find_piece_row, find_sums, open_rows
from dotwise.split.low_pieces import flag_low_pieces
from dotwise.split.pieces import NONFINITE_SHIFT, cut_pieces, power_of_two, shift_for
from dotwise.split.sampling import sample
from dotwise.split.statistics import (
    STATISTICS_FIELDS,
    UNKNOWN_WEIGHT,
    any_unusual,
    raise_flag,
    store_statistics,
    summarise_rows,
)

# The pass for unusual rows reads this many values at a time, to take few registers from the others.
RARE_BLOCK = tl.constexpr(2048)
# This bit shares a register with a count of blocks, which stays below it.
LOW = tl.constexpr(2**30)


@triton.jit
def store_pieces(
    start: tl.tensor,
    width: tl.tensor,
    space: Workspace,
    panel: Panel,
    scaled: tl.tensor,
    k: tl.tensor,
    SCHEME: tl.constexpr,
) -> tl.tensor:
    """Split a block, and store it in rows that are padded to `width`.

    Return 1 for each value that is neither faint nor zero, plus `LOW` if its last piece is not zero.
    """
    rows, ks = tl.arange(0, scaled.shape[0])[:, None], tl.arange(0, scaled.shape[1])[None, :]
    inside, parts = (rows < panel.rows) & (ks < width - k), cut_pieces(scaled, SCHEME)
    for piece in tl.static_range(len(parts)):
        first = start + space.rows * piece * space.pitch + k
        tl.store(first + (rows.to(tl.int64) * space.pitch + ks), parts[piece], mask=inside)
    return (tl.abs(scaled) >= SCHEME.faint).to(tl.int32) | tl.where(parts[len(parts) - 1] != 0, LOW, 0)


@triton.jit
def split_rows(
    program: tl.tensor,
    x: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    flag: tl.tuple,
    ends: tl.tensor,
    view: View,
    region: Region,
    shared: Extent,
    space: Workspace,
    SCHEME: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Scale and split one block of rows, record their statistics, and raise the flags that they need.

    Rows that fit one block are read once. Longer ones are read for their scale, and again for their pieces.
    """
    ROWS: tl.constexpr = BLOCK.rows
    DEPTH: tl.constexpr = BLOCK.depth
    extent = Extent(region.batch, shared.k, shared.slice_k)
    blocks = tl.cdiv(view.rows, ROWS)
    matrix, row = program // blocks, program % blocks * ROWS
    panel = open_rows(x, view, extent, ends, matrix, row, view.rows, GROUPED)
    offset = row_offset(region, extent, matrix, row)

    start = pieces + find_piece_row(region, extent, matrix, row, GROUPED) * space.pitch
    # Where K is cut into groups, the pieces of each group start at a column of their own.
    start += find_sums(extent, ends, matrix, GROUPED)[0]
    width = tl.cdiv(panel.depth, GROUP_UNIT) * GROUP_UNIT if GROUPED == "k" else space.pitch
    if BLOCK.whole:
        values = load_block(panel, k=0, ROWS=ROWS, DEPTH=DEPTH)
        shift, nonzero = shift_for(tl.max(magnitude_bits(values), 1)), (values != 0).to(tl.int32)
        strong = store_pieces(start, width, space, panel, values * power_of_two(shift)[:, None], 0, SCHEME)
        terms = tl.sum(nonzero, 1)
    else:
        amax, nonzero = tl.zeros((ROWS, DEPTH), tl.float32), tl.zeros((ROWS, DEPTH), tl.int32)
        for k in range(0, panel.depth, DEPTH):
            values = load_block(panel, k, ROWS, DEPTH)
            amax = tl.maximum(amax, tl.abs(values), tl.PropagateNan.ALL)
            nonzero = tl.where(values != 0, nonzero + 1, nonzero)
        shift, terms = shift_for(tl.max(magnitude_bits(amax), 1)), tl.sum(nonzero, 1)

        strong, chunks = tl.zeros((ROWS, DEPTH), tl.int32), tl.cdiv(width, DEPTH)
        for chunk in range(chunks):
            # This goes backwards, since what was read last is likeliest to be in the cache still.
            k = (chunks - 1 - chunk) * DEPTH
            scaled = load_block(panel, k, ROWS, DEPTH) * power_of_two(shift)[:, None]
            found = store_pieces(start, width, space, panel, scaled, k, SCHEME)
            strong = (strong + (found & 1)) | (found & LOW)

    if SCHEME.skips_zero_pieces:
        if tl.max(strong) >= LOW:
            flag_low_pieces(flag[0], flag[1], offset, ROWS)
    if GROUPED == "k":
        # The guard takes a row with this shift to hold Inf or NaN, and so recomputes it.
        if (panel.depth > 0) & (panel.depth < LEAST_DEPTH):
            shift = tl.full((ROWS,), NONFINITE_SHIFT, tl.int32)
    taken = summarise_rows(
        shift,
        terms - tl.sum(strong & (LOW - 1), 1),
        terms == 0,
        terms == 1,
        tl.full((ROWS,), UNKNOWN_WEIGHT, tl.int32),
    )
    store_statistics(statistics + offset * STATISTICS_FIELDS, panel, taken, min(DEPTH, RARE_BLOCK // ROWS))
    if any_unusual(taken):
        raise_flag(flag[0], flag[1], offset, ROWS)


@triton.jit
def dotwise_split(
    x: tl.tensor,
    y: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    flags: tl.tensor,
    epoch: tl.tensor,
    ends: tl.tensor,
    x_view: View,
    y_view: View,
    regions: tl.tuple,
    extent: Extent,
    space: Workspace,
    samples: tl.tensor,
    x_programs: tl.tensor,
    SCHEME: tl.constexpr,
    X_BLOCK: tl.constexpr,
    Y_BLOCK: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Split x, and y too if it has a region, in one launch.

    The first `samples` programs split nothing. Each tries the guard's test on one element of the result.
    """
    program = tl.program_id(0) - samples
    if len(regions) > 1 and program < 0:
        sample(tl.program_id(0), x, y, flags, x_view, y_view, extent, SCHEME)
    elif program < x_programs:
        split_rows(
            program,
            x,
            pieces,
            statistics,
            (flags, epoch),
            ends,
            x_view,
            regions[0],
            extent,
            space,
            SCHEME,
            X_BLOCK,
            GROUPED,
        )
    elif len(regions) > 1:
        split_rows(
            program - x_programs,
            y,
            pieces,
            statistics,
            (flags, epoch),
            ends,
            y_view,
            regions[1],
            extent,
            space,
            SCHEME,
            Y_BLOCK,
            GROUPED,
        )
