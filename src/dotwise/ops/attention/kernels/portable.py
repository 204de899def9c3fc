"""The three main kernels in plain Triton, for any target and the interpreter. A program takes one tile.

It holds that tile in float16 pieces, and streams past it blocks of the other operands, which an earlier
kernel has split into one matrix, the `Workspace`. P is the attention weights, and dQ, dK and dV are the
gradients. `geometry.batch[3]` query heads share a key head, and a code is a token's random number for
dropout.

`FORM` holds the options that are compiled in. Among those is the scheme, whose `order` lists the pairs of
pieces to multiply. Its `corrections` are the pairs with a low piece, and its `steps` is None if it has a
single product.

Only the blocks on one side of an `edge` cross the diagonal or the last key, and need masking for that.

A `Term` is a block of weights, scaled and split. Its `ratio` rescales the running `Sum`, whose `mass` adds up
each block's largest weight. A descale is the inverse of the power of two by which a row or a channel was
scaled.
"""

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import (
    Buffers,
    Geometry,
    Order,
    find_tile,
    seeing_queries,
    seen_keys,
)
from dotwise.ops.attention.kernels.backward_keys import (
    apply_dropout,
    close_key_grad,
    close_value_grad,
    find_ds,
    open_keys,
    open_values,
    recompute_key_weights,
)
from dotwise.ops.attention.kernels.backward_queries import (
    close_query_grad,
    dq_term,
    open_grads,
    recompute_weights,
    start_row_sums,
)
from dotwise.ops.attention.kernels.forward import close_output, online_softmax, open_queries, start_softmax
from dotwise.ops.attention.kernels.scores import find_scores, load_mask, open_mask, store_bias_grad
from dotwise.ops.attention.kernels.statistics import find_statistics
from dotwise.ops.attention.kernels.sums import Sum, Term, make_term, start_sum
from dotwise.split.addressing import Workspace
from dotwise.split.pieces import add_corrections, load_pieces, multiply


