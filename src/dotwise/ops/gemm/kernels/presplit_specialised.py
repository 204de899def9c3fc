"""The presplit product for Hopper, in Gluon: a producer warp loads pieces by TMA, and eight warps multiply.

The kernel is persistent, so the next tile's pieces arrive while this tile's result is stored. The arithmetic
is that of `presplit`, bit for bit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import Extent, Workspace, grid_dependency_wait, row_offset, slice_depth
from dotwise.split.hopper.mainloop import PRODUCER_REGISTERS, consume_stage
from dotwise.split.hopper.rings import (
    Ring,
    fetch_pieces,
    find_stage,
    open_ring,
    wait_until_empty,
)
from dotwise.split.hopper.storing import PART, in_parts, prefetch_shifts, store_in_parts, store_part
from dotwise.split.output import Output, find_tile, open_tile
from dotwise.split.pieces import unscale
from dotwise.split.sampling import most_samples_fail
from dotwise.split.statistics import FIELDS, PLACES, load_shifts


@gluon.jit
def produce_tiles(
    pieces: gl.tuple,
    ring: Ring,
    regions: gl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    tiles: gl.tensor,
) -> None:
    a, b = ring.blocks
    PIECES: gl.constexpr = a.shape[0] // ring.full.shape[0]
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, a.shape[1], b.shape[1])
        a_offset = row_offset(regions[0], extent, matrix, row)
        b_offset = row_offset(regions[1], extent, matrix, column)
        for k in range(0, slice_depth(extent, matrix), a.shape[2]):
            stage = wait_until_empty(ring, count)
            full = ring.full.index(stage)
            mbarrier.expect(full, PIECES * (pieces[0].block_type.nbytes + pieces[1].block_type.nbytes))
            fetch_pieces(pieces[0], space, a_offset, k, a, stage, full, PIECES)
            fetch_pieces(pieces[1], space, b_offset, k, b, stage, full, PIECES)
            count += 1


@gluon.jit
def consume_tiles(
    c: gl.tensor,
    epilogue: gl.tuple,
    statistics: gl.tensor,
    ring: Ring,
    regions: gl.tuple,
    extent: Extent,
    out: Output,
    tiles: gl.tensor,
    SCHEME: gl.constexpr,
    STORED: gl.constexpr,
) -> None:
    a, b = ring.blocks
    TILE_M: gl.constexpr = a.shape[1]
    TILE_N: gl.constexpr = b.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TILE_N, 16])
    # A wide tile is unscaled as it is stored. In the accumulator's layout its shifts would overflow the
    # registers.
    LATE: gl.constexpr = TILE_N > TILE_M
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, TILE_M, TILE_N)
        a_statistics = statistics + row_offset(regions[0], extent, matrix, row) * FIELDS
        b_statistics = statistics + row_offset(regions[1], extent, matrix, column) * FIELDS
        if LATE:
            a_shift = load_shifts(
                a_statistics, out.rows - row, gl.arange(0, TILE_M, gl.SliceLayout(1, STORED))
            )
            b_shifts = ()
            for part in gl.static_range(TILE_N // PART):
                columns = gl.arange(part * PART, (part + 1) * PART, gl.SliceLayout(0, STORED))
                b_shifts = b_shifts + (load_shifts(b_statistics, out.columns - column, columns),)
        else:
            a_shift = load_shifts(
                a_statistics, out.rows - row, gl.arange(0, TILE_M, gl.SliceLayout(1, LAYOUT))
            )
            b_shift = prefetch_shifts(b_statistics, out.columns - column, TILE_N)
        total = gl.zeros([TILE_M, TILE_N], gl.float32, LAYOUT)
        block = gl.zeros([TILE_M, TILE_N], gl.float32, LAYOUT)
        accumulator = hopper.warpgroup_mma_init(gl.zeros([TILE_M, TILE_N], gl.float32, LAYOUT))
        for k in range(0, slice_depth(extent, matrix), a.shape[2]):
            total, block, accumulator = consume_stage(
                ring, count, k, 0, total, block, accumulator, SCHEME, False
            )
            count += 1

        if not LATE:
            b_spread = gl.convert_layout(b_shift, gl.SliceLayout(0, LAYOUT))
        accumulated = hopper.warpgroup_mma_wait(0, deps=[accumulator])
        mbarrier.arrive(ring.empty.index(find_stage(ring, count - 1)[0]))
        total = accumulated if SCHEME.steps is None else total + accumulated * (1 / SCHEME.lift)
        out_tile = open_tile(c, epilogue, out, matrix, row, column)
        if LATE:
            parts = in_parts(total)
            for part in gl.static_range(len(parts)):
                products = unscale(
                    gl.convert_layout(parts[part], STORED), a_shift[:, None], b_shifts[part][None, :]
                )
                store_part(out_tile, out, products, part * PART, STORED)
        elif out.mirrored:
            # The accumulator's own layout suits a tile and its mirror image alike.
            store_part(out_tile, out, unscale(total, a_shift[:, None], b_spread[None, :]), 0, LAYOUT)
        else:
            store_in_parts(out_tile, out, unscale(total, a_shift[:, None], b_spread[None, :]), STORED)


@gluon.jit(launch_metadata=describe_product)
def dotwise_presplit_specialised(
    c: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    a_pieces: gl.tensor,
    b_pieces: gl.tensor,
    statistics: gl.tensor,
    flags: gl.tensor,
    regions: gl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    tiles: gl.tensor,
    SCHEME: gl.constexpr,
    TILE_M: gl.constexpr,
    TILE_N: gl.constexpr,
    TILE_K: gl.constexpr,
    STAGES: gl.constexpr,
    SAMPLED: gl.constexpr,
    STORED: gl.constexpr,
) -> None:
    SLOTS: gl.constexpr = STAGES * len(SCHEME.roundings)
    a = gl.allocate_shared_memory(gl.float16, [SLOTS, TILE_M, TILE_K], a_pieces.layout)
    b = gl.allocate_shared_memory(gl.float16, [SLOTS, TILE_N, TILE_K], b_pieces.layout)
    ring = open_ring((a, b), STAGES, 1, 1)
    grid_dependency_wait()
    if SAMPLED:
        places = gl.arange(0, PLACES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        if most_samples_fail(flags, places):
            return
    gl.warp_specialize(
        [
            (
                consume_tiles,
                (c, (bias, alpha, beta), statistics, ring, regions, extent, out, tiles, SCHEME, STORED),
            ),
            (produce_tiles, ((a_pieces, b_pieces), ring, regions, extent, space, out, tiles)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )
