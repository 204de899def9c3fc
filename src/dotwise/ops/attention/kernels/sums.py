"""A running sum of weights times a streamed operand, with its scale and the guard's test of its rows.

Each row of each block of weights is scaled to just under 2^ROW_TOP, and the sum is rescaled by powers of two
to match. A **descale** is the inverse of a scale.

A value is **faint** if it is so small beside its scale that its float16 pieces lose bits. `FORM.scheme.loss`
is the most that one such value can cost, and `FORM.share` the part of a result that all of them may cost.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.language.rounding import magnitude_bits
from dotwise.ops.attention.kernels.addressing import Head, filled_like, locate_chunk
from dotwise.ops.attention.kernels.layouts import in_layout_of, tile_indices
from dotwise.split.pieces import ROW_TOP, cut_pieces, power_of_two, shift_for

# A block's scale stays within this factor of the blocks before it, so that their sum cannot overflow.
LEAST_BLOCK = tl.constexpr(2.0**-50)
# The least normal float32 stands in for a scale of zero, which could not be inverted.
LEAST_NORMAL = tl.constexpr(2.0**-126)


class Sum(NamedTuple):
    """A running sum over blocks, such as P V, held as scaled chunks of channels."""

    chunks: Any
    descale: Any
    """The inverse of each row's scale, apart from the scales of the operand's channels."""
    mass: Any
    """The sum of each block's largest weight."""


class Term(NamedTuple):
    """A block of weights, split and ready to be added to a `Sum`."""

    pieces: Any
    ratio: Any
    """The factor that rescales the sum so far."""
    descale: Any
    mass: Any
    """The fields `descale` and `mass` are those of the sum once this block is added."""


@triton.jit
def start_sum(tokens: tl.tensor, CHANNELS: tl.constexpr) -> Sum:
    """Return a sum of zeros, with a row for each token."""
    rows, channels = tile_indices(tokens, CHANNELS.width)
    chunks = ()
    for _ in tl.static_range(tl.constexpr(CHANNELS.chunks)):
        chunks = chunks + (filled_like(rows[:, None] + channels[None, :], 0.0),)
    return Sum(chunks, filled_like(tokens, LEAST_NORMAL), filled_like(tokens, 0.0))


@triton.jit
def shift_block(before: Sum, row_scale: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Return the exponent of the scale for a block with this largest weight."""
    return shift_for(magnitude_bits(tl.maximum(largest, before.mass * row_scale * LEAST_BLOCK)))


@triton.jit
def scaled_term(
    before: Sum,
    row_scale: tl.tensor,
    largest: tl.tensor,
    shift: tl.tensor,
    scaled: tl.tensor,
    SCHEME: tl.constexpr,
) -> Term:
    """Make a term from weights that were multiplied by 2^shift.

    `row_scale` is the factor on the sum so far.
    """
    ratio = in_layout_of(before.descale * power_of_two(shift) * row_scale, before.chunks[0])
    return Term(
        cut_pieces(scaled, SCHEME), ratio[:, None], power_of_two(-shift), before.mass * row_scale + largest
    )


@triton.jit
def make_term(before: Sum, row_scale: tl.tensor, weights: tl.tensor, SCHEME: tl.constexpr) -> Term:
    """Scale each row of a block of weights, and split it into a term for the sum `before` it."""
    largest = tl.max(tl.abs(weights), 1)
    shift = shift_block(before, row_scale, largest)
    return scaled_term(before, row_scale, largest, shift, weights * power_of_two(shift)[:, None], SCHEME)


@triton.jit
def store_sum(
    head: Head,
    tokens: tl.tensor,
    total: Sum,
    descales: tl.tuple,
    factor: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Store a sum's rows, with their scales undone and each times its `factor`.

    `descales` are those of the streamed operand's channels. Return for each row whether it passes the guard:
    it must be finite, and large beside what faint values may have cost it.
    """
    widest = tl.max(descales[0])
    for chunk in tl.static_range(1, len(descales)):
        widest = tl.maximum(widest, tl.max(descales[chunk]))
    descale = in_layout_of(total.descale, total.chunks[0])[:, None]
    factor = in_layout_of(factor, total.chunks[0])[:, None]
    strength, size = filled_like(tokens, 0.0), filled_like(tokens, 0.0)
    for chunk in tl.static_range(len(descales)):
        rows = total.chunks[chunk] * descale * factor * descales[chunk][None, :]
        pointers, inside = locate_chunk(head, tokens, chunk, CHANNELS)
        tl.store(pointers, rows, inside)
        shares = descales[chunk] * invert(tl.maximum(widest, LEAST_NORMAL))
        strength = tl.maximum(
            strength, in_layout_of(tl.max(tl.abs(total.chunks[chunk]) * shares[None, :], 1), tokens)
        )
        size += in_layout_of(tl.sum(tl.abs(rows), 1), tokens)
    loss = (
        total.mass
        * invert(total.descale)
        * tl.where(widest == 0, 0.0, FORM.scheme.loss * BLOCK * 2.0**-ROW_TOP)
    )
    return (loss <= strength * FORM.share) & (size < float("inf"))


@triton.jit
def invert(power: tl.tensor) -> tl.tensor:
    """Return the inverse of a power of two."""
    return power_of_two(-(magnitude_bits(power) >> 23) + 127)
