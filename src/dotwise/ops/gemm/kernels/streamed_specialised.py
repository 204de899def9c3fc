"""The streamed product for Hopper, in Gluon. It can split B in registers too, and then needs no split pass.

A producer warp loads by TMA into a ring of stages in shared memory, and `count` is the number of stages that
have passed through it. Two consumer warpgroups take half of a tile's rows each. They are not kept in step, so
one splits or stores while the other uses the tensor cores. With B split beforehand into the `Workspace`, the
bits are those of `streamed`. A tile may then be wider than it is tall, and its columns fall into parts that
share each split of A.

A row is scaled by 2^shift before it is split. The shift follows the row's running maximum, so earlier sums
are rescaled. A scheme's `corrections` are its products with a low piece, whose sum is divided by its
`low_piece_scale`. For the guard, each row leaves four statistics, and an unusual one raises a flag by storing
the call's `epoch`, a number that differs from one call to the next.

A `View` holds an operand's sizes and strides, and the operand is read `across` if neighbours in memory belong
to different rows. An `Extent` holds the sizes that both operands share. An `Output` holds the layout of the
result, and `STORED` that of a tile in registers as it is stored. `extent.batch[1]` is the number of slices of
K.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from dotwise.language.rounding import magnitude_bits
from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import (
    Extent,
    Region,
    View,
    Workspace,
    grid_dependency_wait,
    open_panel,
    row_offset,
    slice_depth,
)
from dotwise.split.hopper.blocks import (
    BLOCK_ROWS,
    as_operands,
    fetch_blocks,
    open_blocks,
    record_rows,
    split_block,
    start_statistics,
    store_piece_in_smem,
    sums_layout,
    unshuffle,
)
from dotwise.split.hopper.rings import (
    Ring,
    fetch_pieces,
    open_ring,
    release,
    wait_until_empty,
    wait_until_full,
)
from dotwise.split.hopper.storing import prefetch_shifts, store_in_parts
from dotwise.split.output import Output, find_tile, open_tile
from dotwise.split.pieces import shift_for, unscale
from dotwise.split.statistics import STATISTICS_FIELDS

SIDE = gl.constexpr(2 * BLOCK_ROWS.value)
# These are the register budgets per thread of a consumer warpgroup and of the producer warp.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(240), gl.constexpr(24)


class Shared(NamedTuple):
    """The kernel's shared memory. The last three fields exist only if B is split here."""

    a: Any
    pieces: Any
    """The ring of B's pieces. A stage holds those of one part."""
    b: Any
    rescales: Any
    """For each stage of pieces, the factors that bring the columns' earlier sums to its scale."""
    shifts: Any
    """The columns' latest shifts. Tiles take turns at two slots, since one consumer may be a tile ahead."""


