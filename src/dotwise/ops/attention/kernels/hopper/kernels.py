"""The three main kernels with warp specialisation: one producer warp, and a consumer warpgroup for each 64
rows.

The kernels are persistent: a program stays on its SM and takes tile after tile. The consumers drift apart, so
that one's products run while another computes its softmax. The steps are those of the kernels in `portable`.

A kernel hands each warp `given`: the ring of stages in shared memory, the shared memory for held pieces, the
buffers, the geometry and the order of the tiles. `count` is the number of stages that have passed through the
ring.

A consumer holds its rows of one operand in float16 pieces, while blocks of the others stream past. A term is
a block of weights, scaled and split. `FORM` holds the options that are compiled in, and a code is a token's
random number for dropout. A `TILE` holds `rows` tokens, and streams a `block` of tokens past them at a time.

`geometry.batch[3]` query heads share each key head. `SIDE` is 0 where the held rows are queries, and 1 where
they are keys, so that every kernel adds a score's products in the same order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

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
from dotwise.ops.attention.kernels.hopper.producer import (
    STREAMED_STATISTICS,
    count_turns,
    open_stream,
    produce_keys,
    produce_queries,
    skip_stages,
    tile_at,
)
from dotwise.ops.attention.kernels.hopper.products import (
    WARPGROUP_ROWS,
    add_term,
    allocate_held_smem,
    own_columns,
    own_rows,
    place_held,
    rewrite_registers,
    start_rows,
    wait_for_product,
)
from dotwise.ops.attention.kernels.hopper.storing import allocate_ds_smem, store_ds, wait_for_ds_stores
from dotwise.ops.attention.kernels.scores import find_scores, load_mask, open_mask
from dotwise.ops.attention.kernels.sums import make_term, start_sum
from dotwise.split.addressing import grid_dependency_wait
from dotwise.split.hopper.rings import wait_until_full


@gluon.jit
def own_keys(geometry: Geometry, first: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """Return `seen_keys` for one consumer's rows, and how many more blocks the whole tile needs."""
    own = first + GROUP * WARPGROUP_ROWS
    edge, end = seen_keys(geometry, own, WARPGROUP_ROWS, TILE.block)
    end = gl.where(own < geometry.queries, end, 0)
    return (
        edge,
        end,
        gl.cdiv(seen_keys(geometry, first, TILE.rows, TILE.block).end, TILE.block) - gl.cdiv(end, TILE.block),
    )


@gluon.jit
def consume_forward(
    GROUP: gl.constexpr, given: gl.tuple, FORM: gl.constexpr, TILE: gl.constexpr, _: gl.constexpr
) -> None:
    """Run one consumer warpgroup of the forward pass: S = Q Kᵀ, the online softmax, and O += P V."""
    SCHEME: gl.constexpr = FORM.scheme
    VALUES: gl.constexpr = FORM.values
    BLOCK: gl.constexpr = TILE.block
    ring, smem, buffers, geometry, order = given
    count = 0
    for turn in range(count_turns(order)):
        head, first = find_tile(tile_at(turn), order, TILE.rows, OF_KEYS=False)
        queries = own_rows(first + GROUP * WARPGROUP_ROWS, BLOCK)
        tile, pieces = open_queries(buffers, geometry, head, queries, FORM)
        held = place_held(pieces, smem[0][GROUP], TILE)
        output, softmax = start_sum(queries, VALUES), start_softmax(queries)
        edge, end, rest = own_keys(geometry, first, GROUP, TILE)
        for start in range(0, end, BLOCK):
            keys = own_columns(start, BLOCK)
            mask = load_mask(tile.mask, geometry, queries, start, BLOCK, OF_KEYS=False, FORM=FORM)
            codes = gl.load(buffers.codes + keys) if FORM.dropout else keys
            held = rewrite_registers(held, geometry, TILE)
            stage = wait_until_full(ring, count)
            products = wait_for_product(start_rows(held, ring.blocks[0], stage, SCHEME, SIDE=0))
            scores = find_scores(
                products, tile.factor, mask, geometry, queries, start, start >= edge, OF_KEYS=False, FORM=FORM
            )
            term, softmax = online_softmax(tile, geometry, softmax, output, scores, codes, FORM)
            output = add_term(output, term, ring.blocks[1], stage, SCHEME)
            mbarrier.arrive(ring.empty.index(stage))
            count += 1
        close_output(tile, buffers, geometry, softmax, output, BLOCK, FORM)
        count = skip_stages(ring, count, rest)


