"""The three main kernels with warp specialisation: one warp fetches, and each group of four takes 64 rows.

A program stays on its processor and takes tile after tile. The groups drift apart, so that one's products run
while another is at its exponentials. The steps are those of the kernels in `portable`.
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
    close_key_grad,
    close_value_grad,
    find_slopes,
    keep,
    open_keys,
    open_values,
    weigh_keys,
)
from dotwise.ops.attention.kernels.backward_queries import (
    close_query_grad,
    open_grads,
    reweigh,
    slope_term,
    start_totals,
)
from dotwise.ops.attention.kernels.forward import close_output, open_queries, start_softmax, weigh
from dotwise.ops.attention.kernels.hopper.fetching import (
    STREAMED,
    count_turns,
    fetch_keys,
    fetch_queries,
    open_stream,
    pass_over,
    tile_at,
)
from dotwise.ops.attention.kernels.hopper.products import (
    ROWS,
    add_term,
    finish,
    open_shelves,
    own_columns,
    own_rows,
    renew,
    shelve,
    start_rows,
)
from dotwise.ops.attention.kernels.hopper.storing import finish_sending, open_outlets, send_slopes
from dotwise.ops.attention.kernels.scores import find_scores, load_mask, open_mask
from dotwise.ops.attention.kernels.sums import make_term, start_sum
from dotwise.split.addressing import wait_for_earlier_launch
from dotwise.split.hopper.rings import wait_until_full


@gluon.jit
def own_keys(geometry: Geometry, first: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """A group's `seen_keys`, and how many more blocks the tile has."""
    own = first + GROUP * ROWS
    edge, end = seen_keys(geometry, own, ROWS, TILE.block)
    end = gl.where(own < geometry.queries, end, 0)
    return (
        edge,
        end,
        gl.cdiv(seen_keys(geometry, first, TILE.rows, TILE.block)[1], TILE.block) - gl.cdiv(end, TILE.block),
    )


@gluon.jit
def attend(
    GROUP: gl.constexpr, given: gl.tuple, FORM: gl.constexpr, TILE: gl.constexpr, _: gl.constexpr
) -> None:
    SCHEME: gl.constexpr = FORM.scheme
    VALUES: gl.constexpr = FORM.values
    BLOCK: gl.constexpr = TILE.block
    ring, shelves, buffers, geometry, order = given
    count = 0
    for turn in range(count_turns(order)):
        head, first = find_tile(tile_at(turn), order, TILE.rows, False)
        queries = own_rows(first + GROUP * ROWS, BLOCK)
        tile, pieces = open_queries(buffers, geometry, head, queries, FORM)
        held = shelve(pieces, shelves[0][GROUP], TILE)
        output, softmax = start_sum(queries, VALUES), start_softmax(queries)
        edge, end, rest = own_keys(geometry, first, GROUP, TILE)
        for start in range(0, end, BLOCK):
            keys = own_columns(start, BLOCK)
            mask = load_mask(tile.mask, geometry, queries, start, BLOCK, False, FORM)
            codes = gl.load(buffers.codes + keys) if FORM.dropout else keys
            held = renew(held, geometry, TILE)
            stage = wait_until_full(ring, count)
            products = finish(start_rows(held, ring.blocks[0], stage, SCHEME, 0))
            scores = find_scores(
                products, tile.factor, mask, geometry, queries, start, start >= edge, False, FORM
            )
            term, softmax = weigh(tile, geometry, softmax, output, scores, codes, FORM)
            output = add_term(output, term, ring.blocks[1], stage, SCHEME)
            mbarrier.arrive(ring.free.index(stage))
            count += 1
        close_output(tile, buffers, geometry, softmax, output, BLOCK, FORM)
        count = pass_over(ring, count, rest)


