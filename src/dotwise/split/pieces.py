"""Scaling a row, cutting values into pieces, and fetching the pieces that were cut beforehand."""

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.language.rounding import round_bits
from dotwise.numerics import schemes
from dotwise.split.addressing import Workspace

ROW_TOP = tl.constexpr(schemes.ROW_TOP)
MAX_SHIFT = tl.constexpr(schemes.MAX_SHIFT)

# The shift that `shift_for` gives to a row with Inf or NaN, and to no other.
NONFINITE = tl.constexpr(schemes.ROW_TOP - 129)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """For exponents from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order as |x| does, with NaN above Inf."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def shift_for(top_bits: tl.tensor) -> tl.tensor:
    """The power of two that scales a row with this largest magnitude."""
    return tl.minimum(-(top_bits >> 23) + ROW_TOP + 126, MAX_SHIFT)


@triton.jit
def unscale(x: tl.tensor, a_shift: tl.tensor, b_shift: tl.tensor) -> tl.tensor:
    """x / 2^(a_shift + b_shift), in two like halves.

    The whole factor may lie outside float32, and one operand's scale after the other's could overflow or
    underflow where the result does not.
    """
    a_half, b_half = a_shift >> 1, b_shift >> 1
    x *= power_of_two(-a_half) * power_of_two(-b_half)
    return x * (power_of_two(a_half - a_shift) * power_of_two(b_half - b_shift))


@triton.jit
def round_piece(x: tl.tensor, SCHEME: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """x rounded to the scheme's format: as float16 if it is that, else still as float32."""
    if SCHEME.format.narrow:
        piece = x.to(tl.float16)
    else:
        piece = round_bits(x, SCHEME.format.bits, tl.constexpr(SCHEME.roundings[PIECE]))
    return piece


@triton.jit
def cut(x: tl.tensor, SCHEME: tl.constexpr) -> tl.tuple:
    """The pieces of scaled values, largest first."""
    pieces = (round_piece(x, SCHEME, 0),)
    for piece in tl.static_range(1, len(SCHEME.roundings)):
        x = (x - pieces[piece - 1].to(tl.float32)) * SCHEME.lift
        pieces = pieces + (round_piece(x, SCHEME, piece),)
    return pieces


@triton.jit
def fetch(
    source: tl.tensor,
    space: Workspace,
    row: tl.tensor,
    k: tl.tensor,
    SCHEME: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tl.tuple:
    """A block of every piece. Rows past the operand's last hold other rows, whose results are not stored."""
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
    """total + a @ b.T for one pair of pieces, in the matrix unit."""
    return tl_dot(a, b.T, "tf32" if SCHEME.format.name == "tf32" else "ieee", total)


@triton.jit
def add_corrections(a: tl.tuple, b: tl.tuple, total: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    for product in tl.static_range(len(SCHEME.corrections)):
        total = multiply(a[SCHEME.corrections[product][0]], b[SCHEME.corrections[product][1]], total, SCHEME)
    return total
