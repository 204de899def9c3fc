"""The steps of the other gradients, in which a tile of keys meets every query head that shares them.

So nothing is added up between programs. A block's rows are keys here, and its columns are queries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, filled, load_rows, open_head
from dotwise.ops.attention.kernels.operands import hold, load_units
from dotwise.ops.attention.kernels.scores import exponents, is_kept, key_codes, score_factor, sign_of
from dotwise.ops.attention.kernels.sums import Sum, store_sum
from dotwise.ops.attention.kernels.verdicts import SCORES, SLOPES, flag_unless, load_allowance


class Keys(NamedTuple):
    """A tile of them."""

    key_head: Any
    leader: Any
    """The first query head that shares them."""
    tokens: Any
    factor: Any
    codes: Any


@triton.jit
def open_keys(
    buffers: Buffers, geometry: Geometry, key_head: tl.tensor, tokens: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The tile, and its pieces."""
    SCHEME: tl.constexpr = FORM.scheme
    KEYS: tl.constexpr = FORM.keys
    leader = key_head * geometry.batch[3]
    rows = load_rows(open_head(buffers.key, geometry.key, geometry, leader, geometry.keys), tokens, KEYS)
    units = load_units(buffers.key_units, key_head, tokens, KEYS)
    held, unit = hold(rows, units, sign_of(buffers.scale), tokens, SCHEME)
    codes = key_codes(buffers, tokens) if FORM.dropout else tokens
    return Keys(key_head, leader, tokens, score_factor(unit, buffers.scale), codes), held


@triton.jit
def open_values(tile: Keys, buffers: Buffers, geometry: Geometry, FORM: tl.constexpr) -> tl.tuple:
    """The factor from their products with the output's gradient to slopes, and their pieces."""
    SCHEME: tl.constexpr = FORM.scheme
    VALUES: tl.constexpr = FORM.values
    values = open_head(buffers.value, geometry.value, geometry, tile.leader, geometry.keys)
    units = load_units(buffers.value_units, tile.key_head, tile.tokens, VALUES)
    held, unit = hold(load_rows(values, tile.tokens, VALUES), units, 1.0, tile.tokens, SCHEME)
    return unit * buffers.gain, held


@triton.jit
def weigh_keys(
    tile: Keys, scores: tl.tensor, tops: tl.tensor, weights: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    return tl.exp2(exponents(scores, tile.factor[:, None], tops[None, :], FORM)) * weights[None, :]


@triton.jit
def keep(tile: Keys, geometry: Geometry, x: tl.tensor, codes: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.dropout:
        x = tl.where(is_kept(tile.codes, codes.to(tl.int32, bitcast=True), geometry), x, 0.0)
    return x


@triton.jit
def find_slopes(weights: tl.tensor, products: tl.tensor, factor: tl.tensor, means: tl.tensor) -> tl.tensor:
    """The gradients of the scores."""
    return weights * (products * factor[:, None] - means[None, :])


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
    KEYS: tl.constexpr = FORM.keys
    out = open_head(buffers.key_grad, geometry.key_grad, geometry, tile.leader, geometry.keys)
    units, factor = load_units(buffers.key_units, tile.key_head, tile.tokens, KEYS), filled(tile.tokens, 1.0)
    sound = store_sum(out, tile.tokens, gradient, units, factor * buffers.scale, KEYS, BLOCK, FORM)
    sound &= tile.factor <= load_allowance(buffers.verdicts, tile.key_head, SCORES)
    sound &= value_factor <= load_allowance(buffers.verdicts, tile.key_head, SLOPES)
    flag_unless(sound | (tile.tokens >= geometry.keys), buffers.verdicts, tile.key_head)


@triton.jit
def close_value_grad(
    tile: Keys, buffers: Buffers, geometry: Geometry, gradient: Sum, BLOCK: tl.constexpr, FORM: tl.constexpr
) -> None:
    VALUES: tl.constexpr = FORM.values
    out = open_head(buffers.value_grad, geometry.value_grad, geometry, tile.leader, geometry.keys)
    units, factor = (
        load_units(buffers.value_units, tile.key_head, tile.tokens, VALUES),
        filled(tile.tokens, 1.0),
    )
    sound = store_sum(out, tile.tokens, gradient, units, factor * buffers.gain, VALUES, BLOCK, FORM)
    flag_unless(sound | (tile.tokens >= geometry.keys), buffers.verdicts, tile.key_head)
