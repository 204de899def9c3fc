"""The steps of the forward pass. A program holds a tile of queries, and streams keys and values past it.

The tile is held: it is split into float16 pieces once, for all the blocks that stream past it. A term is a
block of weights, scaled and split, and a descale is the inverse of the power of two by which a row or a
channel was scaled. The `gain` is the factor on the weights that dropout keeps.

A value far below the largest of its row or channel is faint: its pieces lose bits. An allowance is the
largest scale that a tile may have before its faint values do harm. If faint values may have spoiled a row,
the guard flags that row, and its key head in `verdicts`. A later kernel recomputes the row.

`Buffers` holds the pass's pointers and scalars, and `geometry.batch[3]` query heads share a key head. `FORM`
holds the options that are compiled in: `biased` is set if a float mask is added to the scores, and the
scheme's `steps` is None if it has a single product.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, filled_like, load_rows, open_head
from dotwise.ops.attention.kernels.operands import load_descales, split_held_rows
from dotwise.ops.attention.kernels.scores import (
    LOG2_E,
    is_kept,
    open_mask,
    query_codes,
    score_allowance,
    score_factor,
    shifted_scores,
    sign_of,
)
from dotwise.ops.attention.kernels.sums import Sum, make_term, scaled_term, shift_block, store_sum
from dotwise.ops.attention.kernels.verdicts import flag_unless
from dotwise.split.pieces import power_of_two

# This is finite, so that a row's maximum can be subtracted before the row has met a key that it sees.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Queries(NamedTuple):
    """A tile of queries."""

    head: Any
    key_head: Any
    tokens: Any
    factor: Any
    """The factor that turns each row's scaled products with the keys into scores."""
    codes: Any
    """Each query's random number for dropout."""
    mask: Any


@triton.jit
def open_queries(
    buffers: Buffers, geometry: Geometry, head: tl.tensor, tokens: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """Load and split a tile of queries, and return the tile and its pieces."""
    SCHEME: tl.constexpr = FORM.scheme
    KEYS: tl.constexpr = FORM.keys
    key_head = head // geometry.batch[3]
    rows = load_rows(open_head(buffers.query, geometry.query, geometry, head, geometry.queries), tokens, KEYS)
    descales = load_descales(buffers.key_descales, key_head, tokens, KEYS)
    held, descale = split_held_rows(rows, descales, sign_of(buffers.scale), tokens, SCHEME)
    codes = query_codes(buffers, geometry, head, tokens) if FORM.dropout else tokens
    mask = open_mask(buffers, geometry, head)
    return Queries(head, key_head, tokens, score_factor(descale, buffers.scale), codes, mask), held


@triton.jit
def start_softmax(tokens: tl.tensor) -> tl.tuple:
    """Return each row's running maximum and sum before its first block of keys."""
    return filled_like(tokens, LOWEST), filled_like(tokens, 0.0)


@triton.jit
def online_softmax(
    tile: Queries,
    geometry: Geometry,
    softmax: tl.tuple,
    output: Sum,
    scores: tl.tensor,
    codes: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Return a block's term of the output, and each row's running maximum and sum."""
    SCHEME: tl.constexpr = FORM.scheme
    old_max, row_sum = softmax
    factor, block_max = tile.factor, tl.max(scores, 1)
    if FORM.biased:
        row_max = tl.maximum(old_max, block_max)
        row_scale = tl.exp2((old_max - row_max) * LOG2_E)
    else:
        row_max = tl.maximum(old_max, tl.ceil(block_max * (factor * LOG2_E)))
        row_scale = tl.exp2(old_max - row_max)
    if FORM.dropout:
        weights = tl.exp2(shifted_scores(scores, factor[:, None], row_max[:, None], FORM))
        block_sum = tl.sum(weights, 1)
        term = make_term(
            output, row_scale, tl.where(is_kept(tile.codes, codes, geometry), weights, 0.0), SCHEME
        )
    else:
        largest = tl.exp2(shifted_scores(block_max, factor, row_max, FORM))
        shift = shift_block(output, row_scale, largest)
        if SCHEME.steps is None and not FORM.biased:
            # A shift in the exponent saves a product, and costs bits that one piece does not hold.
            scaled = tl.exp2(shifted_scores(scores, factor[:, None], (row_max - shift)[:, None], FORM))
            block_sum = tl.sum(scaled, 1) * power_of_two(-shift)
        else:
            weights = tl.exp2(shifted_scores(scores, factor[:, None], row_max[:, None], FORM))
            scaled, block_sum = weights * power_of_two(shift)[:, None], tl.sum(weights, 1)
        term = scaled_term(output, row_scale, largest, shift, scaled, SCHEME)
    return term, (row_max, row_sum * row_scale + block_sum)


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
    """Store a tile's output and log-sum-exp.

    The latter is NaN if the row fails the guard, and 0 if it sees no key.
    """
    VALUES: tl.constexpr = FORM.values
    row_max, row_sum = softmax
    tokens, outside = tile.tokens, tile.tokens >= geometry.queries
    inverse = tl.where(row_sum == 0, 0.0, tl.div_rn(filled_like(tokens, 1.0) * buffers.gain, row_sum))
    out = open_head(buffers.out, geometry.out, geometry, tile.head, geometry.queries)
    descales = load_descales(buffers.value_descales, tile.key_head, tokens, VALUES)
    passed = store_sum(out, tokens, output, descales, inverse, VALUES, BLOCK, FORM)
    row_max = tl.where(row_sum == 0, 0.0, row_max if FORM.biased else row_max * (1 / LOG2_E))
    passed = (passed & (tile.factor <= score_allowance(row_max, FORM))) | outside
    lse = tl.where(passed, tl.where(row_sum == 0, 0.0, row_max + tl.log(row_sum)), float("nan"))
    own = buffers.lse + tile.head.to(tl.int64) * geometry.pitch
    tl.store(own + tokens, tl.where(outside, float("inf"), lse), tokens < geometry.pitch)
    flag_unless(passed, buffers.verdicts, tile.key_head)
