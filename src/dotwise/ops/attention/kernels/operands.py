"""The two kinds of operand. A program holds a tile of one, and streams blocks of the other past it.

The streamed operand has been split beforehand, with a scale for each channel. The held one is multiplied by
the inverses of those scales, and then gets a scale for each row. A scale is a power of two, whose exponent is
its shift, and whose inverse is a descale. A head's channels come in chunks of one width.

A row that holds Inf or NaN has the shift `NONFINITE_SHIFT`.
"""

import triton
import triton.language as tl

from dotwise.language.rounding import magnitude_bits
from dotwise.ops.attention.kernels.layouts import in_layout_of, tile_indices
from dotwise.split.pieces import NONFINITE_SHIFT, cut_pieces, power_of_two, shift_for


@triton.jit
def descale_for(amax_bits: tl.tensor) -> tl.tensor:
    """Return the inverse scale for this largest magnitude. It is 0 for zeros, and NaN for Inf or NaN."""
    shift = shift_for(amax_bits)
    return tl.where(
        shift == NONFINITE_SHIFT, float("nan"), tl.where(amax_bits == 0, 0.0, power_of_two(-shift))
    )


@triton.jit
def largest_bits(chunks: tl.tuple) -> tl.tensor:
    """Return the bits of each row's largest magnitude, over all chunks of channels."""
    amax = tl.max(magnitude_bits(chunks[0]), 1)
    for chunk in tl.static_range(1, len(chunks)):
        amax = tl.maximum(amax, tl.max(magnitude_bits(chunks[chunk]), 1))
    return amax


@triton.jit
def load_descales(
    descales: tl.tensor, key_head: tl.tensor, tokens: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    """Load the inverse scales of a streamed operand's channels, in chunks, for a tile of these tokens."""
    own = descales + key_head.to(tl.int64) * CHANNELS.padded + tile_indices(tokens, CHANNELS.width)[1]
    chunks = ()
    for chunk in tl.static_range(tl.constexpr(CHANNELS.chunks)):
        chunks = chunks + (tl.load(own + chunk * CHANNELS.width),)
    return chunks


@triton.jit
def split_held_rows(
    chunks: tl.tuple, descales: tl.tuple, factor: tl.tensor, tokens: tl.tensor, SCHEME: tl.constexpr
) -> tl.tuple:
    """Split rows times `factor` to meet an operand with these `descales`.

    Return the pieces and the rows' descale.
    """
    folded = ()
    for chunk in tl.static_range(len(chunks)):
        folded = folded + (chunks[chunk] * factor * descales[chunk][None, :],)
    amax = largest_bits(folded)
    up = power_of_two(shift_for(amax))[:, None]
    pieces = ()
    for chunk in tl.static_range(len(chunks)):
        pieces = pieces + (cut_pieces(folded[chunk] * up, SCHEME),)
    return pieces, in_layout_of(descale_for(amax), tokens)
