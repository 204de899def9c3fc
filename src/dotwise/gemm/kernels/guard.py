"""The guard: looks again at a stored tile whose rows or columns hold anything that could break the bound.

It works from memory, a strip at a time, so that it takes no registers from the product.
"""

import triton
import triton.language as tl

from dotwise import schemes
from dotwise.gemm.kernels.addressing import Panel, Window, load_at, load_products, store_at
from dotwise.gemm.kernels.notes import EMPTY, Notes, load_notes
from dotwise.gemm.kernels.pieces import NONFINITE, unscale
from dotwise.gemm.kernels.redo import redo

GUARD_SHARE = tl.constexpr(schemes.GUARD_SHARE)
GUARD_TERMS = tl.constexpr(schemes.GUARD_TERMS)
NEAR_OVERFLOW = tl.constexpr(schemes.NEAR_OVERFLOW)

# Between rows with at least this shift, no sum of 2^31 terms comes near overflow.
LEAST_SAFE_SHIFT = tl.constexpr(schemes.ROW_TOP - 47)


@triton.jit
def any_unusual(notes: Notes) -> tl.tensor:
    return tl.max(((notes.shift < LEAST_SAFE_SHIFT) | (notes.faint > 0) | (notes.term >= 0)).to(tl.int32)) > 0


@triton.jit
def is_sound(product: tl.tensor, a: Notes, b: Notes, depth: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """Whether what the faint values may have cost an element is small beside it."""
    faint = a.faint.to(tl.float32) + b.faint.to(tl.float32)
    # A faint value costs nothing against a row of zeros.
    loss = tl.where((a.term != EMPTY) & (b.term != EMPTY), faint * SCHEME.loss, 0.0)
    share = tl.minimum(depth, GUARD_TERMS).to(tl.float32) * GUARD_SHARE
    least = unscale(loss * (1 / share), a.shift, b.shift)
    return (least <= tl.abs(product)) & (tl.abs(product) < NEAR_OVERFLOW)


@triton.jit
def review(
    window: Window,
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
        sound = finite & is_sound(load_products(window, rows, columns), x, y, a.depth, SCHEME)
        if SCHEME.exact_single_terms:
            ks = tl.maximum(x.term, y.term)
            single = finite & (ks >= 0)
            sound |= single
            if tl.max(ks) >= 0:
                # Adding zero turns -0 into +0, as a sum that starts from zero does.
                product = load_at(a, rows, tl.maximum(ks, 0)) * load_at(b, columns, tl.maximum(ks, 0)) + 0.0
                store_at(window, rows, columns, product, single)
        redo(window, a, b, rows, columns, ~sound)