@gluon.jit
def consume_dq(
    GROUP: gl.constexpr, given: gl.tuple, FORM: gl.constexpr, TILE: gl.constexpr, _: gl.constexpr
) -> None:
    """Run one consumer warpgroup of dQ: recompute P, take dP = dO Vᵀ, and add dS K."""
    SCHEME: gl.constexpr = FORM.scheme
    KEYS: gl.constexpr = FORM.keys
    BLOCK: gl.constexpr = TILE.block
    ring, smem, buffers, geometry, order = given
    count = 0
    for turn in range(count_turns(order)):
        head, first = find_tile(tile_at(turn), order, TILE.rows, OF_KEYS=False)
        queries = own_rows(first + GROUP * WARPGROUP_ROWS, BLOCK)
        tile, pieces = open_queries(buffers, geometry, head, queries, FORM)
        grads, grad_pieces = open_grads(tile, buffers, geometry, FORM)
        held = place_held(pieces, smem[0][GROUP], TILE)
        held_grads = place_held(grad_pieces, smem[1][GROUP], TILE)
        gradient, row_sums = start_sum(queries, KEYS), start_row_sums(queries)
        edge, end, rest = own_keys(geometry, first, GROUP, TILE)
        mask = load_mask(tile.mask, geometry, queries, start=0, BLOCK=BLOCK, OF_KEYS=False, FORM=FORM)
        for start in range(0, end, BLOCK):
            keys = own_columns(start, BLOCK)
            if not TILE.prefetch_mask:
                mask = load_mask(tile.mask, geometry, queries, start, BLOCK, OF_KEYS=False, FORM=FORM)
            codes = gl.load(buffers.codes + keys) if FORM.dropout else keys
            held = rewrite_registers(held, geometry, TILE)
            held_grads = rewrite_registers(held_grads, geometry, TILE)
            stage = wait_until_full(ring, count)
            with_keys = start_rows(held, ring.blocks[0], stage, SCHEME, SIDE=0)
            with_values = start_rows(held_grads, ring.blocks[1], stage, SCHEME, SIDE=0)
            products = wait_for_product(with_keys, SCHEME.products * FORM.values.chunks)
            scores = find_scores(
                products, tile.factor, mask, geometry, queries, start, start >= edge, OF_KEYS=False, FORM=FORM
            )
            if TILE.prefetch_mask:
                mask = load_mask(tile.mask, geometry, queries, start + BLOCK, BLOCK, OF_KEYS=False, FORM=FORM)
            weights = recompute_weights(tile, grads, scores, FORM)
            term, row_sums = dq_term(
                tile, grads, geometry, row_sums, gradient, weights, wait_for_product(with_values), codes, FORM
            )
            gradient = add_term(gradient, term, ring.blocks[0], stage, SCHEME)
            mbarrier.arrive(ring.empty.index(stage))
            count += 1
        close_query_grad(tile, grads, buffers, geometry, row_sums, gradient, BLOCK, FORM)
        count = skip_stages(ring, count, rest)


@gluon.jit
def read_statistic(ring: gl.tuple, stage: gl.tensor, FIELD: gl.constexpr, queries: gl.tensor) -> gl.tensor:
    """Read one field of a stage's query statistics: 0 for row maxima, 1 for inverse sums, 2 for deltas, or 3
    for dropout's codes."""
    return ring.blocks[2].index(stage * STREAMED_STATISTICS + FIELD).load(queries.type.layout)


