"""The guard checks a stored tile whose rows or columns hold anything that could break the bound.

It works from memory, a strip at a time, so that it takes no registers from the product. A `View` holds an
operand's sizes and strides, an `Extent` the sizes that both operands share, and an `Output` the layout of the
result. A `Panel` is the rows of A, or the columns of B, that one tile needs. `GROUPED` is "rows" or "k" if
`ends` cuts that dimension into groups.

The split has raised a flag for unusual rows, by storing the call's `epoch`, and has left four statistics for
each row. These matter here:

- The **shift** is the exponent of the row's scale. It is `NONFINITE_SHIFT` if the row holds Inf or NaN, and a
  row with a shift under `LEAST_SAFE_SHIFT` may overflow.
- **Faint** values are counted. Their pieces lose bits, and each can cost a scaled sum the scheme's `loss`.
  `is_sound` tests whether an element is large enough to keep the bound despite them.
- The `term` is the place of the row's only nonzero value, or `NO_TERM` if it has none, or else -1. A row with
  a single nonzero value gives one exact product.

With `RECOMPUTE`, a tile with many spoiled elements is first redone in bfloat16 pieces. With `sampled`, the
split has tried the test at a few places of the result, and the product was skipped if most of them failed. An
element that reaches `NEAR_OVERFLOW` is recomputed, so that no rounding of ours decides what overflows.
"""

import triton
import triton.language as tl

from dotwise.ops.gemm.kernels.recompute import recompute_tile
from dotwise.ops.gemm.kernels.redo import MOST_SINGLE_REDOS, redo
from dotwise.split.addressing import (
    Extent,
    Panel,
    View,
    grid_dependency_wait,
    load_at,
    row_offset,
)
from dotwise.split.groups import find_work, open_rows
from dotwise.split.guard import NEAR_OVERFLOW, allowed_share, is_sound
from dotwise.split.output import Output, OutputTile, load_products, open_tile, store_at
from dotwise.split.pieces import NONFINITE_SHIFT, power_of_two
from dotwise.split.sampling import most_samples_fail
from dotwise.split.statistics import (
    FLAG_ROWS,
    LEAST_SAFE_SHIFT,
    NO_TERM,
    SAMPLE_PLACES,
    STATISTICS_FIELDS,
    RowStatistics,
    any_row_flagged,
    load_statistics,
)

STRIP = tl.constexpr(32)
"""The rows that are checked at a time. The code is unrolled over them, so more take longer to compile."""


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
    """Return whether a tile fails a coarser and quicker test than `is_sound`. Most unusual tiles pass it."""
    places = tl.arange(0, SIDE)
    x, y = load_statistics(a_statistics, a, places), load_statistics(b_statistics, b, places)
    # Rows that may overflow, and rows with a single term, always need the exact test.
    special = (tl.minimum(x.shift, y.shift) < LEAST_SAFE_SHIFT) | (tl.maximum(x.term, y.term) >= 0)
    needed = tl.max(special.to(tl.int32)) > 0
    if needed == 0:
        # This is twice what the faintest row and column would need, so that no rounding here matters.
        least = (
            tl.max(tl.maximum(x.faint, y.faint)).to(tl.float32) * (4 * SCHEME.loss) / allowed_share(a.depth)
        )
        # The rank is 2 for a faint row, 0 for an empty one, and 1 for any other.
        x_rank = tl.where(x.faint > 0, 2, (x.term != NO_TERM).to(tl.int32))
        y_rank = tl.where(y.faint > 0, 2, (y.term != NO_TERM).to(tl.int32))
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
    RECOMPUTE: tl.constexpr,
) -> tl.tensor:
    """Make single terms exact, and redo in float64 each element that the bound cannot vouch for.

    With `RECOMPUTE`, a first look that finds many such elements sets them to NaN instead, and returns True.
    """
    a, b = panels
    rows, columns = indices
    # Threads read what others have stored.
    tl.debug_barrier()
    x, y = load_statistics(statistics[0], a, rows), load_statistics(statistics[1], b, columns)
    if RECOMPUTE is not None:
        # Once the tile has been recomputed, faint values have spoiled no element that is not NaN.
        x = RowStatistics(x.shift, x.faint * first_look, x.term, x.weight)
        y = RowStatistics(y.shift, y.faint * first_look, y.term, y.weight)
    finite = (x.shift != NONFINITE_SHIFT) & (y.shift != NONFINITE_SHIFT)
    sound = finite & is_sound(load_products(out_tile, out, rows, columns, mask=True), x, y, a.depth, SCHEME)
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
    if RECOMPUTE is not None:
        marked = (count > MOST_SINGLE_REDOS) & first_look
        if marked:
            store_at(out_tile, out, rows, columns, tl.full(sound.shape, float("nan"), tl.float32), ~sound)
    redo(out_tile, out, a, b, rows, columns, ~sound, tl.where(marked, 0, count))
    return marked