@gluon.constexpr_function
def count_parts(columns: int) -> int:
    """Return into how many parts, of at most `SIDE` columns each, a tile falls."""
    return -(-columns // SIDE.value)


@gluon.jit
def produce_tiles(
    sources: gl.tuple,
    shared: Shared,
    a_view: View,
    b_view: View,
    regions: gl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    tiles: gl.tensor,
    BOTH: gl.constexpr,
    TILE_N: gl.constexpr,
    SCHEME: gl.constexpr,
) -> None:
    """Run the producer warp. It loads A's values by TMA, and B's pieces, or with `BOTH` B's values."""
    ring = shared.pieces
    PARTS: gl.constexpr = count_parts(TILE_N)
    PIECES: gl.constexpr = SCHEME.pieces_of_b
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, SIDE, TILE_N)
        whole, start = matrix // extent.batch[1], matrix % extent.batch[1] * extent.slice_k
        b_offset = row_offset(regions[1], extent, matrix, column)
        for k in range(0, slice_depth(extent, matrix), ring.blocks.shape[2]):
            if BOTH:
                fetch_blocks(sources[1], shared.b, count, whole, column, start + k, b_view.across)
            fetch_blocks(sources[0], shared.a, count, whole, row, start + k, a_view.across)
            if not BOTH:
                for part in gl.static_range(PARTS):
                    stage = wait_until_empty(ring, count * PARTS + part)
                    full, offset = ring.full.index(stage), b_offset + part * SIDE
                    mbarrier.expect(full, PIECES * sources[1].block_type.nbytes)
                    fetch_pieces(
                        sources[1],
                        space,
                        offset,
                        k,
                        ring.blocks,
                        stage * (SCHEME.pieces // PIECES),
                        full,
                        PIECES,
                    )
            count += 1


@gluon.jit
def share_pieces(
    shared: Shared, count: gl.tensor, turn: gl.tensor, split: gl.tuple, GROUP: gl.constexpr
) -> None:
    """Store one consumer's half of the pieces of B's block, for both consumers to use."""
    pieces, rescale, seen = split
    stage = wait_until_empty(shared.pieces, count)
    for piece in gl.static_range(len(pieces)):
        shared.pieces.blocks.index(stage * len(pieces) + piece).slice(GROUP * BLOCK_ROWS, BLOCK_ROWS).store(
            pieces[piece]
        )
    shared.rescales.index(stage).slice(GROUP * BLOCK_ROWS, BLOCK_ROWS).store(rescale)
    shared.shifts.index(turn).slice(GROUP * BLOCK_ROWS, BLOCK_ROWS).store(
        shift_for(magnitude_bits(seen.running.amax))
    )
    hopper.fence_async_shared()
    mbarrier.arrive(shared.pieces.full.index(stage))


@gluon.jit
def start_product(
    x: gl.base_value,
    ring: Ring,
    slot: gl.tensor,
    block: gl.base_value,
    WIDTH: gl.constexpr,
    USE_ACC: gl.constexpr,
) -> gl.base_value:
    """Start the asynchronous product of a piece of A with B's piece in that slot."""
    y = ring.blocks.index(slot)
    if WIDTH < SIDE:
        y = y.slice(0, WIDTH)
    return hopper.warpgroup_mma(x, y.permute((1, 0)), block, use_acc=USE_ACC, is_async=True)


@gluon.jit
def add_block(
    total: gl.tensor,
    x: gl.tuple,
    rescale: gl.tensor,
    shared: Shared,
    count: gl.tensor,
    BOTH: gl.constexpr,
    SCHEME: gl.constexpr,
) -> gl.tensor:
    """Add a block's products to the sums of one part."""
    ring = shared.pieces
    WIDTH: gl.constexpr = total.shape[1]
    SUMS: gl.constexpr = sums_layout(WIDTH)
    if WIDTH < SIDE:
        x = as_operands(x, SUMS)
    stage = wait_until_full(ring, count)
    if BOTH:
        # A warp's loads from shared memory queue behind its products, so this one comes first.
        total *= shared.rescales.index(stage).load(gl.SliceLayout(0, SUMS))[None, :]
    block, high = gl.zeros([BLOCK_ROWS, WIDTH], gl.float32, SUMS), x[0]
    if len(SCHEME.corrections) > 0:
        running = hopper.warpgroup_mma_init(block)
        for each in gl.static_range(len(SCHEME.corrections)):
            slot = stage * len(x) + SCHEME.corrections[each][1]
            running = start_product(x[SCHEME.corrections[each][0]], ring, slot, running, WIDTH, each > 0)
        low = x[SCHEME.corrections[0][0]]
        block, high, _ = hopper.warpgroup_mma_wait(0, deps=[running, x[0], low])
        block *= 1 / SCHEME.low_piece_scale
    running = start_product(high, ring, stage * len(x), block, WIDTH, len(SCHEME.corrections) > 0)
    block, high = hopper.warpgroup_mma_wait(0, deps=[running, high])
    mbarrier.arrive(ring.empty.index(stage))
    return gl.fma(total, gl.convert_layout(rescale, gl.SliceLayout(1, SUMS))[:, None], block)


@gluon.jit
def load_part_shifts(
    statistics: gl.tensor,
    region: Region,
    extent: Extent,
    out: Output,
    matrix: gl.tensor,
    column: gl.tensor,
    TILE_N: gl.constexpr,
) -> gl.tuple:
    """Load the shifts of a tile's columns, as one tensor for each part of the tile."""
    statistics += row_offset(region, extent, matrix, column) * STATISTICS_FIELDS
    shifts = (prefetch_shifts(statistics, out.columns - column, SIDE),)
    if TILE_N > SIDE:
        left = out.columns - column - SIDE
        shifts = shifts + (prefetch_shifts(statistics + SIDE * STATISTICS_FIELDS, left, TILE_N - SIDE),)
    return shifts


@gluon.jit
def unscale_part(total: gl.tensor, a_shift: gl.tensor, b_shift: gl.tensor) -> gl.tensor:
    """Undo the scales of a part's rows and columns, whose exponents are these shifts."""
    a_shift = gl.convert_layout(a_shift, gl.SliceLayout(1, total.type.layout))
    b_shift = gl.convert_layout(b_shift, gl.SliceLayout(0, total.type.layout))
    return unscale(total, a_shift[:, None], b_shift[None, :])


@gluon.jit
def consume_tiles(
    GROUP: gl.constexpr,
    buffers: gl.tuple,
    shared: Shared,
    a_view: View,
    b_view: View,
    out: Output,
    SCHEME: gl.constexpr,
    BOTH: gl.constexpr,
    TILE_N: gl.constexpr,
    A_IN_SMEM: gl.constexpr,
    STORED: gl.constexpr,
) -> None:
    """Run one consumer warpgroup, which splits its rows of A, sums their products and stores them.

    The first tile of each row records that row's statistics, for the guard.
    """
    a, b, c, epilogue, records, regions, extent, tiles = buffers
    TILE_K: gl.constexpr = shared.pieces.blocks.shape[2]
    PARTS: gl.constexpr = count_parts(TILE_N)
    count, turn = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, SIDE, TILE_N)
        if PARTS == 1 and not BOTH:
            b_shifts = load_part_shifts(records[0], regions[1], extent, out, matrix, column, TILE_N)
        totals = (gl.zeros([BLOCK_ROWS, SIDE], gl.float32, sums_layout(SIDE)),)
        if PARTS > 1:
            totals = totals + (gl.zeros([BLOCK_ROWS, TILE_N - SIDE], gl.float32, sums_layout(TILE_N - SIDE)),)
        a_seen, b_seen = start_statistics(), start_statistics()
        for k in range(0, slice_depth(extent, matrix), TILE_K):
            if BOTH:
                split = split_block(
                    shared.b, count, k, b_seen, row == 0, GROUP, b_view.across, SCHEME, RELEASE=True
                )
                share_pieces(shared, count, turn, split, GROUP)
                b_seen = split[2]
            x, rescale, a_seen = split_block(
                shared.a, count, k, a_seen, column == 0, GROUP, a_view.across, SCHEME, not A_IN_SMEM
            )
            if A_IN_SMEM:
                x = (store_piece_in_smem(shared.a, count, x[0], GROUP), x[1])
            added = ()
            for part in gl.static_range(PARTS):
                added = added + (
                    add_block(totals[part], x, rescale, shared, count * PARTS + part, BOTH, SCHEME),
                )
            totals = added
            if A_IN_SMEM:
                release(shared.a, count)
            count += 1

        if BOTH:
            b_shifts = (shared.shifts.index(turn).load(gl.SliceLayout(0, sums_layout(SIDE))),)
        elif PARTS > 1:
            # No register is left to hold these shifts while the tile is computed.
            b_shifts = load_part_shifts(records[0], regions[1], extent, out, matrix, column, TILE_N)
        a_shift, first = shift_for(magnitude_bits(a_seen.running.amax)), row + GROUP * BLOCK_ROWS
        for part in gl.static_range(PARTS):
            products = unshuffle(unscale_part(totals[part], a_shift, b_shifts[part]))
            if BOTH:
                products = unshuffle(products.permute((1, 0))).permute((1, 0))
            store_in_parts(
                open_tile(c, epilogue, out, matrix, first, column + part * SIDE), out, products, STORED
            )

        if column == 0:
            offset = row_offset(regions[0], extent, matrix, first)
            record_rows(a_seen, open_panel(a, a_view, extent, matrix, first), records, offset, TILE_K, SCHEME)
        if BOTH:
            first = column + GROUP * BLOCK_ROWS
            if row == 0:
                offset = row_offset(regions[1], extent, matrix, first)
                record_rows(
                    b_seen, open_panel(b, b_view, extent, matrix, first), records, offset, TILE_K, SCHEME
                )
        turn ^= 1


