"""The guard: looks again at a stored tile whose rows or columns hold anything that could break the bound.

It works from memory, a strip at a time, so that it takes no registers from the product.
"""

import triton
import triton.language as tl

from dotwise.numerics import schemes
from dotwise.ops.gemm.kernels.redo import redo
from dotwise.split.addressing import (
    Extent,
    Output,
    Panel,
    View,
    Window,
    find_tile,
    load_at,
    load_products,
    open_panel,
    open_window,
    shelf_row,
    store_at,
    wait_for_earlier_launch,
)
from dotwise.split.pieces import NONFINITE, power_of_two, unscale
from dotwise.split.statistics import ALARM_ROWS, EMPTY, FIELDS, LEAST_SAFE_SHIFT, Notes, alarmed, load_notes

GUARD_SHARE = tl.constexpr(schemes.GUARD_SHARE)
GUARD_TERMS = tl.constexpr(schemes.GUARD_TERMS)
NEAR_OVERFLOW = tl.constexpr(schemes.NEAR_OVERFLOW)


@triton.jit
def allowed_share(depth: tl.tensor) -> tl.tensor:
    return tl.minimum(depth, GUARD_TERMS).to(tl.float32) * GUARD_SHARE


@triton.jit
def is_sound(product: tl.tensor, a: Notes, b: Notes, depth: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """Whether what the faint values may have cost an element is small beside it."""
    faint = tl.minimum(a.faint, b.weight).to(tl.float32) + tl.minimum(b.faint, a.weight).to(tl.float32)
    # A faint value costs nothing against a row of zeros.
    loss = tl.where((a.term != EMPTY) & (b.term != EMPTY), faint * SCHEME.loss, 0.0)
    least = unscale(loss * (1 / allowed_share(depth)), a.shift, b.shift)
    return (least <= tl.abs(product)) & (tl.abs(product) < NEAR_OVERFLOW)


@triton.jit
def needs_review(
    window: Window,
    out: Output,
    a: Panel,
    b: Panel,
    a_notes: tl.tensor,
    b_notes: tl.tensor,
    SCHEME: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """A coarser test than `is_sound`, and several times as quick. Most unusual tiles pass it."""
    places = tl.arange(0, SIDE)
    x, y = load_notes(a_notes, a, places), load_notes(b_notes, b, places)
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
        size = tl.abs(load_products(window, out, places[:, None], places[None, :], doubted))
        scaled = size * power_of_two(x.shift)[:, None] * power_of_two(y.shift)[None, :]
        needed = tl.max((doubted & ~((scaled >= least) & (size < NEAR_OVERFLOW))).to(tl.int32)) > 0
    return needed


@triton.jit
def review(
    window: Window,
    out: Output,
    a: Panel,
    b: Panel,
    a_notes: tl.tensor,
    b_notes: tl.tensor,
    SCHEME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Make single terms exact, and redo each element that the bound cannot vouch for."""
    STRIP: tl.constexpr = ROWS // 2
    # Threads read what others have stored.
    tl.debug_barrier()
    columns = tl.arange(0, COLUMNS)[None, :]
    for first in tl.range(0, ROWS, STRIP, num_stages=1):
        rows = first + tl.arange(0, STRIP)[:, None]
        x, y = load_notes(a_notes, a, rows), load_notes(b_notes, b, columns)
        finite = (x.shift != NONFINITE) & (y.shift != NONFINITE)
        sound = finite & is_sound(load_products(window, out, rows, columns, True), x, y, a.depth, SCHEME)
        if SCHEME.exact_single_terms:
            ks = tl.maximum(x.term, y.term)
            single = finite & (ks >= 0)
            sound |= single
            if tl.max(ks) >= 0:
                # Adding zero turns -0 into +0, as a sum that starts from zero does.
                product = load_at(a, rows, tl.maximum(ks, 0)) * load_at(b, columns, tl.maximum(ks, 0)) + 0.0
                store_at(window, out, rows, columns, product, single)
        redo(window, out, a, b, rows, columns, ~sound)


@triton.jit
def dotwise_guard(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    notes: tl.tensor,
    alarms: tl.tensor,
    stamp: tl.tensor,
    a_view: View,
    b_view: View,
    shelves: tl.tuple,
    extent: Extent,
    out: Output,
    tiles: tl.tensor,
    SCHEME: tl.constexpr,
    SIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The guard as a launch of its own, which ends at once unless the split pass has raised an alarm."""
    tl.static_assert(SIDE <= ALARM_ROWS)
    if EARLY:
        wait_for_earlier_launch()
    if tl.load(alarms) == stamp:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
            matrix, row, column = find_tile(tile, out, SIDE, SIDE)
            a_home, b_home = (
                shelf_row(shelves[0], extent, matrix, row),
                shelf_row(shelves[1], extent, matrix, column),
            )
            if alarmed(alarms, stamp, a_home) | alarmed(alarms, stamp, b_home):
                a_panel = open_panel(a, a_view, extent, matrix, row)
                b_panel = open_panel(b, b_view, extent, matrix, column)
                a_notes, b_notes = notes + a_home * FIELDS, notes + b_home * FIELDS
                window = open_window(c, (bias, alpha, beta), out, matrix, row, column)
                if needs_review(window, out, a_panel, b_panel, a_notes, b_notes, SCHEME, SIDE):
                    review(window, out, a_panel, b_panel, a_notes, b_notes, SCHEME, SIDE, SIDE)
