"""The steps that compute the queries' gradient. A program holds a tile of queries.

P is the attention weights, dO the output's gradient, and dP and dS the gradients of the weights and of the
scores. Each row's weights are added up again, so a saved log-sum-exp may be PyTorch's own, and may have lost
the row's sum to a huge bias. It normalises a row only if it counts keys that this call lacks, as in ring
attention.

Before a row or a channel is split into float16 pieces, it is scaled to just under 2^ROW_TOP. A descale is the
inverse of that scale, and a term is a block of dS, scaled and split. A value far below the largest of its row
or channel is faint: its pieces lose bits, which costs a scaled sum at most the scheme's `loss`. An allowance
is the largest scale that a tile may have before its faint values do harm. The guard flags in `verdicts` each
key head that faint values may have spoiled, and a later kernel recomputes that head.

The steps get the pass's pointers and scalars as `Buffers`, its sizes and strides as a `Geometry`, and the
options that are compiled in as `FORM`. `FORM.biased` is set if a float mask is added to the scores.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import (
    Buffers,
    Geometry,
    filled_like,
    load_lse,
    load_rows,
    open_head,
)
from dotwise.ops.attention.kernels.forward import Queries
from dotwise.ops.attention.kernels.layouts import in_layout_of
from dotwise.ops.attention.kernels.operands import largest_bits, load_descales, split_held_rows
from dotwise.ops.attention.kernels.scores import LOG2_E, is_kept, lacks_keys, score_allowance, shifted_scores
from dotwise.ops.attention.kernels.statistics import find_statistics
from dotwise.ops.attention.kernels.sums import Sum, make_term, store_sum
from dotwise.ops.attention.kernels.verdicts import DP_FIELD, SCORES_FIELD, flag_unless, lower_allowance
from dotwise.split.pieces import ROW_TOP, power_of_two, shift_for

# The saved log-sum-exp is of no use if it leaves a row's sum outside these limits.
LEAST_ROW_SUM, MOST_ROW_SUM = tl.constexpr(2.0**-4), tl.constexpr(2.0**32)


class Grads(NamedTuple):
    """A tile of the output's gradient dO, with each row scaled to about 1."""

    descale: Any
    """The inverse of each row's scale."""
    factor: Any
    """The factor that turns the row's products with the values into dP, the gradients of the weights."""
    delta: Any
    size: Any
    """The sum of the magnitudes of the terms of `delta`, which is each row's sum of dO * O."""
    row_max: Any


@triton.jit
def open_grads(tile: Queries, buffers: Buffers, geometry: Geometry, FORM: tl.constexpr) -> tl.tuple:
    """Load and split a tile of dO, and return it with its pieces.

    In training, its rows differ by many orders.
    """
    SCHEME: tl.constexpr = FORM.scheme
    VALUES: tl.constexpr = FORM.values
    head, tokens = tile.head, tile.tokens
    rows = load_rows(open_head(buffers.grad, geometry.grad, geometry, head, geometry.queries), tokens, VALUES)
    outs = load_rows(open_head(buffers.out, geometry.out, geometry, head, geometry.queries), tokens, VALUES)
    inside, lse = tokens < geometry.queries, load_lse(buffers, geometry, head, tokens)
    row_max = lse if FORM.biased else tl.ceil(lse * LOG2_E)

    bits = largest_bits(rows)
    shift = tl.maximum(shift_for(bits) - (ROW_TOP - 1), -126)
    up, down = power_of_two(shift), in_layout_of(tl.where(bits == 0, 0.0, power_of_two(-shift)), tokens)
    delta, size = filled_like(tokens, 0.0), filled_like(tokens, 0.0)
    for chunk in tl.static_range(len(rows)):
        terms = rows[chunk] * up[:, None] * outs[chunk]
        delta = delta + in_layout_of(tl.sum(terms, 1), tokens)
        size = size + in_layout_of(tl.sum(tl.abs(terms), 1), tokens)
    descales = load_descales(buffers.value_descales, tile.key_head, tokens, VALUES)
    held, descale = split_held_rows(rows, descales, up[:, None], tokens, SCHEME)

    own, stored = find_statistics(buffers, geometry, head), tokens < geometry.padded_queries
    tl.store(own.factors + tokens, in_layout_of(up, tokens), stored)
    tl.store(own.row_maxes + tokens, tl.where(inside, row_max, float("inf")), stored)
    tl.store(own.deltas + tokens, delta, stored)
    if FORM.dropout:
        tl.store(own.codes + tokens, tile.codes.to(tl.float32, bitcast=True), stored)
    return Grads(down, descale * buffers.gain, delta, size, row_max), held


