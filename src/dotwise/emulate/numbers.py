"""Roundings that NumPy lacks. Inf and NaN pass through all of them.

A scheme cuts a value into pieces. Each later piece is what the earlier ones leave, times the scheme's
`low_piece_scale`. A format is `narrow` if its range is smaller than float32's.
"""

import numpy as np

from dotwise.numerics.schemes import FP32, Format, Rounding, Scheme

Array = np.ndarray

NO_EXPONENT = -500
"""The exponent of zero. Whatever is added to it, it stays under any product's."""


def round_to(x: Array, format: Format, rounding: Rounding) -> Array:
    """Return float32 values rounded to the format, still as float32."""
    if format.narrow:
        return x.astype(np.float16).astype(np.float32)
    rounded = format.round_bits(x.view(np.int32), rounding).view(np.float32)
    return np.where(np.isnan(x), np.float32("nan"), rounded)


def nth_piece(x: Array, scheme: Scheme, index: int, by_hand: bool = False) -> Array:
    """Return one of a scheme's pieces. The last keeps its low bits if the tensor core is left to truncate it.

    Where `tl_dot` cuts `by_hand`, it truncates a value that would round to Inf. Triton does not, and its
    rounding to TF32 leaves a NaN's payload for the tensor core to truncate, which can make it Inf.
    """
    format = scheme.format
    huge = np.abs(x) > format.largest if by_hand else False
    for rounding in scheme.roundings[: index + 1]:
        if rounding == "truncate":
            return x
        cut = round_to(x, format, rounding)
        cut = (
            np.where(huge, round_to(x, format, "truncate"), cut) if by_hand else np.where(np.isnan(x), x, cut)
        )
        x = (x - cut) * np.float32(scheme.low_piece_scale)
    return cut


def exponents(x: Array, format: Format) -> Array:
    """Return each value's exponent as the format stores it, so that a subnormal has the least."""
    found = np.maximum(np.frexp(x)[1] - 1, format.min_exponent)
    return np.where(x == 0, NO_EXPONENT, found).astype(np.int16)


def power_of_two(exponent: Array) -> Array:
    """Return 2^exponent exactly, in float64."""
    return ((exponent.astype(np.int64) + 1023) << 52).view(np.float64)


def truncate(x: Array) -> Array:
    """Convert float64 to float32 toward zero, but to Inf from 2^128 up."""
    nearest = x.astype(np.float32)
    size = np.abs(x)
    return (nearest.view(np.int32) - ((np.abs(nearest) > size) & (size < 2.0**128))).view(np.float32)


def flush(x: Array, format: Format = FP32) -> Array:
    """Replace subnormals by zeros of their sign."""
    return np.where(np.abs(x) < 2.0**format.min_exponent, x * 0, x)


def fma(a: Array, b: Array, c: Array) -> Array:
    """Return a * b + c of float32 values, rounded once."""
    product = np.multiply(a, b, dtype=np.float64)
    total = np.asarray(product + c)
    # The float64 sum may have been rounded onto a tie of float32. Making an inexact sum odd prevents that.
    from_c = total - product
    lost = (product - (total - from_c)) + (c - from_c)
    inexact = np.abs(lost) > 0
    bits = total.view(np.int64) - (inexact & (np.signbit(lost) != np.signbit(total)))
    return np.asarray(bits | inexact).view(np.float64).astype(np.float32)
