"""The split pass: read operands of any strides, and write their pieces along K and each row's statistics."""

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
    open_panel,
    row_offset,
)
from dotwise.split.pieces import cut, power_of_two, shift_for
from dotwise.split.sampling import sample
from dotwise.split.statistics import FIELDS, UNWEIGHED, any_unusual, raise_flag, store_statistics, summarise

# The pass for unusual rows reads so many values at a time, to take few registers from the others.
RARE_BLOCK = tl.constexpr(2048)


@triton.jit
def store_pieces(
    start: tl.tensor, space: Workspace, panel: Panel, scaled: tl.tensor, k: tl.tensor, SCHEME: tl.constexpr
) -> tl.tensor:
    """Split and store a block, and return 1 for each value that is neither faint nor zero."""
    rows, ks = tl.arange(0, scaled.shape[0])[:, None], tl.arange(0, scaled.shape[1])[None, :]
    inside, parts = (rows < panel.rows) & (ks < space.pitch - k), cut(scaled, SCHEME)
    for piece in tl.static_range(len(parts)):
        first = start + space.rows * piece * space.pitch + k
        tl.store(first + (rows.to(tl.int64) * space.pitch + ks), parts[piece], mask=inside)
    return (tl.abs(scaled) >= SCHEME.faint).to(tl.int32)


@triton.jit
def split_rows(
    program: tl.tensor,
    x: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    flag: tl.tuple,
    view: View,
    region: Region,
    shared: Extent,
    space: Workspace,
    SCHEME: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = BLOCK.rows
    DEPTH: tl.constexpr = BLOCK.depth
    extent = Extent(region.batch, shared.k, shared.slice_k)
    blocks = tl.cdiv(view.rows, ROWS)
    matrix, row = program // blocks, program % blocks * ROWS
    panel = open_panel(x, view, extent, matrix, row)
    offset = row_offset(region, extent, matrix, row)

    start = pieces + offset * space.pitch
    if BLOCK.whole:
        values = load_block(panel, 0, ROWS, DEPTH)
        shift, nonzero = shift_for(tl.max(magnitude_bits(values), 1)), (values != 0).to(tl.int32)
        strong = store_pieces(start, space, panel, values * power_of_two(shift)[:, None], 0, SCHEME)
        terms = tl.sum(nonzero, 1)
    else:
        amax, nonzero = tl.zeros((ROWS, DEPTH), tl.float32), tl.zeros((ROWS, DEPTH), tl.int32)
        for k in range(0, panel.depth, DEPTH):
            values = load_block(panel, k, ROWS, DEPTH)
            amax = tl.maximum(amax, tl.abs(values), tl.PropagateNan.ALL)
            nonzero = tl.where(values != 0, nonzero + 1, nonzero)
        shift, terms = shift_for(tl.max(magnitude_bits(amax), 1)), tl.sum(nonzero, 1)

        strong, chunks = tl.zeros((ROWS, DEPTH), tl.int32), tl.cdiv(space.pitch, DEPTH)
        for chunk in range(chunks):
            # This goes backwards, since what was read last is likeliest to be in the cache still.
            k = (chunks - 1 - chunk) * DEPTH
            scaled = load_block(panel, k, ROWS, DEPTH) * power_of_two(shift)[:, None]
            strong += store_pieces(start, space, panel, scaled, k, SCHEME)

    taken = summarise(
        shift, terms - tl.sum(strong, 1), terms == 0, terms == 1, tl.full((ROWS,), UNWEIGHED, tl.int32)
    )
    store_statistics(statistics + offset * FIELDS, panel, taken, min(DEPTH, RARE_BLOCK // ROWS))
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
) -> None:
    """Split x, and y too if it has a region, in one launch. Any sampling programs come first."""
    program = tl.program_id(0) - samples
    if len(regions) > 1 and program < 0:
        sample(tl.program_id(0), x, y, flags, x_view, y_view, extent, SCHEME)
    elif program < x_programs:
        split_rows(
            program, x, pieces, statistics, (flags, epoch), x_view, regions[0], extent, space, SCHEME, X_BLOCK
        )
    elif len(regions) > 1:
        split_rows(
            program - x_programs,
            y,
            pieces,
            statistics,
            (flags, epoch),
            y_view,
            regions[1],
            extent,
            space,
            SCHEME,
            Y_BLOCK,
        )
