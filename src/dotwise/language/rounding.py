"""Operations on the bits of float32 values inside a kernel, such as rounding to TF32 and bfloat16."""

import triton
import triton.language as tl

from dotwise.numerics import schemes

FP32_BITS = tl.constexpr(schemes.FP32.bits)
BF16_BITS = tl.constexpr(schemes.BF16.bits)
INFINITY_BITS = tl.constexpr(0x7F800000)
"""The bits of Inf in float32. Those of every finite magnitude are less."""


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Return integers that are ordered as |x| is, with NaN above Inf."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def round_bits(x: tl.tensor, BITS: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    """Return x with `BITS` significant bits, still as float32. A NaN may come out as anything."""
    SPARE: tl.constexpr = FP32_BITS - BITS
    HALF: tl.constexpr = tl.constexpr(1) << (SPARE - 1)
    bits = x.to(tl.int32, bitcast=True)
    if ROUNDING == "even":
        bits += ((bits >> SPARE) & 1) + (HALF - 1)
    elif ROUNDING == "away":
        bits += HALF
    return (bits >> SPARE << SPARE).to(tl.float32, bitcast=True)


@triton.jit
def round_or_nan(x: tl.tensor, BITS: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    """Return x with `BITS` significant bits, still as float32. A NaN stays a NaN."""
    return tl.where(x == x, round_bits(x, BITS, ROUNDING), float("nan"))


@triton.jit
def convert(x: tl.tensor, TYPE: tl.constexpr, INTERPRETED: tl.constexpr) -> tl.tensor:
    """Return x.to(TYPE). The interpreter truncates to bfloat16, and not every target converts 8-bit floats to
    it."""
    if x.dtype == TYPE:
        result = x
    elif INTERPRETED and x.dtype == tl.bfloat16:
        result = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True).to(TYPE)
    elif INTERPRETED and tl.bfloat16 == TYPE:
        bits = round_or_nan(x.to(tl.float32), BF16_BITS, "even").to(tl.int32, bitcast=True)
        result = (bits >> 16).to(tl.int16).to(TYPE, bitcast=True)
    elif x.dtype.is_fp8():
        result = x.to(tl.float16).to(tl.float32).to(TYPE)
    else:
        result = x.to(TYPE)
    return result
