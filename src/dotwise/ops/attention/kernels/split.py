"""The split pass of two streamed operands, with a scale for each channel of each key head.

An operand is **streamed** if the main kernel walks over its blocks: the keys and values, or in the backward
pass also the queries and dO. A row of dO is first brought to about 1 by its **factor**, a power of two. A
program reads a slab of channels through all tokens twice: first for their largest values, and then from the
cache to split them. A descale is the inverse of a channel's scale.

`geometry.batch[3]` query heads share a key head, and each key head has one of the guard's flags in
`verdicts`. `Buffers` holds the pass's pointers and scalars. `FORM` holds the options that are compiled in,
such as `pdl`: programmatic dependent launch, which lets a kernel start while the one before it ends.
"""

import triton
import triton.language as tl

from dotwise.language.rounding import magnitude_bits
from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, Head, Strides, locate, open_head
from dotwise.ops.attention.kernels.operands import descale_for
from dotwise.ops.attention.kernels.scores import key_codes
from dotwise.ops.attention.kernels.statistics import find_statistics
from dotwise.ops.attention.kernels.verdicts import clear_verdict
from dotwise.split.addressing import grid_dependency_wait
from dotwise.split.pieces import cut_pieces, power_of_two, shift_for


@triton.jit
def load_slab(
    head: Head,
    factors: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    SIZE: tl.constexpr,
    FACTORED: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tensor:
    """Load these tokens and channels of a head. With `FACTORED`, each token is scaled by its factor."""
    pointers, inside = locate(head, tokens, channels, SIZE)
    x = tl.load(pointers, inside, 0.0, eviction_policy=POLICY)
    if FACTORED:
        x *= tl.load(factors + tokens, tokens < head.tokens, 0.0)[:, None]
    return x


@triton.jit
def split_slab(
    x: tl.tensor,
    strides: Strides,
    pieces: tl.tensor,
    descales: tl.tensor,
    buffers: Buffers,
    geometry: Geometry,
    key_head: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
    SCHEME: tl.constexpr,
    TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
    FACTORED: tl.constexpr,
) -> None:
    """Split a slab of channels of one key head, and fill each head with zeros up to its padded length."""
    group = geometry.batch[3]
    if QUERIES:
        members, length, padded = group, geometry.queries, geometry.padded_queries
    else:
        members, length, padded = 1, geometry.keys, geometry.padded_keys
    amax = tl.zeros(channels.shape, tl.int32)
    for member in range(members):
        head = open_head(x, strides, geometry, key_head * group + member, length)
        factors = find_statistics(buffers, geometry, key_head * group + member).factors
        for first in range(0, length, TOKENS):
            slab = load_slab(
                head, factors, first + tl.arange(0, TOKENS), channels, CHANNELS.size, FACTORED, ""
            )
            amax = tl.maximum(amax, tl.max(magnitude_bits(slab), 0))
    tl.store(descales + key_head.to(tl.int64) * CHANNELS.padded + channels, descale_for(amax))

    up = power_of_two(shift_for(amax))[None, :]
    rows = (geometry.heads // group * members).to(tl.int64) * padded
    for member in range(members):
        head = open_head(x, strides, geometry, key_head * group + member, length)
        factors = find_statistics(buffers, geometry, key_head * group + member).factors
        row = (key_head * members + member).to(tl.int64) * padded
        # The tokens that were read last are the likeliest to be in the cache.
        for turn in range(tl.cdiv(padded, TOKENS)):
            tokens = (tl.cdiv(padded, TOKENS) - 1 - turn) * TOKENS + tl.arange(0, TOKENS)
            parts = cut_pieces(
                load_slab(head, factors, tokens, channels, CHANNELS.size, FACTORED, "evict_first") * up,
                SCHEME,
            )
            for piece in tl.static_range(len(parts)):
                places = (rows * piece + row + tokens[:, None]) * CHANNELS.padded + channels[None, :]
                tl.store(pieces + places, parts[piece], tokens[:, None] < padded)


@triton.jit
def dotwise_attention_split(
    buffers: Buffers,
    first_pieces: tl.tensor,
    second_pieces: tl.tensor,
    geometry: Geometry,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    SLAB: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Split the keys and the values, or with `QUERIES` the queries and dO, whose rows first get their
    factors.

    The split of the keys comes first in a call, so it also clears the guard's flags and draws the keys' codes
    for dropout.
    """
    SCHEME: tl.constexpr = FORM.scheme
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    SLABS: tl.constexpr = (KEYS.padded + VALUES.padded) // SLAB
    if FORM.pdl:
        grid_dependency_wait()
    key_head, start = tl.program_id(0) // SLABS, tl.program_id(0) % SLABS * SLAB
    channels = start + tl.arange(0, SLAB)
    if QUERIES:
        first, second = (buffers.query, geometry.query), (buffers.grad, geometry.grad)
    else:
        first, second = (buffers.key, geometry.key), (buffers.value, geometry.value)
    if start < KEYS.padded:
        split_slab(
            first[0], first[1], first_pieces, buffers.key_descales, buffers, geometry, key_head,
            channels, KEYS, SCHEME, TOKENS, QUERIES, FACTORED=False,
        )  # fmt: skip
    else:
        split_slab(
            second[0], second[1], second_pieces, buffers.value_descales, buffers, geometry, key_head,
            channels - KEYS.padded, VALUES, SCHEME, TOKENS, QUERIES, QUERIES,
        )  # fmt: skip
    if not QUERIES:
        if start == 0:
            clear_verdict(buffers.verdicts, key_head)
        if FORM.dropout:
            for token in range(tl.program_id(0) * TOKENS, geometry.padded_keys, tl.num_programs(0) * TOKENS):
                keys = token + tl.arange(0, TOKENS)
                tl.store(buffers.codes + keys, key_codes(buffers, keys), keys < geometry.padded_keys)
