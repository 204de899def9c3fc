"""The guard that lets `tl_dot` at "highest" keep float32's bound on every value, with bfloat16 pieces.

Scaling both tiles up keeps the pieces of the least floats normal, but lets the greatest overflow. So a pair
of tiles that holds Inf or huge values is multiplied by FMA instead. docs/bounds.md has the argument.
"""

import triton
import triton.language as tl

from dotwise.language.tiles import resized
from dotwise.numerics import schemes

SCALE, UNSCALE = tl.constexpr(schemes.TILE_SCALE), tl.constexpr(schemes.TILE_SCALE**-2)
VALUE_LIMIT = tl.constexpr(schemes.TILE_VALUE_LIMIT)
PRODUCT_LIMIT = tl.constexpr(schemes.TILE_PRODUCT_LIMIT)


@triton.jit
def could_overflow(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return whether the scaled tiles, or a sum of their products, could overflow."""
    a_max, b_max = tl.max(tl.abs(a)), tl.max(tl.abs(b))
    return ~((a_max < VALUE_LIMIT) & (b_max < VALUE_LIMIT) & (a_max * b_max < PRODUCT_LIMIT))


@triton.jit
def multiply_term_by_term(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + a @ b, with the bits of an "ieee" dot.

    That dot is unrolled, so even in a branch that is never taken it would cost seconds of compiling.
    """
    for k in tl.range(a.shape[-1], num_stages=1):
        column = tl.gather(a, tl.full(resized(a.shape, -1, 1), k, tl.int32), -1)
        row = tl.gather(b, tl.full(resized(b.shape, -2, 1), k, tl.int32), -2)
        total = tl.fma(column, row, total)
    return total