@triton.jit
def start_row_sums(tokens: tl.tensor) -> tl.tuple:
    """Return zeros for each row's sum of all weights, and for its sum of those that dropout keeps."""
    return filled_like(tokens, 0.0), filled_like(tokens, 0.0)


@triton.jit
def recompute_weights(tile: Queries, grads: Grads, scores: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return a block of P, before the division by each row's sum."""
    return tl.exp2(shifted_scores(scores, tile.factor[:, None], grads.row_max[:, None], FORM))


@triton.jit
def dq_term(
    tile: Queries,
    grads: Grads,
    geometry: Geometry,
    row_sums: tl.tuple,
    gradient: Sum,
    weights: tl.tensor,
    products: tl.tensor,
    codes: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Return a block's term of dQ and the new row sums, from the block's `products` of dO and the values."""
    SCHEME: tl.constexpr = FORM.scheme
    total, kept_sum = row_sums
    if FORM.dropout:
        kept = is_kept(tile.codes, codes, geometry)
        kept_sum += tl.sum(tl.where(kept, weights, 0.0), 1)
        products = tl.where(kept, products, 0.0)
    ds = weights * (products * grads.factor[:, None] - grads.delta[:, None])
    term = make_term(gradient, row_scale=1.0, weights=ds, SCHEME=SCHEME)
    return term, (total + tl.sum(weights, 1), kept_sum)


@triton.jit
def close_query_grad(
    tile: Queries,
    grads: Grads,
    buffers: Buffers,
    geometry: Geometry,
    row_sums: tl.tuple,
    gradient: Sum,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Store a tile of dQ, and flag its head if faint values could have spoiled a row.

    It leaves each row's inverse sum for the dK and dV kernel, with the largest scales that the keys and
    the values may have there without a flag.
    """
    KEYS: tl.constexpr = FORM.keys
    total, kept = row_sums[0], row_sums[1 if FORM.dropout else 0]
    tokens, inside = tile.tokens, tile.tokens < geometry.queries
    lse = load_lse(buffers, geometry, tile.head, tokens)
    saved_sum = filled_like(tokens, 1.0) if FORM.biased else tl.exp2(lse * LOG2_E - grads.row_max)
    row_sum = tl.where(lacks_keys(tl.log(total / saved_sum), lse), saved_sum, total)
    weight = tl.where(inside & (total != 0), tl.div_rn(grads.descale, row_sum), 0.0)
    own = find_statistics(buffers, geometry, tile.head)
    tl.store(own.weights + tokens, weight, tokens < geometry.padded_queries)
    out = open_head(buffers.query_grad, geometry.query_grad, geometry, tile.head, geometry.queries)
    descales = load_descales(buffers.key_descales, tile.key_head, tokens, KEYS)
    passed = store_sum(out, tokens, gradient, descales, weight * buffers.scale, KEYS, BLOCK, FORM)
    passed &= (row_sum >= LEAST_ROW_SUM) & (total <= MOST_ROW_SUM)

    # Faint values may cost dP only a share of the magnitudes that the rounding of delta is relative to.
    for_dp = grads.size * (total / kept) * (FORM.share / (FORM.scheme.loss * FORM.values.size))
    for_dp = tl.where((weight != 0) & (kept != 0), for_dp, float("inf"))
    row_max = grads.row_max if FORM.biased else grads.row_max * (1 / LOG2_E)
    for_scores = tl.where(inside, score_allowance(row_max, FORM), float("inf"))
    passed &= (tile.factor <= for_scores) & (grads.factor <= for_dp)
    flag_unless(passed | (tokens >= geometry.queries), buffers.verdicts, tile.key_head)
    lower_allowance(buffers.verdicts, tile.key_head, SCORES_FIELD, for_scores)
    lower_allowance(buffers.verdicts, tile.key_head, DP_FIELD, for_dp)
