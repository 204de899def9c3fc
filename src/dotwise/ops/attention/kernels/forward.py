"""The steps of the forward pass, in which a tile of queries meets its head's keys and values."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, filled, load_rows, open_head
from dotwise.ops.attention.kernels.operands import hold, load_units
from dotwise.ops.attention.kernels.scores import (
    LOG2_E,
    exponents,
    is_kept,
    open_mask,
    query_codes,
    score_allowance,
    score_factor,
    sign_of,
)
from dotwise.ops.attention.kernels.sums import Sum, make_term, scaled_term, shift_block, store_sum
from dotwise.ops.attention.kernels.verdicts import flag_unless
from dotwise.split.pieces import power_of_two

# Finite, so that a row's top may be taken from its scores before it has met a key that it sees.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Queries(NamedTuple):
    """A tile of them."""

    head: Any
    key_head: Any
    tokens: Any
    factor: Any
    codes: Any
    mask: Any


@triton.jit
def open_queries(
    buffers: Buffers, geometry: Geometry, head: tl.tensor, tokens: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The tile, and its pieces."""
    SCHEME: tl.constexpr = FORM.scheme
    KEYS: tl.constexpr = FORM.keys
    key_head = head // geometry.batch[3]
    rows = load_rows(open_head(buffers.query, geometry.query, geometry, head, geometry.queries), tokens, KEYS)
    units = load_units(buffers.key_units, key_head, tokens, KEYS)
    held, unit = hold(rows, units, sign_of(buffers.scale), tokens, SCHEME)
    codes = query_codes(buffers, geometry, head, tokens) if FORM.dropout else tokens
    mask = open_mask(buffers, geometry, head)
    return Queries(head, key_head, tokens, score_factor(unit, buffers.scale), codes, mask), held


@triton.jit
def start_softmax(tokens: tl.tensor) -> tl.tuple:
    return filled(tokens, LOWEST), filled(tokens, 0.0)


@triton.jit
def weigh(
    tile: Queries,
    geometry: Geometry,
    softmax: tl.tuple,
    output: Sum,
    scores: tl.tensor,
    codes: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """A block's term of the output, and each row's largest score and total so far."""
    SCHEME: tl.constexpr = FORM.scheme
    before, total = softmax
    factor, highest = tile.factor, tl.max(scores, 1)
    if FORM.biased:
        top = tl.maximum(before, highest)
        carry = tl.exp2((before - top) * LOG2_E)
    else:
        top = tl.maximum(before, tl.ceil(highest * (factor * LOG2_E)))
        carry = tl.exp2(before - top)
    if FORM.dropout:
        weights = tl.exp2(exponents(scores, factor[:, None], top[:, None], FORM))
        added = tl.sum(weights, 1)
        term = make_term(output, carry, tl.where(is_kept(tile.codes, codes, geometry), weights, 0.0), SCHEME)
    else:
        largest = tl.exp2(exponents(highest, factor, top, FORM))
        shift = shift_block(output, carry, largest)
        if SCHEME.steps is None and not FORM.biased:
            # A shift in the exponent saves a product, and costs bits that one piece does not hold.
            scaled = tl.exp2(exponents(scores, factor[:, None], (top - shift)[:, None], FORM))
            added = tl.sum(scaled, 1) * power_of_two(-shift)
        else:
            weights = tl.exp2(exponents(scores, factor[:, None], top[:, None], FORM))
            scaled, added = weights * power_of_two(shift)[:, None], tl.sum(weights, 1)
        term = scaled_term(output, carry, largest, shift, scaled, SCHEME)
    return term, (top, total * carry + added)


@triton.jit
def close_output(
    tile: Queries,
    buffers: Buffers,
    geometry: Geometry,
    softmax: tl.tuple,
    output: Sum,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """A row that fails the guard gets NaN for the logarithm of its total, and one that sees no key gets 0."""
    VALUES: tl.constexpr = FORM.values
    top, total = softmax
    tokens, outside = tile.tokens, tile.tokens >= geometry.queries
    inverse = tl.where(total == 0, 0.0, tl.div_rn(filled(tokens, 1.0) * buffers.gain, total))
    out = open_head(buffers.out, geometry.out, geometry, tile.head, geometry.queries)
    units = load_units(buffers.value_units, tile.key_head, tokens, VALUES)
    sound = store_sum(out, tokens, output, units, inverse, VALUES, BLOCK, FORM)
    top = tl.where(total == 0, 0.0, top if FORM.biased else top * (1 / LOG2_E))
    sound = (sound & (tile.factor <= score_allowance(top, FORM))) | outside
    logarithm = tl.where(sound, tl.where(total == 0, 0.0, top + tl.log(total)), float("nan"))
    own = buffers.logarithms + tile.head.to(tl.int64) * geometry.pitch
    tl.store(own + tokens, tl.where(outside, float("inf"), logarithm), tokens < geometry.pitch)
    flag_unless(sound, buffers.verdicts, tile.key_head)