@gluon.jit
def gather_for_queries(
    GROUP: gl.constexpr, given: gl.tuple, FORM: gl.constexpr, TILE: gl.constexpr, _: gl.constexpr
) -> None:
    SCHEME: gl.constexpr = FORM.scheme
    KEYS: gl.constexpr = FORM.keys
    BLOCK: gl.constexpr = TILE.block
    ring, shelves, buffers, geometry, order = given
    count = 0
    for turn in range(count_turns(order)):
        head, first = find_tile(tile_at(turn), order, TILE.rows, False)
        queries = own_rows(first + GROUP * ROWS, BLOCK)
        tile, pieces = open_queries(buffers, geometry, head, queries, FORM)
        grads, grad_pieces = open_grads(tile, buffers, geometry, FORM)
        held, held_grads = (
            shelve(pieces, shelves[0][GROUP], TILE),
            shelve(grad_pieces, shelves[1][GROUP], TILE),
        )
        gradient, totals = start_sum(queries, KEYS), start_totals(queries)
        edge, end, rest = own_keys(geometry, first, GROUP, TILE)
        mask = load_mask(tile.mask, geometry, queries, 0, BLOCK, False, FORM)
        for start in range(0, end, BLOCK):
            keys = own_columns(start, BLOCK)
            if not TILE.ahead:
                mask = load_mask(tile.mask, geometry, queries, start, BLOCK, False, FORM)
            codes = gl.load(buffers.codes + keys) if FORM.dropout else keys
            held, held_grads = renew(held, geometry, TILE), renew(held_grads, geometry, TILE)
            stage = wait_until_full(ring, count)
            with_keys = start_rows(held, ring.blocks[0], stage, SCHEME, 0)
            with_values = start_rows(held_grads, ring.blocks[1], stage, SCHEME, 0)
            products = finish(with_keys, SCHEME.products * FORM.values.chunks)
            scores = find_scores(
                products, tile.factor, mask, geometry, queries, start, start >= edge, False, FORM
            )
            if TILE.ahead:
                mask = load_mask(tile.mask, geometry, queries, start + BLOCK, BLOCK, False, FORM)
            weights = reweigh(tile, grads, scores, FORM)
            term, totals = slope_term(
                tile, grads, geometry, totals, gradient, weights, finish(with_values), codes, FORM
            )
            gradient = add_term(gradient, term, ring.blocks[0], stage, SCHEME)
            mbarrier.arrive(ring.free.index(stage))
            count += 1
        close_query_grad(tile, grads, buffers, geometry, totals, gradient, BLOCK, FORM)
        count = pass_over(ring, count, rest)


@gluon.jit
def read_statistic(ring: gl.tuple, stage: gl.tensor, FIELD: gl.constexpr, queries: gl.tensor) -> gl.tensor:
    return ring.blocks[2].index(stage * STREAMED + FIELD).load(queries.type.layout)


@gluon.jit
def gather_for_keys(
    GROUP: gl.constexpr, given: gl.tuple, FORM: gl.constexpr, TILE: gl.constexpr, WANTED: gl.constexpr
) -> None:
    SCHEME: gl.constexpr = FORM.scheme
    KEYS: gl.constexpr = FORM.keys
    VALUES: gl.constexpr = FORM.values
    BLOCK: gl.constexpr = TILE.block
    ring, shelves, buffers, geometry, order = given
    count = 0
    for turn in range(count_turns(order)):
        key_head, first = find_tile(tile_at(turn), order, TILE.rows, True)
        keys = own_rows(first + GROUP * ROWS, BLOCK)
        tile, pieces = open_keys(buffers, geometry, key_head, keys, FORM)
        if WANTED.keys:
            value_factor, value_pieces = open_values(tile, buffers, geometry, FORM)
            held_values = shelve(value_pieces, shelves[1][GROUP], TILE)
        held = shelve(pieces, shelves[0][GROUP], TILE)
        of_keys, of_values = start_sum(keys, KEYS), start_sum(keys, VALUES)
        begin, edge = seeing_queries(geometry, first + GROUP * ROWS, ROWS, BLOCK)
        begin = gl.where(first + GROUP * ROWS < geometry.keys, begin, geometry.padded_queries)
        for head in range(tile.leader, tile.leader + geometry.batch[3]):
            count = pass_over(
                ring, count, (begin - seeing_queries(geometry, first, TILE.rows, BLOCK)[0]) // BLOCK
            )
            own_mask = open_mask(buffers, geometry, head)
            for start in range(begin, geometry.padded_queries, BLOCK):
                queries = own_columns(start, BLOCK)
                mask = load_mask(own_mask, geometry, keys, start, BLOCK, True, FORM)
                held = renew(held, geometry, TILE)
                if WANTED.keys:
                    held_values = renew(held_values, geometry, TILE)
                stage = wait_until_full(ring, count)
                with_queries = start_rows(held, ring.blocks[0], stage, SCHEME, 1)
                if WANTED.keys:
                    with_grads = start_rows(held_values, ring.blocks[1], stage, SCHEME, 1)
                products = finish(with_queries, SCHEME.products * VALUES.chunks * WANTED.keys)
                scores = find_scores(
                    products, tile.factor, mask, geometry, keys, start, start < edge, True, FORM
                )
                tops, inverses = (
                    read_statistic(ring, stage, 0, queries),
                    read_statistic(ring, stage, 1, queries),
                )
                weights = weigh_keys(tile, scores, tops, inverses, FORM)
                codes = read_statistic(ring, stage, 3, queries)
                if WANTED.keys:
                    products = keep(tile, geometry, finish(with_grads), codes, FORM)
                    slopes = find_slopes(
                        weights, products, value_factor, read_statistic(ring, stage, 2, queries)
                    )
                    if WANTED.bias:
                        send_slopes(shelves[2][GROUP], head, start, first + GROUP * ROWS, slopes)
                    key_term = make_term(of_keys, 1.0, slopes, SCHEME)
                if WANTED.values:
                    value_term = make_term(of_values, 1.0, keep(tile, geometry, weights, codes, FORM), SCHEME)
                if WANTED.keys:
                    of_keys = add_term(of_keys, key_term, ring.blocks[0], stage, SCHEME)
                if WANTED.values:
                    of_values = add_term(of_values, value_term, ring.blocks[1], stage, SCHEME)
                mbarrier.arrive(ring.free.index(stage))
                count += 1
        if WANTED.keys:
            close_key_grad(tile, buffers, geometry, of_keys, value_factor, BLOCK, FORM)
        if WANTED.values:
            close_value_grad(tile, buffers, geometry, of_values, BLOCK, FORM)
    if WANTED.bias:
        finish_sending()


