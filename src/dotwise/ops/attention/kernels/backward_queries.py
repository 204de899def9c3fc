"""The steps of the queries' gradient, in which a tile of queries meets its head's keys and values.

Each row's weights are added up again, so a saved log-sum-exp may be PyTorch's own, and may have lost the
total to a huge bias. It normalises a row only if it counts keys that this call lacks, as in ring attention.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, filled, load_lse, load_rows, open_head
from dotwise.ops.attention.kernels.forward import Queries
from dotwise.ops.attention.kernels.layouts import beside
from dotwise.ops.attention.kernels.operands import hold, largest_bits, load_units
from dotwise.ops.attention.kernels.scores import LOG2_E, exponents, is_kept, lacks_keys, score_allowance
from dotwise.ops.attention.kernels.statistics import find_statistics
from dotwise.ops.attention.kernels.sums import Sum, make_term, store_sum
from dotwise.ops.attention.kernels.verdicts import SCORES, SLOPES, flag_unless, lower_allowance
from dotwise.split.pieces import ROW_TOP, power_of_two, shift_for

# The saved logarithm is of no use if it leaves a row's total outside these.
LEAST_TOTAL, MOST_TOTAL = tl.constexpr(2.0**-4), tl.constexpr(2.0**32)


class Grads(NamedTuple):
    """A tile of the output's gradient, with each row brought to about 1."""

    unit: Any
    """What 1 stands for."""
    factor: Any
    """From its products with the values to the gradients of the weights, which are called slopes."""
    mean: Any
    size: Any
    """The magnitudes that the mean adds up."""
    top: Any


@triton.jit
def open_grads(tile: Queries, buffers: Buffers, geometry: Geometry, FORM: tl.constexpr) -> tl.tuple:
    """The tile, and its pieces. In training, the rows of a gradient differ by many orders."""
    SCHEME: tl.constexpr = FORM.scheme
    VALUES: tl.constexpr = FORM.values
    head, tokens = tile.head, tile.tokens
    rows = load_rows(open_head(buffers.grad, geometry.grad, geometry, head, geometry.queries), tokens, VALUES)
    outs = load_rows(open_head(buffers.out, geometry.out, geometry, head, geometry.queries), tokens, VALUES)
    inside, logarithm = tokens < geometry.queries, load_lse(buffers, geometry, head, tokens)
    top = logarithm if FORM.biased else tl.ceil(logarithm * LOG2_E)

    bits = largest_bits(rows)
    shift = tl.maximum(shift_for(bits) - (ROW_TOP - 1), -126)
    up, down = power_of_two(shift), beside(tl.where(bits == 0, 0.0, power_of_two(-shift)), tokens)
    mean, size = filled(tokens, 0.0), filled(tokens, 0.0)
    for chunk in tl.static_range(len(rows)):
        terms = rows[chunk] * up[:, None] * outs[chunk]
        mean, size = mean + beside(tl.sum(terms, 1), tokens), size + beside(tl.sum(tl.abs(terms), 1), tokens)
    units = load_units(buffers.value_units, tile.key_head, tokens, VALUES)
    held, unit = hold(rows, units, up[:, None], tokens, SCHEME)

    own, stored = find_statistics(buffers, geometry, head), tokens < geometry.padded_queries
    tl.store(own.factors + tokens, beside(up, tokens), stored)
    tl.store(own.tops + tokens, tl.where(inside, top, float("inf")), stored)
    tl.store(own.means + tokens, mean, stored)
    if FORM.dropout:
        tl.store(own.codes + tokens, tile.codes.to(tl.float32, bitcast=True), stored)
    return Grads(down, unit * buffers.gain, mean, size, top), held


@triton.jit
def start_totals(tokens: tl.tensor) -> tl.tuple:
    """Of each row's weights, and of those that dropout keeps."""
    return filled(tokens, 0.0), filled(tokens, 0.0)


@triton.jit
def reweigh(tile: Queries, grads: Grads, scores: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.exp2(exponents(scores, tile.factor[:, None], grads.top[:, None], FORM))


@triton.jit
def slope_term(
    tile: Queries,
    grads: Grads,
    geometry: Geometry,
    totals: tl.tuple,
    gradient: Sum,
    weights: tl.tensor,
    products: tl.tensor,
    codes: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """A block's term of the gradient, from its `products` of gradients and values, and the new totals."""
    SCHEME: tl.constexpr = FORM.scheme
    total, kept_total = totals
    if FORM.dropout:
        kept = is_kept(tile.codes, codes, geometry)
        kept_total += tl.sum(tl.where(kept, weights, 0.0), 1)
        products = tl.where(kept, products, 0.0)
    slopes = weights * (products * grads.factor[:, None] - grads.mean[:, None])
    return make_term(gradient, 1.0, slopes, SCHEME), (total + tl.sum(weights, 1), kept_total)


@triton.jit
def close_query_grad(
    tile: Queries,
    grads: Grads,
    buffers: Buffers,
    geometry: Geometry,
    totals: tl.tuple,
    gradient: Sum,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = FORM.keys
    total, kept = totals[0], totals[1 if FORM.dropout else 0]
    tokens, inside = tile.tokens, tile.tokens < geometry.queries
    lse = load_lse(buffers, geometry, tile.head, tokens)
    saved_total = filled(tokens, 1.0) if FORM.biased else tl.exp2(lse * LOG2_E - grads.top)
    row_sum = tl.where(lacks_keys(tl.log(total / saved_total), lse), saved_total, total)
    weight = tl.where(inside & (total != 0), tl.div_rn(grads.unit, row_sum), 0.0)
    own = find_statistics(buffers, geometry, tile.head)
    tl.store(own.weights + tokens, weight, tokens < geometry.padded_queries)
    out = open_head(buffers.query_grad, geometry.query_grad, geometry, tile.head, geometry.queries)
    units = load_units(buffers.key_units, tile.key_head, tokens, KEYS)
    sound = store_sum(out, tokens, gradient, units, weight * buffers.scale, KEYS, BLOCK, FORM)
    sound &= (row_sum >= LEAST_TOTAL) & (total <= MOST_TOTAL)

    # Faint values may cost the slopes a share of what the rounding of their mean is relative to.
    for_slopes = grads.size * (total / kept) * (FORM.share / (FORM.scheme.loss * FORM.values.size))
    for_slopes = tl.where((weight != 0) & (kept != 0), for_slopes, float("inf"))
    top = grads.top if FORM.biased else grads.top * (1 / LOG2_E)
    for_scores = tl.where(inside, score_allowance(top, FORM), float("inf"))
    sound &= (tile.factor <= for_scores) & (grads.factor <= for_slopes)
    flag_unless(sound | (tokens >= geometry.queries), buffers.verdicts, tile.key_head)
    lower_allowance(buffers.verdicts, tile.key_head, SCORES, for_scores)
    lower_allowance(buffers.verdicts, tile.key_head, SLOPES, for_slopes)
