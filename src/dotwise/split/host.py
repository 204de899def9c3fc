"""The split and the guard's rule in PyTorch operations, for the CPU path and the emulator.

A format is `narrow` if its range is smaller than float32's. A row is scaled so that its largest value lies
just under 2^ROW_TOP. A scheme's `low_piece_scale` is the power of two by which a low piece is multiplied.

A value is **faint** if it is so small beside the largest of its row that its pieces lose bits, which costs a
scaled sum at most the scheme's `loss`. The **guard** finds the elements of a product that faint values may
have spoiled, and redoes them in float64. An element that reaches `NEAR_OVERFLOW` is recomputed, so that no
rounding of ours decides what overflows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.numerics.bounds import guard_share
from dotwise.numerics.schemes import MAX_SHIFT, NEAR_OVERFLOW, ROW_TOP, Format, Rounding, Scheme


class RowStatistics(NamedTuple):
    """What the guard must know of an operand's rows.

    Each field has one value a row, in a last dimension of 1.
    """

    shift: Tensor
    """The row is multiplied by 2^shift."""
    faint: Tensor
    """The number of faint values in the row."""
    terms: Tensor
    """The number of nonzero values in the row."""
    finite: Tensor
    """Whether the row has no Inf or NaN."""
    weight: Tensor
    """The row's scaled magnitudes add up to less than this times 2^ROW_TOP. It is Inf for a row with no faint
    value."""

    @property
    def columns(self) -> "RowStatistics":
        """The same statistics transposed, as a second operand's lie along the result's columns."""
        return RowStatistics(*(each.mT for each in self))


def row_statistics(x: Tensor, scheme: Scheme, depth: int) -> RowStatistics:
    """Take the statistics of float32 rows along the last dimension, reading `depth` values at a time."""
    parts = [x[..., k : k + depth] for k in range(0, x.shape[-1], depth)]
    amax = x.new_zeros(*x.shape[:-1], 1)
    for part in parts:
        amax = amax.maximum(part.abs().amax(-1, keepdim=True))
    shift = (ROW_TOP + 126 - (amax.abs().view(torch.int32) >> 23)).clamp(max=MAX_SHIFT)
    terms, strong, total = amax.new_zeros(3, *amax.shape, dtype=torch.float64)
    for part in parts:
        size = (part * power_of_two(shift)).abs()
        terms += (part != 0).sum(-1, keepdim=True)
        strong += (size >= scheme.faint).sum(-1, keepdim=True)
        total += (size.floor() + 1).sum(-1, keepdim=True, dtype=torch.float64)
    weight = torch.where(terms > strong, total // 2**ROW_TOP + 1, torch.inf)
    return RowStatistics(shift, terms - strong, terms, amax.isfinite(), weight)


def judge_elements(
    product: Tensor, rows: RowStatistics, columns: RowStatistics, k: int, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Return which elements are a single float32 product, and which must be recomputed in float64."""
    faint = rows.faint.minimum(columns.weight) + columns.faint.minimum(rows.weight)
    # A faint value costs nothing against a row of zeros.
    loss = (faint * scheme.loss * ((rows.terms > 0) & (columns.terms > 0))).float()
    least = unscale(loss * (1 / loss.new_tensor(guard_share(k))), rows.shift, columns.shift)
    sound = (least <= product.abs()) & (product.abs() < NEAR_OVERFLOW)
    finite = rows.finite & columns.finite
    single = finite & ((rows.terms == 1) | (columns.terms == 1)) & scheme.exact_single_terms
    return single, ~(single | (finite & sound))


def unscale(x: Tensor, a_shift: Tensor, b_shift: Tensor) -> Tensor:
    """Return x / 2^(a_shift + b_shift), in two halves as the kernels do, so that a subnormal rounds as
    there."""
    a_half, b_half = a_shift >> 1, b_shift >> 1
    x = x * (power_of_two(-a_half) * power_of_two(-b_half))
    return x * (power_of_two(a_half - a_shift) * power_of_two(b_half - b_shift))


def power_of_two(exponent: Tensor) -> Tensor:
    """Return 2^exponent in float32, for int32 exponents from -126 to 127."""
    return ((exponent + 127) << 23).view(torch.float32)


def cut(x: Tensor, shift: Tensor, scheme: Scheme) -> list[Tensor]:
    """Return the pieces of the scaled rows in float64, largest first.

    They add up to about the scaled values.
    """
    rest, pieces = x * power_of_two(shift), []
    for index, rounding in enumerate(scheme.roundings):
        piece = round_to(rest, scheme.format, rounding)
        pieces.append(piece.double() / scheme.low_piece_scale**index)
        rest = (rest - piece) * scheme.low_piece_scale
    return pieces


def round_to(x: Tensor, format: Format, rounding: Rounding) -> Tensor:
    """Round finite float32 values to the format, and return them as float32."""
    if format.narrow:
        return x.half().float()
    return format.round_bits(x.view(torch.int32), rounding).view(torch.float32)
