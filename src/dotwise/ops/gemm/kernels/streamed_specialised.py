"""The streamed product for Hopper, in Gluon. It can split B as it reads it too, and then needs no split pass.

One warp fetches. Two groups of four take half of a tile's rows each. They are not kept in step, so one splits
or stores while the other uses the matrix unit. With B split beforehand, the bits are those of `streamed`,
and a tile may be several parts wide, which all use one split of A's block.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import (
    Extent,
    View,
    Workspace,
    open_panel,
    row_offset,
    slice_depth,
    wait_for_earlier_launch,
)
from dotwise.split.hopper.blocks import (
    ROWS,
    fetch_blocks,
    open_blocks,
    park_piece,
    record_rows,
    split_block,
    start_statistics,
    sums_layout,
    unshuffle,
)
from dotwise.split.hopper.rings import (
    Ring,
    barrier,
    find_stage,
    fetch_pieces,
    open_ring,
    wait_until_free,
    wait_until_full,
)
from dotwise.split.hopper.storing import prefetch_shifts, store_in_parts
from dotwise.split.output import Output, find_tile, open_tile
from dotwise.split.pieces import magnitude_bits, shift_for, unscale
from dotwise.split.statistics import FIELDS

SIDE = gl.constexpr(2 * ROWS.value)
GROUP_REGISTERS, FETCHER_REGISTERS = gl.constexpr(240), gl.constexpr(24)


class Shared(NamedTuple):
    """What lies in shared memory. The last three are there only if B is split here."""

    a: Any
    pieces: Any
    """B's. A stage holds one part's."""
    b: Any
    drops: Any
    """For each stage of pieces, the factors that bring the columns' earlier sums to its scale."""
    shifts: Any
    """The columns' latest. Tiles take turns at two, since one group may be a tile ahead."""


@gluon.jit
def fetch_tiles(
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
    PARTS: gl.constexpr,
) -> None:
    ring = shared.pieces
    PIECES: gl.constexpr = ring.blocks.shape[0] // ring.full.shape[0]
    WIDTH: gl.constexpr = ring.blocks.shape[1]
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, SIDE, PARTS * WIDTH)
        whole, start = matrix // extent.batch[1], matrix % extent.batch[1] * extent.slice_k
        b_offset = row_offset(regions[1], extent, matrix, column)
        for k in range(0, slice_depth(extent, matrix), ring.blocks.shape[2]):
            if BOTH:
                fetch_blocks(sources[1], shared.b, count, whole, column, start + k, b_view.across)
            fetch_blocks(sources[0], shared.a, count, whole, row, start + k, a_view.across)
            if not BOTH:
                for part in gl.static_range(PARTS):
                    stage = wait_until_free(ring, count * PARTS + part)
                    full, offset = ring.full.index(stage), b_offset + part * WIDTH
                    mbarrier.expect(full, PIECES * sources[1].block_type.nbytes)
                    fetch_pieces(sources[1], space, offset, k, ring.blocks, stage, full, PIECES)
            count += 1


@gluon.jit
def share_pieces(
    shared: Shared, count: gl.tensor, turn: gl.tensor, split: gl.tuple, GROUP: gl.constexpr
) -> None:
    """A group's half of B's block, for both groups."""
    pieces, drop, seen = split
    stage = wait_until_free(shared.pieces, count)
    for piece in gl.static_range(len(pieces)):
        shared.pieces.blocks.index(stage * len(pieces) + piece).slice(GROUP * ROWS, ROWS).store(pieces[piece])
    shared.drops.index(stage).slice(GROUP * ROWS, ROWS).store(drop)
    shared.shifts.index(turn).slice(GROUP * ROWS, ROWS).store(shift_for(magnitude_bits(seen.running.top)))
    hopper.fence_async_shared()
    mbarrier.arrive(shared.pieces.full.index(stage))


@gluon.jit
def start_product(
    x: gl.tensor, ring: Ring, slot: gl.tensor, block: gl.base_value, ONTO: gl.constexpr
) -> gl.base_value:
    return hopper.warpgroup_mma(
        x, ring.blocks.index(slot).permute((1, 0)), block, use_acc=ONTO, is_async=True
    )