@triton.jit
def review_strips(
    out_tile: OutputTile,
    out: Output,
    a: Panel,
    b: Panel,
    a_statistics: tl.tensor,
    b_statistics: tl.tensor,
    SCHEME: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    RECOMPUTE: tl.constexpr = None,
    missing: tl.tensor = False,
) -> None:
    """Check a tile's strips. If that leaves work for `recompute_tile`, check them all again afterwards.

    A tile that is `missing` was never computed, and is recomputed whole.
    """
    STRIPS: tl.constexpr = TILE_M // STRIP
    panels, statistics, columns = (a, b), (a_statistics, b_statistics), tl.arange(0, TILE_N)[None, :]
    if RECOMPUTE is None:
        for strip in tl.range(STRIPS, num_stages=1):
            rows = strip * STRIP + tl.arange(0, STRIP)[:, None]
            review_strip(
                out_tile,
                out,
                panels,
                statistics,
                (rows, columns),
                first_look=True,
                SCHEME=SCHEME,
                RECOMPUTE=RECOMPUTE,
            )
    else:
        marked = missing
        # Addresses that are worked out before the loop would spill a kilobyte for each thread.
        for turn in tl.range(tl.where(missing, STRIPS, 0), 2 * STRIPS, num_stages=1, disable_licm=True):
            count = tl.cast(turn, tl.int32)
            if marked & (count == STRIPS):
                recompute_tile(
                    out_tile, out, a, b, a_statistics, b_statistics, missing, TILE_M, TILE_N, RECOMPUTE
                )
            if marked | (count < STRIPS):
                indices = (count % STRIPS * STRIP + tl.arange(0, STRIP)[:, None], columns)
                marked |= review_strip(
                    out_tile, out, panels, statistics, indices, count < STRIPS, SCHEME, RECOMPUTE
                )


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
    ends: tl.tensor,
    a_view: View,
    b_view: View,
    regions: tl.tuple,
    extent: Extent,
    out: Output,
    tiles: tl.tensor,
    sampled: tl.tensor,
    SCHEME: tl.constexpr,
    SIDE: tl.constexpr,
    PDL: tl.constexpr,
    RECOMPUTE: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Run the guard as a launch of its own, which ends at once unless the split has raised a flag."""
    tl.static_assert(SIDE <= FLAG_ROWS)
    if PDL:
        grid_dependency_wait()
    raised, missing = tl.load(flags) == epoch, sampled != 0
    if RECOMPUTE is not None:
        missing &= most_samples_fail(flags, tl.arange(0, SAMPLE_PLACES))
    if raised | missing:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
            matrix, row, column, end, _, _ = find_work(tile, out, extent, ends, SIDE, SIDE, GROUPED)
            a_offset = row_offset(regions[0], extent, matrix, row)
            b_offset = row_offset(regions[1], extent, matrix, column)
            if missing | any_row_flagged(flags, epoch, a_offset) | any_row_flagged(flags, epoch, b_offset):
                a_panel = open_rows(a, a_view, extent, ends, matrix, row, end, GROUPED)
                b_panel = open_rows(b, b_view, extent, ends, matrix, column, b_view.rows, GROUPED)
                a_statistics = statistics + a_offset * STATISTICS_FIELDS
                b_statistics = statistics + b_offset * STATISTICS_FIELDS
                out_tile = open_tile(c, (bias, alpha, beta), out, matrix, row, column, end)
                needed = missing
                if needed == 0:
                    needed = needs_review(
                        out_tile, out, a_panel, b_panel, a_statistics, b_statistics, SCHEME, SIDE
                    )
                if needed:
                    review_strips(
                        out_tile,
                        out,
                        a_panel,
                        b_panel,
                        a_statistics,
                        b_statistics,
                        SCHEME,
                        SIDE,
                        SIDE,
                        RECOMPUTE,
                        missing,
                    )