@gluon.jit(launch_metadata=describe_product)
def dotwise_streamed_specialised(
    a: gl.tensor,
    b: gl.tensor,
    c: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    a_source: gl.tensor,
    b_source: gl.tensor,
    statistics: gl.tensor,
    flags: gl.tensor,
    epoch: gl.tensor,
    a_view: View,
    b_view: View,
    regions: gl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    tiles: gl.tensor,
    SCHEME: gl.constexpr,
    TILE_K: gl.constexpr,
    STAGES: gl.constexpr,
    BOTH: gl.constexpr,
    TILE_N: gl.constexpr,
    A_IN_SMEM: gl.constexpr,
    STORED: gl.constexpr,
) -> None:
    """Multiply by the descriptors of A, and of B or its pieces.

    With `A_IN_SMEM`, the tensor cores read A's first piece from shared memory instead of registers.
    """
    TURNS: gl.constexpr = STAGES * count_parts(TILE_N)
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([SIDE, TILE_K], gl.float16)
    blocks = gl.allocate_shared_memory(gl.float16, [TURNS * len(SCHEME.roundings), SIDE, TILE_K], LAYOUT)
    a_ring, pieces = open_blocks(a_source, STAGES), open_ring(blocks, TURNS, PRODUCERS=1 + BOTH, CONSUMERS=2)
    if BOTH:
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        rescales = gl.allocate_shared_memory(gl.float32, [STAGES, SIDE], PLAIN)
        shifts = gl.allocate_shared_memory(gl.int32, [2, SIDE], PLAIN)
        shared = Shared(a_ring, pieces, open_blocks(b_source, STAGES), rescales, shifts)
    else:
        shared = Shared(a_ring, pieces, (), (), ())
    grid_dependency_wait()
    buffers = (a, b, c, (bias, alpha, beta), (statistics, flags, epoch), regions, extent, tiles)
    gl.warp_specialize(
        [
            (
                consume_tiles,
                (0, buffers, shared, a_view, b_view, out, SCHEME, BOTH, TILE_N, A_IN_SMEM, STORED),
            ),
            (
                consume_tiles,
                (1, buffers, shared, a_view, b_view, out, SCHEME, BOTH, TILE_N, A_IN_SMEM, STORED),
            ),
            (
                produce_tiles,
                (
                    (a_source, b_source),
                    shared,
                    a_view,
                    b_view,
                    regions,
                    extent,
                    space,
                    out,
                    tiles,
                    BOTH,
                    TILE_N,
                    SCHEME,
                ),
            ),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
