"""Recompute what the guard has flagged from the float32 operands, by the steps of unfused attention.

Sums are taken in float64. Scores and weights are rounded to float32, so Inf and NaN arise and spread as in
PyTorch's unfused path, except that they never cross a causal mask. dO is the output's gradient, and `g` a
block of it. dP and dS are the gradients of the attention weights and of the scores, and the `gain` is the
factor on the weights that dropout keeps.

A verdict is the guard's flag, for the call or for a key head, which `geometry.batch[3]` query heads share.
The kernels are persistent, and end at once unless a flag is up. The forward pass replaces single rows, and
the backward pass all gradients of a key head.

`Buffers` holds the pass's pointers and scalars, and `FORM` the options that are compiled in. With `biased`, a
float mask is added to the scores. With `pdl`, programmatic dependent launch lets a kernel start while the one
before it ends.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.ops.attention.kernels.addressing import Buffers, Geometry, Strides, load_lse, locate, open_head
from dotwise.ops.attention.kernels.scores import (
    is_kept,
    key_codes,
    lacks_keys,
    load_mask,
    open_mask,
    query_codes,
    store_bias_grad,
)
from dotwise.ops.attention.kernels.statistics import find_statistics
from dotwise.ops.attention.kernels.verdicts import find_verdict
from dotwise.split.addressing import grid_dependency_wait


class Block(NamedTuple):
    """Some queries and some keys of one head."""

    buffers: Any
    geometry: Any
    head: Any
    queries: Any
    keys: Any
    first_key: Any


@triton.jit
def find_rows(
    x: tl.tensor, strides: Strides, block: Block, OF_KEYS: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tuple:
    """Return the pointers to a block's queries in `x`, or with `OF_KEYS` its keys, and a mask of those that
    exist."""
    geometry = block.geometry
    head = open_head(x, strides, geometry, block.head, geometry.keys if OF_KEYS else geometry.queries)
    return locate(head, block.keys if OF_KEYS else block.queries, tl.arange(0, CHANNELS.whole), CHANNELS.size)


@triton.jit
def load_float64(
    x: tl.tensor, strides: Strides, block: Block, OF_KEYS: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    pointers, inside = find_rows(x, strides, block, OF_KEYS, CHANNELS)
    return tl.load(pointers, inside, 0.0).to(tl.float64)


@triton.jit
def load_keys(block: Block, FORM: tl.constexpr) -> tl.tuple:
    """Load a block's keys and values in float64."""
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    keys = load_float64(block.buffers.key, block.geometry.key, block, OF_KEYS=True, CHANNELS=KEYS)
    return keys, load_float64(block.buffers.value, block.geometry.value, block, OF_KEYS=True, CHANNELS=VALUES)


@triton.jit
def load_queries(block: Block, FORM: tl.constexpr) -> tl.tuple:
    """Load a block's queries and dO in float64."""
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    queries = load_float64(block.buffers.query, block.geometry.query, block, OF_KEYS=False, CHANNELS=KEYS)
    grads = load_float64(block.buffers.grad, block.geometry.grad, block, OF_KEYS=False, CHANNELS=VALUES)
    return queries, grads


@triton.jit
def with_keys(block: Block, first: tl.tensor) -> Block:
    """Return the block of the same queries with the keys from `first` on."""
    return Block(
        block.buffers,
        block.geometry,
        block.head,
        block.queries,
        first + tl.arange(0, block.keys.shape[0]),
        first,
    )


@triton.jit
def is_seen(block: Block) -> tl.tensor:
    """Return which of a block's scores exist and are not hidden by a causal mask."""
    geometry, queries, keys = block.geometry, block.queries[:, None], block.keys[None, :]
    return (queries < geometry.queries) & (keys < geometry.keys) & (keys <= queries + geometry.diagonal)


@triton.jit
def finite_part(x: tl.tensor, on_diagonal: tl.tensor) -> tl.tensor:
    """Zero Inf and NaN in a block on the causal diagonal, where a hidden weight's zero would spread them."""
    return tl.where(tl.abs(x) < float("inf"), x, tl.where(on_diagonal, 0.0, x))