@triton.jit
def fetch_block(
    pieces: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Load a block's pieces, chunk by chunk, from a buffer in which each piece has `rows` rows."""
    SCHEME: tl.constexpr = FORM.scheme
    WIDTH: tl.constexpr = CHANNELS.width
    space, chunks = Workspace(rows, tl.cast(CHANNELS.padded, tl.int32)), ()
    for chunk in tl.static_range(tl.constexpr(CHANNELS.chunks)):
        chunks = chunks + (
            load_pieces(pieces, space, row, chunk * WIDTH, SCHEME, BLOCK, WIDTH, FORM.descriptors),
        )
    return chunks


@triton.jit
def multiply_rows(held: tl.tuple, block: tl.tuple, SCHEME: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Return held @ block.T.

    Held keys pass `SIDE` 1, which gives the very bits that held queries get with 0.
    """
    total = tl.zeros((held[0][0].shape[0], block[0][0].shape[0]), tl.float32)
    for each in tl.static_range(len(SCHEME.order)):
        for chunk in tl.static_range(len(held)):
            own = held[chunk][SCHEME.order[each][SIDE]]
            total = multiply(own, block[chunk][SCHEME.order[each][1 - SIDE]], total, SCHEME)
    return total


@triton.jit
def add_term(before: Sum, term: Term, block: tl.tuple, SCHEME: tl.constexpr) -> Sum:
    """Rescale the sum so far, and add the product of a block of weights with the operand's `block`."""
    chunks = ()
    for chunk in tl.static_range(len(block)):
        pieces = ()
        for piece in tl.static_range(len(term.pieces)):
            pieces = pieces + (block[chunk][piece].T,)
        if SCHEME.steps is None:
            total = multiply(term.pieces[0], pieces[0], before.chunks[chunk] * term.ratio, SCHEME)
        else:
            # Tensor cores truncate as they add, so a block starts from zero and joins the sum by a rounded
            # addition.
            total = add_corrections(term.pieces, pieces, tl.zeros_like(before.chunks[chunk]), SCHEME)
            total = tl.fma(
                before.chunks[chunk], term.ratio, multiply(term.pieces[0], pieces[0], total, SCHEME)
            )
        chunks = chunks + (total,)
    return Sum(chunks, term.descale, term.mass)


@triton.jit
def dotwise_attention_forward(
    buffers: Buffers,
    key_pieces: tl.tensor,
    value_pieces: tl.tensor,
    geometry: Geometry,
    order: Order,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the output of one tile of queries, by an online softmax over blocks of keys."""
    SCHEME: tl.constexpr = FORM.scheme
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    head, first = find_tile(tl.program_id(0), order, ROWS, OF_KEYS=False)
    queries = first + tl.arange(0, ROWS)
    tile, held = open_queries(buffers, geometry, head, queries, FORM)
    rows = (geometry.heads // geometry.batch[3]).to(tl.int64) * geometry.padded_keys
    row = tile.key_head.to(tl.int64) * geometry.padded_keys
    output, softmax = start_sum(queries, VALUES), start_softmax(queries)
    edge, end = seen_keys(geometry, first, ROWS, BLOCK)
    for start in range(0, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        mask = load_mask(tile.mask, geometry, queries, start, BLOCK, OF_KEYS=False, FORM=FORM)
        codes = tl.load(buffers.codes + keys) if FORM.dropout else keys
        products = multiply_rows(
            held, fetch_block(key_pieces, rows, row + start, KEYS, BLOCK, FORM), SCHEME, 0
        )
        scores = find_scores(
            products, tile.factor, mask, geometry, queries, start, start >= edge, OF_KEYS=False, FORM=FORM
        )
        term, softmax = online_softmax(tile, geometry, softmax, output, scores, codes, FORM)
        output = add_term(
            output, term, fetch_block(value_pieces, rows, row + start, VALUES, BLOCK, FORM), SCHEME
        )
    close_output(tile, buffers, geometry, softmax, output, BLOCK, FORM)


@triton.jit
def dotwise_attention_queries(
    buffers: Buffers,
    key_pieces: tl.tensor,
    value_pieces: tl.tensor,
    geometry: Geometry,
    order: Order,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute dQ for one tile of queries, recomputing P for each block of keys."""
    SCHEME: tl.constexpr = FORM.scheme
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    head, first = find_tile(tl.program_id(0), order, ROWS, OF_KEYS=False)
    queries = first + tl.arange(0, ROWS)
    tile, held = open_queries(buffers, geometry, head, queries, FORM)
    grads, held_grads = open_grads(tile, buffers, geometry, FORM)
    rows = (geometry.heads // geometry.batch[3]).to(tl.int64) * geometry.padded_keys
    row = tile.key_head.to(tl.int64) * geometry.padded_keys
    gradient, row_sums = start_sum(queries, KEYS), start_row_sums(queries)
    edge, end = seen_keys(geometry, first, ROWS, BLOCK)
    for start in range(0, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        mask = load_mask(tile.mask, geometry, queries, start, BLOCK, OF_KEYS=False, FORM=FORM)
        codes = tl.load(buffers.codes + keys) if FORM.dropout else keys
        block = fetch_block(key_pieces, rows, row + start, KEYS, BLOCK, FORM)
        products = multiply_rows(held, block, SCHEME, 0)
        scores = find_scores(
            products, tile.factor, mask, geometry, queries, start, start >= edge, OF_KEYS=False, FORM=FORM
        )
        weights = recompute_weights(tile, grads, scores, FORM)
        values = fetch_block(value_pieces, rows, row + start, VALUES, BLOCK, FORM)
        products = multiply_rows(held_grads, values, SCHEME, 0)
        term, row_sums = dq_term(tile, grads, geometry, row_sums, gradient, weights, products, codes, FORM)
        gradient = add_term(gradient, term, block, SCHEME)
    close_query_grad(tile, grads, buffers, geometry, row_sums, gradient, BLOCK, FORM)


@triton.jit
def dotwise_attention_keys(
    buffers: Buffers,
    query_pieces: tl.tensor,
    grad_pieces: tl.tensor,
    geometry: Geometry,
    order: Order,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WANTED: tl.constexpr,
) -> None:
    """Compute dK and dV for one tile of keys, over all blocks of queries of the heads that share it."""
    SCHEME: tl.constexpr = FORM.scheme
    KEYS: tl.constexpr = FORM.keys
    VALUES: tl.constexpr = FORM.values
    key_head, first = find_tile(tl.program_id(0), order, ROWS, OF_KEYS=True)
    keys = first + tl.arange(0, ROWS)
    tile, held = open_keys(buffers, geometry, key_head, keys, FORM)
    value_factor, held_values = open_values(tile, buffers, geometry, FORM)
    rows = geometry.heads.to(tl.int64) * geometry.padded_queries
    dk, dv = start_sum(keys, KEYS), start_sum(keys, VALUES)
    begin, edge = seeing_queries(geometry, first, ROWS, BLOCK)
    for member in range(geometry.batch[3]):
        head = tile.first_head + member
        own, own_mask = find_statistics(buffers, geometry, head), open_mask(buffers, geometry, head)
        row = head.to(tl.int64) * geometry.padded_queries
        for start in range(begin, geometry.queries, BLOCK):
            queries = start + tl.arange(0, BLOCK)
            mask = load_mask(own_mask, geometry, keys, start, BLOCK, OF_KEYS=True, FORM=FORM)
            codes = tl.load(own.codes + queries) if FORM.dropout else queries
            block = fetch_block(query_pieces, rows, row + start, KEYS, BLOCK, FORM)
            grads = fetch_block(grad_pieces, rows, row + start, VALUES, BLOCK, FORM)
            products = multiply_rows(held, block, SCHEME, 1)
            scores = find_scores(
                products, tile.factor, mask, geometry, keys, start, start < edge, OF_KEYS=True, FORM=FORM
            )
            weights = recompute_key_weights(
                tile, scores, tl.load(own.row_maxes + queries), tl.load(own.weights + queries), FORM
            )
            if WANTED.values:
                after_dropout = apply_dropout(tile, geometry, weights, codes, FORM)
                term = make_term(dv, row_scale=1.0, weights=after_dropout, SCHEME=SCHEME)
                dv = add_term(dv, term, grads, SCHEME)
            if WANTED.keys:
                products = apply_dropout(
                    tile, geometry, multiply_rows(held_values, grads, SCHEME, 1), codes, FORM
                )
                ds = find_ds(weights, products, value_factor, tl.load(own.deltas + queries))
                if WANTED.bias:
                    store_bias_grad(buffers, geometry, head, keys, start, ds, OF_KEYS=True)
                dk = add_term(dk, make_term(dk, row_scale=1.0, weights=ds, SCHEME=SCHEME), block, SCHEME)
    if WANTED.keys:
        close_key_grad(tile, buffers, geometry, dk, value_factor, BLOCK, FORM)
    if WANTED.values:
        close_value_grad(tile, buffers, geometry, dv, BLOCK, FORM)