@gluon.jit
def add_block(
    totals: gl.tuple,
    x: gl.tuple,
    drop: gl.tensor,
    shared: Shared,
    turn: gl.tensor,
    BOTH: gl.constexpr,
    SCHEME: gl.constexpr,
) -> gl.tuple:
    """To the sums of one part, or of two whose products hide each other's waits."""
    ring = shared.pieces
    COUNT: gl.constexpr = len(totals)
    CORRECTIONS: gl.constexpr = len(SCHEME.corrections)
    LAYOUT: gl.constexpr = totals[0].type.layout
    stages, running, mains, added = (), (), (), ()
    for part in gl.static_range(COUNT):
        stage = wait_until_full(ring, turn + part)
        if BOTH:
            # A warp's loads from shared memory queue behind its products, so this one comes first.
            totals = (totals[0] * shared.drops.index(stage).load(gl.SliceLayout(0, LAYOUT))[None, :],)
        block = hopper.warpgroup_mma_init(gl.zeros(totals[0].shape, gl.float32, LAYOUT))
        for each in gl.static_range(CORRECTIONS):
            slot = stage * len(x) + SCHEME.corrections[each][1]
            block = start_product(x[SCHEME.corrections[each][0]], ring, slot, block, each > 0)
        stages, running = stages + (stage,), running + (block,)
    for part in gl.static_range(COUNT):
        block = running[part]
        if CORRECTIONS > 0:
            block = hopper.warpgroup_mma_wait((COUNT - 1 - part) * CORRECTIONS + part, deps=(block,) + x)[0]
            block *= 1 / SCHEME.lift
        mains = mains + (start_product(x[0], ring, stages[part] * len(x), block, CORRECTIONS > 0),)
    factor = gl.convert_layout(drop, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    for part in gl.static_range(COUNT):
        block = hopper.warpgroup_mma_wait(COUNT - 1 - part, deps=(mains[part], x[0]))[0]
        mbarrier.arrive(ring.free.index(stages[part]))
        added = added + (gl.fma(totals[part], factor, block),)
    return added


@gluon.jit
def load_part_shifts(
    statistics: gl.tensor,
    regions: gl.tuple,
    extent: Extent,
    out: Output,
    matrix: gl.tensor,
    column: gl.tensor,
    PARTS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tuple:
    shifts = ()
    for part in gl.static_range(PARTS):
        first = column + part * WIDTH
        start = statistics + row_offset(regions[1], extent, matrix, first) * FIELDS
        shifts = shifts + (prefetch_shifts(start, out.columns - first, WIDTH),)
    return shifts


@gluon.jit
def multiply_tiles(
    GROUP: gl.constexpr,
    buffers: gl.tuple,
    shared: Shared,
    a_view: View,
    b_view: View,
    out: Output,
    SCHEME: gl.constexpr,
    BOTH: gl.constexpr,
    PARTS: gl.constexpr,
    PARKED: gl.constexpr,
    STORED: gl.constexpr,
) -> None:
    a, b, c, epilogue, records, regions, extent, tiles = buffers
    DEPTH: gl.constexpr = shared.pieces.blocks.shape[2]
    WIDTH: gl.constexpr = shared.pieces.blocks.shape[1]
    LAYOUT: gl.constexpr = sums_layout(WIDTH)
    TOGETHER: gl.constexpr = SIDE // WIDTH
    count, turn = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, SIDE, PARTS * WIDTH)
        if PARTS == 1 and not BOTH:
            b_shifts = load_part_shifts(records[0], regions, extent, out, matrix, column, PARTS, WIDTH)
        totals = ()
        for _ in gl.static_range(PARTS):
            totals = totals + (gl.zeros([ROWS, WIDTH], gl.float32, LAYOUT),)
        a_seen, b_seen = start_statistics(), start_statistics()
        for k in range(0, slice_depth(extent, matrix), DEPTH):
            if BOTH:
                split = split_block(shared.b, count, k, b_seen, row == 0, GROUP, b_view.across, SCHEME, True)
                share_pieces(shared, count, turn, split, GROUP)
                b_seen = split[2]
            x, drop, a_seen = split_block(
                shared.a, count, k, a_seen, column == 0, GROUP, a_view.across, SCHEME, PARKED == 0
            )
            pieces, added = (), ()
            for piece in gl.static_range(len(x)):
                if piece < PARKED:
                    pieces = pieces + (park_piece(shared.a, count, x[piece], piece, GROUP),)
                else:
                    pieces = pieces + (gl.convert_layout(x[piece], gl.DotOperandLayout(0, LAYOUT, 2), True),)
            if PARKED > 0:
                hopper.fence_async_shared()
                barrier()
            for part in gl.static_range(0, PARTS, TOGETHER):
                some = totals[part : part + TOGETHER]
                added = added + add_block(some, pieces, drop, shared, count * PARTS + part, BOTH, SCHEME)
            totals = added
            if PARKED > 0:
                mbarrier.arrive(shared.a.free.index(find_stage(shared.a, count)[0]))
            count += 1

        if BOTH:
            b_shifts = (shared.shifts.index(turn).load(gl.SliceLayout(0, LAYOUT)),)
        elif PARTS > 1:
            # No register is left to hold them while the tile is computed.
            b_shifts = load_part_shifts(records[0], regions, extent, out, matrix, column, PARTS, WIDTH)
        a_shift = gl.convert_layout(shift_for(magnitude_bits(a_seen.running.top)), gl.SliceLayout(1, LAYOUT))
        first = row + GROUP * ROWS
        for part in gl.static_range(PARTS):
            b_shift = gl.convert_layout(b_shifts[part], gl.SliceLayout(0, LAYOUT))
            products = unshuffle(unscale(totals[part], a_shift[:, None], b_shift[None, :]))
            if BOTH:
                products = unshuffle(products.permute((1, 0))).permute((1, 0))
            out_tile = open_tile(c, epilogue, out, matrix, first, column + part * WIDTH)
            store_in_parts(out_tile, out, products, STORED)

        if column == 0:
            offset = row_offset(regions[0], extent, matrix, first)
            record_rows(a_seen, open_panel(a, a_view, extent, matrix, first), records, offset, DEPTH, SCHEME)
        if BOTH:
            first = column + GROUP * ROWS
            if row == 0:
                offset = row_offset(regions[1], extent, matrix, first)
                record_rows(
                    b_seen, open_panel(b, b_view, extent, matrix, first), records, offset, DEPTH, SCHEME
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
    DEPTH: gl.constexpr,
    STAGES: gl.constexpr,
    BOTH: gl.constexpr,
    PARTS: gl.constexpr,
    WIDTH: gl.constexpr,
    PARKED: gl.constexpr,
    STORED: gl.constexpr,
) -> None:
    """The sources are descriptors: of A, and of B or its pieces."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([WIDTH, DEPTH], gl.float16)
    SLOTS: gl.constexpr = STAGES * PARTS * len(SCHEME.roundings)
    blocks = gl.allocate_shared_memory(gl.float16, [SLOTS, WIDTH, DEPTH], LAYOUT)
    a_ring, pieces = open_blocks(a_source, STAGES), open_ring(blocks, STAGES * PARTS, 1 + BOTH, 2)
    if BOTH:
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        drops = gl.allocate_shared_memory(gl.float32, [STAGES, SIDE], PLAIN)
        shifts = gl.allocate_shared_memory(gl.int32, [2, SIDE], PLAIN)
        shared = Shared(a_ring, pieces, open_blocks(b_source, STAGES), drops, shifts)
    else:
        shared = Shared(a_ring, pieces, (), (), ())
    wait_for_earlier_launch()
    buffers = (a, b, c, (bias, alpha, beta), (statistics, flags, epoch), regions, extent, tiles)
    gl.warp_specialize(
        [
            (multiply_tiles, (0, buffers, shared, a_view, b_view, out, SCHEME, BOTH, PARTS, PARKED, STORED)),
            (multiply_tiles, (1, buffers, shared, a_view, b_view, out, SCHEME, BOTH, PARTS, PARKED, STORED)),
            (
                fetch_tiles,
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
                    PARTS,
                ),
            ),
        ],
        [4, 1],
        [GROUP_REGISTERS, FETCHER_REGISTERS],
    )
