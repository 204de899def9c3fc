"""The guard that lets `tl_dot` at "highest" keep float32's bound on every value, with bfloat16 pieces.

Scaling both tiles up by `TILE_SCALE` keeps the pieces of the least floats normal, but lets the greatest
overflow. So a pair of tiles that holds Inf, NaN or huge values is multiplied by FMA instead. docs/bounds.md
has the argument.
"""

import triton
import triton.language as tl

from dotwise.language.rounding import magnitude_bits
from dotwise.numerics import schemes

# Each tile is multiplied by `SCALE`, and their product by `UNSCALE`. A pair takes FMA if a value, or the
# product of the two tiles' largest values, passes its limit.
SCALE, UNSCALE = tl.constexpr(schemes.TILE_SCALE), tl.constexpr(schemes.TILE_SCALE**-2)
VALUE_LIMIT = tl.constexpr(schemes.TILE_VALUE_LIMIT)
PRODUCT_LIMIT = tl.constexpr(schemes.TILE_PRODUCT_LIMIT)

CUT_A_PAIR = tl.constexpr("""{
    .reg .b32 x, y, u, v;
    cvt.rn.bf16x2.f32 $0, $4, $3;
    shl.b32 u, $0, 16; and.b32 v, $0, 0xffff0000;
    sub.f32 x, $3, u; sub.f32 y, $4, v;
    cvt.rn.bf16x2.f32 $1, y, x;
    shl.b32 u, $1, 16; and.b32 v, $1, 0xffff0000;
    sub.f32 x, x, u; sub.f32 y, y, v;
    cvt.rn.bf16x2.f32 $2, y, x;
}""")


@triton.jit
def cut_in_pairs(x: tl.tensor) -> tl.tuple:
    """Return the three bfloat16 pieces of values that are far from overflow.

    Triton converts each value by itself, on a unit that has an eighth of the rate.
    """
    return tl.inline_asm_elementwise(
        CUT_A_PAIR, "=&r,=&r,=&r,r,r", [x], (tl.bfloat16, tl.bfloat16, tl.bfloat16), is_pure=True, pack=2
    )


@triton.jit
def could_overflow(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return whether the scaled tiles, or a sum of their products, could overflow."""
    a_max, b_max = largest(a), largest(b)
    return ~((a_max < VALUE_LIMIT) & (b_max < VALUE_LIMIT) & (a_max * b_max < PRODUCT_LIMIT))


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """Return the largest magnitude, or NaN if there is one. A warp reduces integers in one instruction."""
    return tl.max(magnitude_bits(x)).to(tl.float32, bitcast=True)


@triton.jit
def multiply_term_by_term(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + a @ b, with the bits of an "ieee" dot.

    That dot is unrolled, so even in a branch that is never taken it would cost seconds of compiling. Sums
    pick out each column and row, since a gather would make the fast path convert the tiles' layouts.
    """
    places = tl.arange(0, a.shape[-1])
    for k in tl.range(a.shape[-1], num_stages=1):
        column = tl.sum(tl.where(places == k, a, -0.0), -1, keep_dims=True)
        row = tl.sum(tl.where(places[:, None] == k, b, -0.0), -2, keep_dims=True)
        total = tl.fma(column, row, total)
    return total
