"""Scale a row, split values into pieces, and load pieces that were split beforehand.

A row's shift is the exponent of the power of two by which the split scales it. It brings the row's largest
value to just under 2^ROW_TOP. Each further piece is what the ones before left over, times the scheme's
`low_piece_scale`.

A format is `narrow` if its range is smaller than float32's. The `Workspace` is the matrix of all pieces. A
scheme's `corrections` are its products with a low piece.
"""

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.language.rounding import round_bits
from dotwise.numerics import schemes
from dotwise.split.addressing import Workspace

ROW_TOP = tl.constexpr(schemes.ROW_TOP)
MAX_SHIFT = tl.constexpr(schemes.MAX_SHIFT)

# The shift that `shift_for` gives to a row with Inf or NaN, and to no other.
NONFINITE_SHIFT = tl.constexpr(schemes.ROW_TOP - 129)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Return 2^exponent in float32, for exponents from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def shift_for(amax_bits: tl.tensor) -> tl.tensor:
    """Return the exponent of the scale for a row with this largest magnitude."""
    return tl.minimum(-(amax_bits >> 23) + ROW_TOP + 126, MAX_SHIFT)


@triton.jit
def unscale(x: tl.tensor, a_shift: tl.tensor, b_shift: tl.tensor) -> tl.tensor:
    """Return x / 2^(a_shift + b_shift), by two factors of like size.

    The whole factor may lie outside float32, and one operand's scale after the other's could overflow or
    underflow where the result does not.
    """
    a_half, b_half = a_shift >> 1, b_shift >> 1
    x *= power_of_two(-a_half) * power_of_two(-b_half)
    return x * (power_of_two(a_half - a_shift) * power_of_two(b_half - b_shift))


@triton.jit
def round_piece(x: tl.tensor, SCHEME: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """Round x to the scheme's format. The result is float16 for that format, and otherwise still float32."""
    if SCHEME.format.narrow:
        piece = x.to(tl.float16)
    else:
        piece = round_bits(x, SCHEME.format.bits, tl.constexpr(SCHEME.roundings[PIECE]))
    return piece


@triton.jit
def cut_pieces(x: tl.tensor, SCHEME: tl.constexpr) -> tl.tuple:
    """Split scaled values into the scheme's pieces, largest first."""
    pieces = (round_piece(x, SCHEME, 0),)
    for piece in tl.static_range(1, len(SCHEME.roundings)):
        x = (x - pieces[piece - 1].to(tl.float32)) * SCHEME.low_piece_scale
        pieces = pieces + (round_piece(x, SCHEME, piece),)
    return pieces


@triton.jit
def load_pieces(
    source: tl.tensor,
    space: Workspace,
    row: tl.tensor,
    k: tl.tensor,
    SCHEME: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tl.tuple:
    """Load a block of every piece.

    Past the operand's last row lie other rows, whose results are not stored.
    """
    pieces = ()
    for piece in tl.static_range(len(SCHEME.roundings)):
        if DESCRIPTORS:
            block = source.load([(piece * space.rows + row).to(tl.int32), k])
        else:
            rows = tl.minimum(row + tl.arange(0, ROWS), space.rows - 1) + piece * space.rows
            ks = tl.arange(0, DEPTH)[None, :]
            block = tl.load(source + k + (rows[:, None] * space.pitch + ks), ks < space.pitch - k, 0.0)
        pieces = pieces + (block,)
    return pieces


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """Return total + a @ b.T for one pair of pieces, on the tensor cores."""
    return tl_dot(a, b.T, "tf32" if SCHEME.format.name == "tf32" else "ieee", total)


@triton.jit
def add_corrections(a: tl.tuple, b: tl.tuple, total: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """Return total plus the products that have a low piece, which are all but the main one."""
    for product in tl.static_range(len(SCHEME.corrections)):
        total = multiply(a[SCHEME.corrections[product][0]], b[SCHEME.corrections[product][1]], total, SCHEME)
    return total
