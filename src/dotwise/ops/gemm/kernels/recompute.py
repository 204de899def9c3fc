"""Recompute a whole tile on the tensor cores in bfloat16 pieces, whose range is float32's.

Three pieces hold a value exactly, so only underflow can spoil an element. docs/bounds.md derives the test.

A `Panel` is the rows of A, or the columns of B, that one tile needs. A row's **shift** is the exponent of the
power of two by which the split has scaled it. `FORM` holds the options that are compiled in. An `Output`
holds the layout of the result. An element that reaches `NEAR_OVERFLOW` is recomputed, so that no rounding of
ours decides what overflows.
"""

from math import log2

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.language.rounding import convert
from dotwise.numerics import schemes
from dotwise.numerics.bounds import underflow_bound
from dotwise.split.addressing import Panel, load_at
from dotwise.split.guard import NEAR_OVERFLOW, allowed_share
from dotwise.split.output import Output, OutputTile, locate, store_at
from dotwise.split.pieces import MAX_SHIFT, power_of_two, unscale
from dotwise.split.statistics import load_shifts

PIECES, PRODUCTS = tl.constexpr(schemes.BF16X6.pieces), tl.constexpr(schemes.BF16X6.products)
ORDER = tl.constexpr(schemes.BF16X6.order)
# Adding a value to this multiple of itself, and taking the multiple off again, rounds it to bfloat16's bits.
SPLITTER = tl.constexpr(2.0 ** (schemes.FP32.bits - schemes.BF16.bits))
# Rows are scaled by this much more than the split scales them. Sums of 2^31 terms then just stay finite.
HEADROOM = tl.constexpr(32)
# Underflow can cost one scaled term at most this.
LOSS = tl.constexpr(2 * schemes.BF16X6.loss * 2.0**HEADROOM.value)
# From this sum of two shifts up, that loss is under half of the least subnormal.
LOSSLESS_SHIFT = tl.constexpr(round(log2(2 * LOSS.value / underflow_bound(1))))


@triton.jit
def cut_in_three(x: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tuple:
    """Split x into three bfloat16 pieces by Veltkamp's rounding, which on NVIDIA's cards is faster than
    casts."""
    pieces = ()
    for _ in tl.static_range(PIECES - 1):
        piece = (x * SPLITTER + x) - x * SPLITTER
        x -= piece
        pieces = pieces + (convert(piece, tl.bfloat16, INTERPRETED),)
    return pieces + (convert(x, tl.bfloat16, INTERPRETED),)


@triton.jit
def multiply_in_bf16(
    a: Panel, b: Panel, a_shift: tl.tensor, b_shift: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Return the tile's products, with NaN for each that the bound cannot vouch for."""
    a_shift = tl.minimum(a_shift + HEADROOM, MAX_SHIFT)[:, None]
    b_shift = tl.minimum(b_shift + HEADROOM, MAX_SHIFT)[None, :]
    rows, columns = tl.arange(0, a_shift.shape[0])[:, None], tl.arange(0, b_shift.shape[1])[None, :]
    total = tl.zeros((a_shift.shape[0], b_shift.shape[1]), tl.float32)
    for k in tl.range(0, a.depth, FORM.depth, num_stages=FORM.stages):
        ks = k + tl.arange(0, FORM.depth)
        x = load_at(a, rows, ks[None, :]) * power_of_two(a_shift)
        y = load_at(b, columns, ks[:, None]) * power_of_two(b_shift)
        xs, ys = cut_in_three(x, FORM.interpreted), cut_in_three(y, FORM.interpreted)
        block = tl.zeros(total.shape, tl.float32)
        for each in tl.static_range(PRODUCTS):
            block = tl_dot(xs[ORDER[each][0]], ys[ORDER[each][1]], "ieee", block)
        total += block
    sound = tl.abs(total) >= a.depth.to(tl.float32) * LOSS / allowed_share(a.depth)
    products = unscale(total, a_shift, b_shift)
    sound = (sound | (a_shift + b_shift >= LOSSLESS_SHIFT)) & (tl.abs(products) < NEAR_OVERFLOW)
    return tl.where(sound, products, float("nan"))


@triton.jit
def recompute_tile(
    out_tile: OutputTile,
    out: Output,
    a: Panel,
    b: Panel,
    a_statistics: tl.tensor,
    b_statistics: tl.tensor,
    whole: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Replace the `whole` tile, or else only its NaN, so that the other elements keep their bits."""
    rows, columns = tl.arange(0, TILE_M), tl.arange(0, TILE_N)
    a_shift, b_shift = load_shifts(a_statistics, a.rows, rows), load_shifts(b_statistics, b.rows, columns)
    products = multiply_in_bf16(a, b, a_shift, b_shift, FORM)
    tl.debug_barrier()
    pointers, inside = locate(out_tile, rows[:, None], columns[None, :])
    before = tl.load(
        pointers, mask=inside & (tl.full(inside.shape, whole, tl.int1) == 0), other=float("nan")
    ).to(tl.float32)
    store_at(out_tile, out, rows[:, None], columns[None, :], products, before != before)