@triton.jit
def nonfinite_part(
    x: tl.tensor, strides: Strides, block: Block, OF_KEYS: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Sum the Inf and NaN of a diagonal block that each token meets: of earlier keys, or of later queries."""
    pointers, inside = find_rows(x, strides, block, OF_KEYS, CHANNELS)
    values = tl.load(pointers, inside, 0.0)
    return tl.cumsum(tl.where(tl.abs(values) < float("inf"), 0.0, values), 0, reverse=not OF_KEYS)


@triton.jit
def exact_scores(block: Block, q: tl.tensor, k: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return a block's masked scores, summed in float64 and rounded once."""
    geometry = block.geometry
    scores = (tl_dot(q, k.T, "ieee") * block.buffers.scale).to(tl.float32)
    mask = load_mask(
        open_mask(block.buffers, geometry, block.head),
        geometry,
        block.queries,
        block.first_key,
        k.shape[0],
        OF_KEYS=False,
        FORM=FORM,
    )
    if FORM.biased:
        scores += mask
    if FORM.boolean:
        # Triton lays a dot's operand out for the narrowest load behind it, and has no layout of float64 for
        # bytes. A reduction hides the load.
        scores += tl.max(tl.where(mask != 0, 0.0, float("-inf"))[:, :, None], 2)
    return tl.where(is_seen(block), scores, float("-inf"))


@triton.jit
def exp_below(scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Return exp(scores - row_max) in float64. A row that sees no key gives zeros."""
    return tl.exp(scores.to(tl.float64) - tl.where(row_max == float("-inf"), 0.0, row_max).to(tl.float64))


@triton.jit
def exact_weights(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Return a block of the softmax's weights, rounded to float32 and held in float64."""
    inverse = tl.where(row_sum == 0, 0.0, tl.full(row_sum.shape, 1.0, tl.float64) / row_sum.to(tl.float64))
    return (exp_below(scores, row_max[:, None]) * inverse[:, None]).to(tl.float32).to(tl.float64)


@triton.jit
def drop(block: Block, x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Apply dropout to a block, with the mask that the main kernels use."""
    if FORM.dropout:
        codes = query_codes(block.buffers, block.geometry, block.head, block.queries)
        kept = is_kept(codes, key_codes(block.buffers, block.keys), block.geometry)
        x *= tl.where(kept, block.buffers.gain, 0.0).to(tl.float64)
    return x


@triton.jit
def find_dp(block: Block, g: tl.tensor, v: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return the gradients of a block's weights, dP = dO Vᵀ, after dropout."""
    return drop(block, tl_dot(g, v.T, "ieee"), FORM).to(tl.float32).to(tl.float64)


@triton.jit
def exact_ds(block: Block, weights: tl.tensor, dp: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """Return the gradients of a block's scores, dS = P * (dP - delta), with zeros where they are hidden."""
    return tl.where(is_seen(block), weights * (dp - delta.to(tl.float64)[:, None]), 0.0)


@triton.jit
def softmax_statistics(
    tile: Block, end: tl.tensor, q: tl.tensor, g: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """Return each row's maximum and sum, and with a gradient `g` the weighted mean of its dP."""
    ROWS: tl.constexpr = q.shape[0]
    row_max = tl.full((ROWS,), float("-inf"), tl.float32)
    row_sum, delta = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS,), tl.float64)
    for first in range(0, end, ROWS):
        block = with_keys(tile, first)
        k, v = load_keys(block, FORM)
        scores = exact_scores(block, q, k, FORM)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        row_scale, weights = exp_below(row_max, new_max), exp_below(scores, new_max[:, None])
        row_max, row_sum = new_max, row_sum * row_scale + tl.sum(weights, 1)
        if g is not None:
            terms = tl.where(is_seen(block), weights * find_dp(block, g, v, FORM), 0.0)
            delta = delta * row_scale + tl.sum(terms, 1)
    return row_max, row_sum.to(tl.float32), (delta / tl.where(row_sum == 0, 1.0, row_sum)).to(tl.float32)


@triton.jit
def count_tiles(buffers: Buffers, heads: tl.tensor, tiles: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return how many tiles have to be looked at, which is none unless the call's flag is up."""
    if FORM.pdl:
        grid_dependency_wait()
    return heads * tiles * tl.load(buffers.verdicts)


@triton.jit
def dotwise_attention_redo_forward(
    buffers: Buffers, geometry: Geometry, FORM: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Recompute in float64 the output's flagged rows. The main kernel flags a row by NaN in its `lse`."""
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    tiles = tl.cdiv(geometry.queries, ROWS)
    for number in range(
        tl.program_id(0), count_tiles(buffers, geometry.heads, tiles, FORM), tl.num_programs(0)
    ):
        head, queries = number // tiles, number % tiles * ROWS + tl.arange(0, ROWS)
        lse_places = buffers.lse + head.to(tl.int64) * geometry.pitch + queries
        lse = tl.load(lse_places, queries < geometry.queries, 0.0)
        flagged = lse != lse
        if tl.max(flagged.to(tl.int32)) > 0:
            tile = Block(buffers, geometry, head, queries, queries, head)
            q = load_float64(buffers.query, geometry.query, tile, OF_KEYS=False, CHANNELS=KEYS)
            diagonal = number % tiles * ROWS + geometry.diagonal
            end = tl.minimum(diagonal + ROWS, geometry.keys)
            row_max, row_sum, _ = softmax_statistics(tile, end, q, None, FORM)
            output = tl.zeros((ROWS, tl.constexpr(VALUES.whole)), tl.float64)
            for first in range(0, end, ROWS):
                block = with_keys(tile, first)
                k, v = load_keys(block, FORM)
                weights = exact_weights(exact_scores(block, q, k, FORM), row_max, row_sum)
                output = tl_dot(drop(block, weights, FORM), finite_part(v, first == diagonal), "ieee", output)
            pointers, inside = find_rows(buffers.out, geometry.out, tile, OF_KEYS=False, CHANNELS=VALUES)
            specials = nonfinite_part(
                buffers.value, geometry.value, with_keys(tile, diagonal), OF_KEYS=True, CHANNELS=VALUES
            )
            tl.store(pointers, output.to(tl.float32) + specials, inside & flagged[:, None])
            # After this barrier, every thread has read which rows are flagged.
            tl.debug_barrier()
            tl.store(lse_places, tl.where(row_sum == 0, 0.0, row_max + tl.log(row_sum)), flagged)


@triton.jit
def dotwise_attention_redo_queries(
    buffers: Buffers, geometry: Geometry, FORM: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Recompute dQ of flagged heads, and leave each query's maximum, sum and delta in the query
    statistics."""
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    tiles = tl.cdiv(geometry.queries, ROWS)
    for number in range(
        tl.program_id(0), count_tiles(buffers, geometry.heads, tiles, FORM), tl.num_programs(0)
    ):
        head, queries = number // tiles, number % tiles * ROWS + tl.arange(0, ROWS)
        if tl.load(find_verdict(buffers.verdicts, head // geometry.batch[3])) != 0:
            tile = Block(buffers, geometry, head, queries, queries, head)
            q, g = load_queries(tile, FORM)
            diagonal = number % tiles * ROWS + geometry.diagonal
            end = tl.minimum(diagonal + ROWS, geometry.keys)
            row_max, row_sum, delta = softmax_statistics(tile, end, q, g, FORM)
            lse = load_lse(buffers, geometry, head, queries)
            partial = lacks_keys(row_max - lse + tl.log(row_sum), lse)
            out = load_float64(buffers.out, geometry.out, tile, OF_KEYS=False, CHANNELS=VALUES)
            row_max, row_sum = tl.where(partial, lse, row_max), tl.where(partial, 1.0, row_sum)
            delta = tl.where(partial, tl.sum(g * out, 1).to(tl.float32), delta)
            gradient = tl.zeros(q.shape, tl.float64)
            for first in range(0, end, ROWS):
                block = with_keys(tile, first)
                k, v = load_keys(block, FORM)
                weights = exact_weights(exact_scores(block, q, k, FORM), row_max, row_sum)
                ds = exact_ds(block, weights, find_dp(block, g, v, FORM), delta)
                gradient = tl_dot(ds, finite_part(k, first == diagonal), "ieee", gradient)
            pointers, inside = find_rows(
                buffers.query_grad, geometry.query_grad, tile, OF_KEYS=False, CHANNELS=KEYS
            )
            # A key that is not finite has a dS of 0 or NaN, so what it adds is NaN.
            specials = 0.0 * nonfinite_part(
                buffers.key, geometry.key, with_keys(tile, diagonal), OF_KEYS=True, CHANNELS=KEYS
            )
            tl.store(pointers, (gradient * buffers.scale).to(tl.float32) + specials, inside)
            own, stored = find_statistics(buffers, geometry, head), queries < geometry.queries
            tl.store(own.row_maxes + queries, row_max, stored)
            tl.store(own.weights + queries, row_sum, stored)
            tl.store(own.deltas + queries, delta, stored)


@triton.jit
def dotwise_attention_redo_keys(
    buffers: Buffers, geometry: Geometry, FORM: tl.constexpr, ROWS: tl.constexpr, WANTED: tl.constexpr
) -> None:
    """Recompute dK and dV of each flagged head in float64."""
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    group, tiles, blocks = geometry.batch[3], tl.cdiv(geometry.keys, ROWS), tl.cdiv(geometry.queries, ROWS)
    for number in range(
        tl.program_id(0), count_tiles(buffers, geometry.heads // group, tiles, FORM), tl.num_programs(0)
    ):
        first_head, first = number // tiles * group, number % tiles * ROWS
        keys = first + tl.arange(0, ROWS)
        if tl.load(find_verdict(buffers.verdicts, number // tiles)) != 0:
            tile = Block(buffers, geometry, first_head, keys, keys, first)
            k, v = load_keys(tile, FORM)
            dk, dv = tl.zeros(k.shape, tl.float64), tl.zeros(v.shape, tl.float64)
            diagonal = first - geometry.diagonal
            count = tl.maximum(blocks - tl.maximum(diagonal, 0) // ROWS, 0)
            for turn in range(group * count):
                head, start = first_head + turn // count, tl.maximum(diagonal, 0) + turn % count * ROWS
                queries = start + tl.arange(0, ROWS)
                block = Block(buffers, geometry, head, queries, keys, first)
                q, g = load_queries(block, FORM)
                own, stored = find_statistics(buffers, geometry, head), queries < geometry.queries
                row_max = tl.load(own.row_maxes + queries, stored, 0.0)
                row_sum = tl.load(own.weights + queries, stored, 0.0)
                weights = tl.where(
                    is_seen(block), exact_weights(exact_scores(block, q, k, FORM), row_max, row_sum), 0.0
                )
                delta = tl.load(own.deltas + queries, stored, 0.0)
                ds = exact_ds(block, weights, find_dp(block, g, v, FORM), delta)
                if WANTED.bias:
                    store_bias_grad(buffers, geometry, head, queries, first, ds.to(tl.float32), OF_KEYS=False)
                dv = tl_dot(drop(block, weights, FORM).T, finite_part(g, start == diagonal), "ieee", dv)
                dk = tl_dot(ds.T, finite_part(q, start == diagonal), "ieee", dk)
            key_grad, value_grad = (dk * buffers.scale).to(tl.float32), dv.to(tl.float32)
            for member in range(tl.where(diagonal >= 0, group, 0)):
                crossing = Block(buffers, geometry, first_head + member, keys, keys, first)
                key_grad += 0.0 * nonfinite_part(
                    buffers.query, geometry.query, crossing, OF_KEYS=False, CHANNELS=KEYS
                )
                value_grad += nonfinite_part(
                    buffers.grad, geometry.grad, crossing, OF_KEYS=False, CHANNELS=VALUES
                )
            key_places, key_inside = find_rows(
                buffers.key_grad, geometry.key_grad, tile, OF_KEYS=True, CHANNELS=KEYS
            )
            tl.store(key_places, key_grad, key_inside)
            value_places, value_inside = find_rows(
                buffers.value_grad, geometry.value_grad, tile, OF_KEYS=True, CHANNELS=VALUES
            )
            tl.store(value_places, value_grad, value_inside)