@gluon.jit
def as_group(
    work: gl.constexpr,
    GROUP: gl.constexpr,
    given: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    OPTION: gl.constexpr,
) -> None:
    """Gluon wants a role's function by its own name."""
    work(GROUP, given, FORM, TILE, OPTION)


@gluon.jit
def as_fetcher(
    fetch: gl.constexpr,
    sources: gl.tuple,
    given: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    OPTION: gl.constexpr,
) -> None:
    fetch(sources, given, FORM, TILE, OPTION)


@gluon.jit
def share_out(
    work: gl.constexpr,
    fetch: gl.constexpr,
    sources: gl.tuple,
    given: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    OPTION: gl.constexpr,
) -> None:
    """Give each group its `work`, and one more warp the fetching."""
    OWN: gl.constexpr = TILE.group_registers
    LEFT: gl.constexpr = TILE.fetcher_registers
    wait_for_earlier_launch()
    if TILE.groups == 1:
        gl.warp_specialize(
            [
                (as_group, (work, 0, given, FORM, TILE, OPTION)),
                (as_fetcher, (fetch, sources, given, FORM, TILE, OPTION)),
            ],
            [1],
            [LEFT],
        )
    elif TILE.groups == 2:
        gl.warp_specialize(
            [
                (as_group, (work, 0, given, FORM, TILE, OPTION)),
                (as_group, (work, 1, given, FORM, TILE, OPTION)),
                (as_fetcher, (fetch, sources, given, FORM, TILE, OPTION)),
            ],
            [4, 1],
            [OWN, LEFT],
        )
    else:
        gl.warp_specialize(
            [
                (as_group, (work, 0, given, FORM, TILE, OPTION)),
                (as_group, (work, 1, given, FORM, TILE, OPTION)),
                (as_group, (work, 2, given, FORM, TILE, OPTION)),
                (as_fetcher, (fetch, sources, given, FORM, TILE, OPTION)),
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
    KEYS: gl.constexpr = FORM.keys
    sources = key_pieces, value_pieces
    given = open_stream(sources, FORM, TILE), (open_shelves(KEYS, FORM, TILE),), buffers, geometry, order
    share_out(attend, fetch_keys, sources, given, FORM, TILE, False)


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
    KEYS: gl.constexpr = FORM.keys
    VALUES: gl.constexpr = FORM.values
    sources, shelves = (
        (key_pieces, value_pieces),
        (open_shelves(KEYS, FORM, TILE), open_shelves(VALUES, FORM, TILE)),
    )
    given = open_stream(sources, FORM, TILE), shelves, buffers, geometry, order
    share_out(gather_for_queries, fetch_keys, sources, given, FORM, TILE, True)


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
    KEYS: gl.constexpr = FORM.keys
    VALUES: gl.constexpr = FORM.values
    sources, shelves = (query_pieces, grad_pieces, statistics), (open_shelves(KEYS, FORM, TILE),)
    if WANTED.keys:
        shelves = shelves + (open_shelves(VALUES, FORM, TILE),)
    if WANTED.bias:
        shelves = shelves + (open_outlets(bias_grad, TILE),)
    given = open_stream(sources, FORM, TILE), shelves, buffers, geometry, order
    share_out(gather_for_keys, fetch_queries, sources, given, FORM, TILE, WANTED)
