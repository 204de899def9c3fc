"""The producer warp, which loads blocks of pieces by TMA, and the order of a program's tiles.

A main kernel holds `TILE.rows` tokens of one operand, and streams the others past it, `TILE.block` tokens at
a time. Those have been split into float16 pieces, and a head's channels come in chunks of one width.
`sources` are their TMA descriptors. For tiles of keys, a third source has the query statistics, which the dQ
kernel has left of each query, such as its row's maximum.

The producer is `given` the ring of stages in shared memory that it fills, the pass's pointers in `buffers`,
its sizes and strides in `geometry`, and the `Order` in which programs take the tiles of all heads. `count` is
the number of stages that have passed through the ring, and `geometry.batch[3]` query heads share a key head.
`FORM` holds the options that are compiled in, and `WANTED` says which of dK and dV a launch computes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from dotwise.ops.attention.kernels.addressing import (
    Head,
    Order,
    find_tile,
    open_head,
    seeing_queries,
    seen_keys,
)
from dotwise.split.hopper.rings import Ring, open_ring, start_loading, wait_until_empty, wait_until_full

# This many of the query statistics are streamed along with the queries.
STREAMED_STATISTICS = gl.constexpr(4)
# This is the number of float32 values in a cache line.
LINE = gl.constexpr(32)


@gluon.jit
def count_turns(order: Order) -> gl.tensor:
    """Return how many tiles this program takes."""
    count, programs = order.heads * order.tiles, gl.num_programs(0)
    return count // programs + (tile_at(count // programs) < count).to(gl.int32)


@gluon.jit
def tile_at(turn: gl.tensor) -> gl.tensor:
    """Return this program's tile in that turn.

    Programs take tiles back and forth, which evens out causal ones.
    """
    return turn * gl.num_programs(0) + gl.where(
        turn % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0)
    )


@gluon.jit
def open_stream(sources: gl.tuple, FORM: gl.constexpr, TILE: gl.constexpr) -> Ring:
    """Allocate the ring of stages.

    A stage holds every piece of every chunk of two operands, and any statistics.
    """
    SLOTS: gl.constexpr = TILE.stages * FORM.scheme.pieces
    FIRST: gl.constexpr = [SLOTS * FORM.keys.chunks, TILE.block, FORM.keys.width]
    SECOND: gl.constexpr = [SLOTS * FORM.values.chunks, TILE.block, FORM.values.width]
    blocks = (
        gl.allocate_shared_memory(gl.float16, FIRST, sources[0].layout),
        gl.allocate_shared_memory(gl.float16, SECOND, sources[1].layout),
    )
    if len(sources) > 2:
        blocks = blocks + (
            gl.allocate_shared_memory(
                gl.float32, [STREAMED_STATISTICS * TILE.stages, TILE.block], sources[2].layout
            ),
        )
    return open_ring(blocks, TILE.stages, PRODUCERS=1, CONSUMERS=TILE.groups)


@gluon.jit
def find_piece(
    blocks: gl.base_value,
    stage: gl.tensor,
    CHUNK: gl.constexpr,
    PIECE: gl.constexpr,
    CHUNKS: gl.constexpr,
    PIECES: gl.constexpr,
) -> gl.base_value:
    """Return the block of shared memory that holds one piece of one chunk of channels in a stage."""
    return blocks.index(stage * (CHUNKS * PIECES) + (CHUNK * PIECES + PIECE))


@gluon.jit
def fetch_stage(
    sources: gl.tuple, ring: Ring, count: gl.tensor, rows: gl.tensor, row: gl.tensor, FORM: gl.constexpr
) -> None:
    """Load the next stage by TMA, from buffers in which each piece has `rows` rows."""
    PIECES: gl.constexpr = FORM.scheme.pieces
    BLOCK: gl.constexpr = ring.blocks[0].shape[1]
    stage = wait_until_empty(ring, count)
    full = ring.full.index(stage)
    BYTES: gl.constexpr = 2 * PIECES * (FORM.keys.padded + FORM.values.padded) + 4 * STREAMED_STATISTICS * (
        len(sources) - 2
    )
    mbarrier.expect(full, BLOCK * BYTES)
    for operand in gl.static_range(2):
        fetch_operand(
            sources[operand], ring.blocks[operand], stage, full, rows, row, ring.full.shape[0], PIECES
        )
    if len(sources) > 2:
        for field in gl.static_range(STREAMED_STATISTICS):
            start_loading(
                sources[2],
                [rows * field + row],
                full,
                ring.blocks[2].index(stage * STREAMED_STATISTICS + field),
            )


@gluon.jit
def fetch_operand(
    source: gl.base_value,
    blocks: gl.base_value,
    stage: gl.tensor,
    full: gl.base_value,
    rows: gl.tensor,
    row: gl.tensor,
    STAGES: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    """Start the TMA loads of every piece and chunk of one operand's block, into a stage of the ring."""
    CHUNKS: gl.constexpr = blocks.shape[0] // (STAGES * PIECES)
    for chunk in gl.static_range(CHUNKS):
        for piece in gl.static_range(PIECES):
            slot = find_piece(blocks, stage, chunk, piece, CHUNKS, PIECES)
            start_loading(source, [rows * piece + row, chunk * blocks.shape[2]], full, slot)


