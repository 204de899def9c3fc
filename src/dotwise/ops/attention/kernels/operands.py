"""The two kinds of operand. A program holds a tile of one, and streams the other past it.

The streamed one has been split beforehand, with a scale for each channel. The held one takes on the inverses
of those, and then gets a scale for each row.
"""

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.layouts import beside, span
from dotwise.split.pieces import NONFINITE, cut, magnitude_bits, power_of_two, shift_for


@triton.jit
def unit_for(top_bits: tl.tensor) -> tl.tensor:
    """What 1 in a piece stands for, under this largest magnitude: 0 for zeros, and NaN for Inf or NaN."""
    shift = shift_for(top_bits)
    return tl.where(shift == NONFINITE, float("nan"), tl.where(top_bits == 0, 0.0, power_of_two(-shift)))


@triton.jit
def largest_bits(chunks: tl.tuple) -> tl.tensor:
    top = tl.max(magnitude_bits(chunks[0]), 1)
    for chunk in tl.static_range(1, len(chunks)):
        top = tl.maximum(top, tl.max(magnitude_bits(chunks[chunk]), 1))
    return top


@triton.jit
def load_units(units: tl.tensor, key_head: tl.tensor, tokens: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Those of a streamed operand's channels, in chunks, for a tile of these tokens."""
    own, chunks = units + key_head.to(tl.int64) * CHANNELS.padded + span(tokens, CHANNELS.width)[1], ()
    for chunk in tl.static_range(tl.constexpr(CHANNELS.chunks)):
        chunks = chunks + (tl.load(own + chunk * CHANNELS.width),)
    return chunks


@triton.jit
def hold(
    chunks: tl.tuple, units: tl.tuple, factor: tl.tensor, tokens: tl.tensor, SCHEME: tl.constexpr
) -> tl.tuple:
    """The pieces of rows times `factor`, to meet an operand with these units, and the products' unit."""
    folded = ()
    for chunk in tl.static_range(len(chunks)):
        folded = folded + (chunks[chunk] * factor * units[chunk][None, :],)
    top = largest_bits(folded)
    up = power_of_two(shift_for(top))[:, None]
    pieces = ()
    for chunk in tl.static_range(len(chunks)):
        pieces = pieces + (cut(folded[chunk] * up, SCHEME),)
    return pieces, beside(unit_for(top), tokens)