@gluon.jit
def consume_dkdv(
    GROUP: gl.constexpr, given: gl.tuple, FORM: gl.constexpr, TILE: gl.constexpr, WANTED: gl.constexpr
) -> None:
    """Run one consumer warpgroup of dK and dV: recompute P, and add dSᵀ Q and Pᵀ dO."""
    SCHEME: gl.constexpr = FORM.scheme
    KEYS: gl.constexpr = FORM.keys
    VALUES: gl.constexpr = FORM.values
    BLOCK: gl.constexpr = TILE.block
    ring, smem, buffers, geometry, order = given
    count = 0
    for turn in range(count_turns(order)):
        key_head, first = find_tile(tile_at(turn), order, TILE.rows, OF_KEYS=True)
        keys = own_rows(first + GROUP * WARPGROUP_ROWS, BLOCK)
        tile, pieces = open_keys(buffers, geometry, key_head, keys, FORM)
        if WANTED.keys:
            value_factor, value_pieces = open_values(tile, buffers, geometry, FORM)
            held_values = place_held(value_pieces, smem[1][GROUP], TILE)
        held = place_held(pieces, smem[0][GROUP], TILE)
        dk, dv = start_sum(keys, KEYS), start_sum(keys, VALUES)
        begin, edge = seeing_queries(geometry, first + GROUP * WARPGROUP_ROWS, WARPGROUP_ROWS, BLOCK)
        begin = gl.where(first + GROUP * WARPGROUP_ROWS < geometry.keys, begin, geometry.padded_queries)
        for head in range(tile.first_head, tile.first_head + geometry.batch[3]):
            count = skip_stages(
                ring, count, (begin - seeing_queries(geometry, first, TILE.rows, BLOCK).begin) // BLOCK
            )
            own_mask = open_mask(buffers, geometry, head)
            for start in range(begin, geometry.padded_queries, BLOCK):
                queries = own_columns(start, BLOCK)
                mask = load_mask(own_mask, geometry, keys, start, BLOCK, OF_KEYS=True, FORM=FORM)
                held = rewrite_registers(held, geometry, TILE)
                if WANTED.keys:
                    held_values = rewrite_registers(held_values, geometry, TILE)
                stage = wait_until_full(ring, count)
                with_queries = start_rows(held, ring.blocks[0], stage, SCHEME, SIDE=1)
                if WANTED.keys:
                    with_grads = start_rows(held_values, ring.blocks[1], stage, SCHEME, SIDE=1)
                products = wait_for_product(with_queries, SCHEME.products * VALUES.chunks * WANTED.keys)
                scores = find_scores(
                    products, tile.factor, mask, geometry, keys, start, start < edge, OF_KEYS=True, FORM=FORM
                )
                row_maxes = read_statistic(ring, stage, 0, queries)
                inverses = read_statistic(ring, stage, 1, queries)
                weights = recompute_key_weights(tile, scores, row_maxes, inverses, FORM)
                codes = read_statistic(ring, stage, 3, queries)
                if WANTED.keys:
                    products = apply_dropout(tile, geometry, wait_for_product(with_grads), codes, FORM)
                    ds = find_ds(weights, products, value_factor, read_statistic(ring, stage, 2, queries))
                    if WANTED.bias:
                        store_ds(smem[2][GROUP], head, start, first + GROUP * WARPGROUP_ROWS, ds)
                    key_term = make_term(dk, row_scale=1.0, weights=ds, SCHEME=SCHEME)
                if WANTED.values:
                    after_dropout = apply_dropout(tile, geometry, weights, codes, FORM)
                    value_term = make_term(dv, row_scale=1.0, weights=after_dropout, SCHEME=SCHEME)
                if WANTED.keys:
                    dk = add_term(dk, key_term, ring.blocks[0], stage, SCHEME)
                if WANTED.values:
                    dv = add_term(dv, value_term, ring.blocks[1], stage, SCHEME)
                mbarrier.arrive(ring.empty.index(stage))
                count += 1
        if WANTED.keys:
            close_key_grad(tile, buffers, geometry, dk, value_factor, BLOCK, FORM)
        if WANTED.values:
            close_value_grad(tile, buffers, geometry, dv, BLOCK, FORM)
    if WANTED.bias:
        wait_for_ds_stores()


@gluon.jit
def as_consumer(
    work: gl.constexpr,
    GROUP: gl.constexpr,
    given: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    OPTION: gl.constexpr,
) -> None:
    """Run a consumer. Gluon needs each partition's function under a name of its own."""
    work(GROUP, given, FORM, TILE, OPTION)


@gluon.jit
def as_producer(
    fetch: gl.constexpr,
    sources: gl.tuple,
    given: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    OPTION: gl.constexpr,
) -> None:
    """Run the producer, under a name of its own as `as_consumer` explains."""
    fetch(sources, given, FORM, TILE, OPTION)


