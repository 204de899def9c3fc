"""The guard: looks again at a stored tile whose rows or columns hold anything that could break the bound.

It works from memory, a strip at a time, so that it takes no registers from the product.
"""

import triton
import triton.language as tl

from dotwise.ops.gemm.kernels.mend import mend
from dotwise.ops.gemm.kernels.redo import FEW, redo
from dotwise.split.addressing import (
    Extent,
    Panel,
    View,
    load_at,
    open_panel,
    row_offset,
    wait_for_earlier_launch,
)
from dotwise.split.guard import NEAR_OVERFLOW, allowed_share, is_sound
from dotwise.split.output import Output, OutputTile, find_tile, load_products, open_tile, store_at
from dotwise.split.pieces import NONFINITE, power_of_two
from dotwise.split.scouts import is_hopeless
from dotwise.split.statistics import (
    EMPTY,
    FIELDS,
    FLAG_ROWS,
    LEAST_SAFE_SHIFT,
    PLACES,
    RowStatistics,
    flagged,
    load_statistics,
)


@triton.jit
def needs_review(
    out_tile: OutputTile,
    out: Output,
    a: Panel,
    b: Panel,
    a_statistics: tl.tensor,
    b_statistics: tl.tensor,
    SCHEME: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """A coarser test than `is_sound`, and several times as quick. Most unusual tiles pass it."""
    places = tl.arange(0, SIDE)
    x, y = load_statistics(a_statistics, a, places), load_statistics(b_statistics, b, places)
    needed = (
        tl.max(
            ((tl.minimum(x.shift, y.shift) < LEAST_SAFE_SHIFT) | (tl.maximum(x.term, y.term) >= 0)).to(
                tl.int32
            )
        )
        > 0
    )
    if needed == 0:
        # Twice what the faintest row and column would need, so that no rounding here matters.
        least = (
            tl.max(tl.maximum(x.faint, y.faint)).to(tl.float32) * (4 * SCHEME.loss) / allowed_share(a.depth)
        )
        # 2 for a faint row, 1 for another, and 0 for an empty one.
        x_rank, y_rank = (
            tl.where(x.faint > 0, 2, (x.term != EMPTY).to(tl.int32)),
            tl.where(y.faint > 0, 2, (y.term != EMPTY).to(tl.int32)),
        )
        doubted = x_rank[:, None] * y_rank[None, :] > 1
        size = tl.abs(load_products(out_tile, out, places[:, None], places[None, :], doubted))
        scaled = size * power_of_two(x.shift)[:, None] * power_of_two(y.shift)[None, :]
        needed = tl.max((doubted & ~((scaled >= least) & (size < NEAR_OVERFLOW))).to(tl.int32)) > 0
    return needed


@triton.jit
def review_strip(
    out_tile: OutputTile,
    out: Output,
    panels: tl.tuple,
    statistics: tl.tuple,
    indices: tl.tuple,
    first_look: tl.tensor,
    SCHEME: tl.constexpr,
    MENDING: tl.constexpr,
) -> tl.tensor:
    """Make single terms exact, and redo each element that the bound cannot vouch for.

    With `MENDING`, a first look sets many spoiled elements to NaN instead. Returns whether it has.
    """
    a, b = panels
    rows, columns = indices
    # Threads read what others have stored.
    tl.debug_barrier()
    x, y = load_statistics(statistics[0], a, rows), load_statistics(statistics[1], b, columns)
    if MENDING is not None:
        # Once the tile is mended, faint values have spoiled no element that is not NaN.
        x = RowStatistics(x.shift, x.faint * first_look, x.term, x.weight)
        y = RowStatistics(y.shift, y.faint * first_look, y.term, y.weight)
    finite = (x.shift != NONFINITE) & (y.shift != NONFINITE)
    sound = finite & is_sound(load_products(out_tile, out, rows, columns, True), x, y, a.depth, SCHEME)
    if SCHEME.exact_single_terms:
        ks = tl.maximum(x.term, y.term)
        single = finite & (ks >= 0)
        sound |= single
        if tl.max(ks) >= 0:
            # Adding zero turns -0 into +0, as a sum that starts from zero does.
            product = load_at(a, rows, tl.maximum(ks, 0)) * load_at(b, columns, tl.maximum(ks, 0)) + 0.0
            store_at(out_tile, out, rows, columns, product, single)
    count = tl.sum((~sound).to(tl.int32))
    marked = count < 0
    if MENDING is not None:
        marked = (count > FEW) & first_look
        if marked:
            store_at(out_tile, out, rows, columns, tl.full(sound.shape, float("nan"), tl.float32), ~sound)
    redo(out_tile, out, a, b, rows, columns, ~sound, tl.where(marked, 0, count))
    return marked


@triton.jit
def review(
    out_tile: OutputTile,
    out: Output,
    a: Panel,
    b: Panel,
    a_statistics: tl.tensor,
    b_statistics: tl.tensor,
    SCHEME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MENDING: tl.constexpr = None,
    missing: tl.tensor = False,
) -> None:
    """Look at a tile's two strips. If that leaves work for `mend`, look at both again afterwards.

    A tile that is `missing` was never computed, and is mended whole.
    """
    STRIP: tl.constexpr = ROWS // 2
    panels, statistics, columns = (a, b), (a_statistics, b_statistics), tl.arange(0, COLUMNS)[None, :]
    if MENDING is None:
        for strip in tl.range(2, num_stages=1):
            rows = strip * STRIP + tl.arange(0, STRIP)[:, None]
            review_strip(out_tile, out, panels, statistics, (rows, columns), True, SCHEME, MENDING)
    else:
        marked = missing
        # Addresses that are worked out before the loop would spill a kilobyte for each thread.
        for turn in tl.range(tl.where(missing, 2, 0), 4, num_stages=1, disable_licm=True):
            count = tl.cast(turn, tl.int32)
            if marked & (count == 2):
                mend(out_tile, out, a, b, a_statistics, b_statistics, missing, ROWS, COLUMNS, MENDING)
            if marked | (count < 2):
                indices = (count % 2 * STRIP + tl.arange(0, STRIP)[:, None], columns)
                marked |= review_strip(out_tile, out, panels, statistics, indices, count < 2, SCHEME, MENDING)


@triton.jit
def dotwise_guard(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    statistics: tl.tensor,
    flags: tl.tensor,
    epoch: tl.tensor,
    a_view: View,
    b_view: View,
    regions: tl.tuple,
    extent: Extent,
    out: Output,
    tiles: tl.tensor,
    scouted: tl.tensor,
    SCHEME: tl.constexpr,
    SIDE: tl.constexpr,
    EARLY: tl.constexpr,
    MENDING: tl.constexpr,
) -> None:
    """The guard as a launch of its own, which ends at once unless the splitting has raised a flag."""
    tl.static_assert(SIDE <= FLAG_ROWS)
    if EARLY:
        wait_for_earlier_launch()
    raised, missing = tl.load(flags) == epoch, scouted != 0
    if MENDING is not None:
        missing &= is_hopeless(flags, tl.arange(0, PLACES))
    if raised | missing:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
            matrix, row, column = find_tile(tile, out, SIDE, SIDE)
            a_offset, b_offset = (
                row_offset(regions[0], extent, matrix, row),
                row_offset(regions[1], extent, matrix, column),
            )
            if missing | flagged(flags, epoch, a_offset) | flagged(flags, epoch, b_offset):
                a_panel = open_panel(a, a_view, extent, matrix, row)
                b_panel = open_panel(b, b_view, extent, matrix, column)
                a_statistics, b_statistics = statistics + a_offset * FIELDS, statistics + b_offset * FIELDS
                out_tile = open_tile(c, (bias, alpha, beta), out, matrix, row, column)
                needed = missing
                if needed == 0:
                    needed = needs_review(
                        out_tile, out, a_panel, b_panel, a_statistics, b_statistics, SCHEME, SIDE
                    )
                if needed:
                    review(
                        out_tile,
                        out,
                        a_panel,
                        b_panel,
                        a_statistics,
                        b_statistics,
                        SCHEME,
                        SIDE,
                        SIDE,
                        MENDING,
                        missing,
                    )