@gluon.jit
def prefetch(head: Head, first: gl.tensor, ROWS: gl.constexpr, SIZE: gl.constexpr) -> None:
    """Prefetch a tile into L2, while the consumers still work on the tile before it."""
    for start in range(first, gl.minimum(first + ROWS, head.tokens), 32):
        tokens = gl.minimum(start + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])), head.tokens - 1)
        for channel in gl.static_range(0, SIZE, LINE):
            line = head.base + tokens.to(gl.int64) * head.stride + channel
            gl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; // $0", "=r,l", [line], gl.int32, is_pure=False, pack=1
            )


@gluon.jit
def produce_keys(
    sources: gl.tuple,
    given: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    BACKWARD: gl.constexpr,
) -> None:
    """Run the producer for tiles of queries: stream the keys and the values."""
    ring, _, buffers, geometry, order = given
    rows, count = geometry.heads // geometry.batch[3] * geometry.padded_keys, 0
    for turn in range(count_turns(order)):
        head, first = find_tile(tile_at(turn), order, TILE.rows, OF_KEYS=False)
        prefetch(
            open_head(buffers.query, geometry.query, geometry, head, geometry.queries),
            first,
            TILE.rows,
            FORM.keys.size,
        )
        if BACKWARD:
            prefetch(
                open_head(buffers.grad, geometry.grad, geometry, head, geometry.queries),
                first,
                TILE.rows,
                FORM.values.size,
            )
            prefetch(
                open_head(buffers.out, geometry.out, geometry, head, geometry.queries),
                first,
                TILE.rows,
                FORM.values.size,
            )
        row = head // geometry.batch[3] * geometry.padded_keys
        for start in range(0, seen_keys(geometry, first, TILE.rows, TILE.block).end, TILE.block):
            fetch_stage(sources, ring, count, rows, row + start, FORM)
            count += 1


@gluon.jit
def produce_queries(
    sources: gl.tuple,
    given: gl.tuple,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
    WANTED: gl.constexpr,
) -> None:
    """Run the producer for tiles of keys: stream the queries, dO and the query statistics."""
    ring, _, buffers, geometry, order = given
    rows, count = geometry.heads * geometry.padded_queries, 0
    for turn in range(count_turns(order)):
        key_head, first = find_tile(tile_at(turn), order, TILE.rows, OF_KEYS=True)
        first_head = key_head * geometry.batch[3]
        prefetch(
            open_head(buffers.key, geometry.key, geometry, first_head, geometry.keys),
            first,
            TILE.rows,
            FORM.keys.size,
        )
        if WANTED.keys:
            prefetch(
                open_head(buffers.value, geometry.value, geometry, first_head, geometry.keys),
                first,
                TILE.rows,
                FORM.values.size,
            )
        begin = seeing_queries(geometry, first, TILE.rows, TILE.block).begin
        for head in range(first_head, first_head + geometry.batch[3]):
            for start in range(begin, geometry.padded_queries, TILE.block):
                fetch_stage(sources, ring, count, rows, head * geometry.padded_queries + start, FORM)
                count += 1


@gluon.jit
def skip_stages(ring: Ring, count: gl.tensor, blocks: gl.tensor) -> gl.tensor:
    """Release the given number of stages that only another consumer needs, and return the new count."""
    for turn in range(count, count + blocks):
        mbarrier.arrive(ring.empty.index(wait_until_full(ring, turn)))
    return count + blocks
