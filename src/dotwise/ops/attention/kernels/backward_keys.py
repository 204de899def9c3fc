"""The steps that compute the gradients of the keys and the values.

A program takes a tile of keys, which `split_held_rows` splits into pieces once, and visits the
`geometry.batch[3]` query heads that share them. So nothing is added up between programs. A block's rows are
keys here, and its columns are queries. P is the attention weights, dO the output's gradient, and dP and dS
the gradients of the weights and of the scores. A delta is a query's sum of dO * O, and the `gain` is the
factor on the weights that dropout keeps.

A descale is the inverse of the power of two by which a channel was scaled for its split. A value far below
its channel's largest is faint: it loses bits in the split. The dQ kernel has left each head two allowances,
the largest factors at which faint values do no harm. A key head that exceeds one is flagged in `verdicts`,
and a later kernel recomputes it.

The steps get the pass's pointers and scalars as `Buffers`, its sizes and strides as a `Geometry`, and the
options that are compiled in as `FORM`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, filled_like, load_rows, open_head
from dotwise.ops.attention.kernels.operands import load_descales, split_held_rows
from dotwise.ops.attention.kernels.scores import is_kept, key_codes, score_factor, shifted_scores, sign_of
from dotwise.ops.attention.kernels.sums import Sum, store_sum
from dotwise.ops.attention.kernels.verdicts import DP_FIELD, SCORES_FIELD, flag_unless, load_allowance


class Keys(NamedTuple):
    """A tile of keys."""

    key_head: Any
    first_head: Any
    """The first query head that shares them."""
    tokens: Any
    factor: Any
    """The factor that turns each row's scaled products with the queries into scores."""
    codes: Any
    """Each key's random number for dropout."""


@triton.jit
def open_keys(
    buffers: Buffers, geometry: Geometry, key_head: tl.tensor, tokens: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """Load and split a tile of keys, and return the tile and its pieces."""
    SCHEME: tl.constexpr = FORM.scheme
    KEYS: tl.constexpr = FORM.keys
    first_head = key_head * geometry.batch[3]
    rows = load_rows(open_head(buffers.key, geometry.key, geometry, first_head, geometry.keys), tokens, KEYS)
    descales = load_descales(buffers.key_descales, key_head, tokens, KEYS)
    held, descale = split_held_rows(rows, descales, sign_of(buffers.scale), tokens, SCHEME)
    codes = key_codes(buffers, tokens) if FORM.dropout else tokens
    return Keys(key_head, first_head, tokens, score_factor(descale, buffers.scale), codes), held


@triton.jit
def open_values(tile: Keys, buffers: Buffers, geometry: Geometry, FORM: tl.constexpr) -> tl.tuple:
    """Load and split a tile's values.

    Return the factor that unscales their products with dO, and their pieces.
    """
    SCHEME: tl.constexpr = FORM.scheme
    VALUES: tl.constexpr = FORM.values
    values = open_head(buffers.value, geometry.value, geometry, tile.first_head, geometry.keys)
    descales = load_descales(buffers.value_descales, tile.key_head, tile.tokens, VALUES)
    # The values have no factor of their own.
    held, descale = split_held_rows(
        load_rows(values, tile.tokens, VALUES), descales, 1.0, tile.tokens, SCHEME
    )
    return descale * buffers.gain, held


@triton.jit
def recompute_key_weights(
    tile: Keys, scores: tl.tensor, row_maxes: tl.tensor, weights: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Return a block of P transposed, from the row maxima and inverse sums that the dQ kernel has left."""
    return tl.exp2(shifted_scores(scores, tile.factor[:, None], row_maxes[None, :], FORM)) * weights[None, :]


@triton.jit
def apply_dropout(
    tile: Keys, geometry: Geometry, x: tl.tensor, codes: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Zero the places of a block that dropout drops. `codes` has each query's random number."""
    if FORM.dropout:
        x = tl.where(is_kept(tile.codes, codes.to(tl.int32, bitcast=True), geometry), x, 0.0)
    return x


@triton.jit
def find_ds(weights: tl.tensor, products: tl.tensor, factor: tl.tensor, deltas: tl.tensor) -> tl.tensor:
    """Return the gradients of the scores: dS = P * (dP - delta)."""
    return weights * (products * factor[:, None] - deltas[None, :])


@triton.jit
def close_key_grad(
    tile: Keys,
    buffers: Buffers,
    geometry: Geometry,
    gradient: Sum,
    value_factor: tl.tensor,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Store a tile of dK, and flag its head if faint values could have spoiled a row."""
    KEYS: tl.constexpr = FORM.keys
    out = open_head(buffers.key_grad, geometry.key_grad, geometry, tile.first_head, geometry.keys)
    descales = load_descales(buffers.key_descales, tile.key_head, tile.tokens, KEYS)
    factor = filled_like(tile.tokens, 1.0)
    passed = store_sum(out, tile.tokens, gradient, descales, factor * buffers.scale, KEYS, BLOCK, FORM)
    passed &= tile.factor <= load_allowance(buffers.verdicts, tile.key_head, SCORES_FIELD)
    passed &= value_factor <= load_allowance(buffers.verdicts, tile.key_head, DP_FIELD)
    flag_unless(passed | (tile.tokens >= geometry.keys), buffers.verdicts, tile.key_head)


@triton.jit
def close_value_grad(
    tile: Keys, buffers: Buffers, geometry: Geometry, gradient: Sum, BLOCK: tl.constexpr, FORM: tl.constexpr
) -> None:
    """Store a tile of dV, and flag its head if faint values could have spoiled a row."""
    VALUES: tl.constexpr = FORM.values
    out = open_head(buffers.value_grad, geometry.value_grad, geometry, tile.first_head, geometry.keys)
    descales = load_descales(buffers.value_descales, tile.key_head, tile.tokens, VALUES)
    factor = filled_like(tile.tokens, 1.0)
    passed = store_sum(out, tile.tokens, gradient, descales, factor * buffers.gain, VALUES, BLOCK, FORM)
    flag_unless(passed | (tile.tokens >= geometry.keys), buffers.verdicts, tile.key_head)