@gluon.jit
def specialise(
    work: gl.constexpr,
    fetch: gl.constexpr,
    sources: gl.tuple,
    given: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    OPTION: gl.constexpr,
) -> None:
    """Give each consumer warpgroup its `work`, and let one more warp be the producer.

    `OPTION` is passed on to both. It tells the producer of keys whether the pass is backward, and the kernel
    for dK and dV which gradients are wanted.
    """
    OWN: gl.constexpr = TILE.consumer_registers
    LEFT: gl.constexpr = TILE.producer_registers
    grid_dependency_wait()
    if TILE.groups == 1:
        gl.warp_specialize(
            [
                (as_consumer, (work, 0, given, FORM, TILE, OPTION)),
                (as_producer, (fetch, sources, given, FORM, TILE, OPTION)),
            ],
            [1],
            [LEFT],
        )
    elif TILE.groups == 2:
        gl.warp_specialize(
            [
                (as_consumer, (work, 0, given, FORM, TILE, OPTION)),
                (as_consumer, (work, 1, given, FORM, TILE, OPTION)),
                (as_producer, (fetch, sources, given, FORM, TILE, OPTION)),
            ],
            [4, 1],
            [OWN, LEFT],
        )
    else:
        gl.warp_specialize(
            [
                (as_consumer, (work, 0, given, FORM, TILE, OPTION)),
                (as_consumer, (work, 1, given, FORM, TILE, OPTION)),
                (as_consumer, (work, 2, given, FORM, TILE, OPTION)),
                (as_producer, (fetch, sources, given, FORM, TILE, OPTION)),
            ],
            [4, 4, 1],
            [OWN, OWN, LEFT],
        )


@gluon.jit
def dotwise_attention_forward_specialised(
    buffers: Buffers,
    key_pieces: gl.base_value,
    value_pieces: gl.base_value,
    geometry: Geometry,
    order: Order,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Compute the output, with a producer warp that streams the keys and values to the consumers."""
    KEYS: gl.constexpr = FORM.keys
    sources = key_pieces, value_pieces
    given = (
        open_stream(sources, FORM, TILE),
        (allocate_held_smem(KEYS, FORM, TILE),),
        buffers,
        geometry,
        order,
    )
    specialise(consume_forward, produce_keys, sources, given, FORM, TILE, OPTION=False)


@gluon.jit
def dotwise_attention_queries_specialised(
    buffers: Buffers,
    key_pieces: gl.base_value,
    value_pieces: gl.base_value,
    geometry: Geometry,
    order: Order,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Compute dQ, with a producer warp that streams the keys and values to the consumers."""
    KEYS: gl.constexpr = FORM.keys
    VALUES: gl.constexpr = FORM.values
    sources = key_pieces, value_pieces
    smem = allocate_held_smem(KEYS, FORM, TILE), allocate_held_smem(VALUES, FORM, TILE)
    given = open_stream(sources, FORM, TILE), smem, buffers, geometry, order
    specialise(consume_dq, produce_keys, sources, given, FORM, TILE, OPTION=True)


@gluon.jit
def dotwise_attention_keys_specialised(
    buffers: Buffers,
    query_pieces: gl.base_value,
    grad_pieces: gl.base_value,
    statistics: gl.base_value,
    bias_grad: gl.base_value,
    geometry: Geometry,
    order: Order,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    WANTED: gl.constexpr,
) -> None:
    """Compute dK and dV, with a producer warp that streams the queries and dO to the consumers."""
    KEYS: gl.constexpr = FORM.keys
    VALUES: gl.constexpr = FORM.values
    sources, smem = (query_pieces, grad_pieces, statistics), (allocate_held_smem(KEYS, FORM, TILE),)
    if WANTED.keys:
        smem = smem + (allocate_held_smem(VALUES, FORM, TILE),)
    if WANTED.bias:
        smem = smem + (allocate_ds_smem(bias_grad, TILE),)
    given = open_stream(sources, FORM, TILE), smem, buffers, geometry, order
    specialise(consume_dkdv, produce_queries, sources, given, FORM, TILE, WANTED)
