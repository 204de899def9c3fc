"""The presplit product for Hopper, in Gluon: one warp fetches pieces while eight multiply them.

A program stays on its processor and takes tile after tile, so the next tile's pieces arrive while this one's
result is stored. The arithmetic is that of `presplit`, bit for bit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import Extent, Workspace, row_offset, slice_depth, wait_for_earlier_launch
from dotwise.split.hopper.rings import (
    Ring,
    fetch_pieces,
    find_stage,
    open_ring,
    wait_until_free,
    wait_until_full,
)
from dotwise.split.hopper.storing import PART, in_parts, prefetch_shifts, store_in_parts, store_part
from dotwise.split.output import Output, find_tile, open_tile
from dotwise.split.pieces import unscale
from dotwise.split.scouts import is_hopeless
from dotwise.split.statistics import FIELDS, PLACES, load_shifts

FETCHER_REGISTERS = gl.constexpr(40)


@gluon.jit
def fetch_tiles(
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
            stage = wait_until_free(ring, count)
            full = ring.full.index(stage)
            mbarrier.expect(full, PIECES * (pieces[0].block_type.nbytes + pieces[1].block_type.nbytes))
            fetch_pieces(pieces[0], space, a_offset, k, a, stage, full, PIECES)
            fetch_pieces(pieces[1], space, b_offset, k, b, stage, full, PIECES)
            count += 1


@gluon.jit
def multiply_tiles(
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
    PENDING: gl.constexpr = max(len(SCHEME.corrections), 1)
    ROWS: gl.constexpr = a.shape[1]
    COLUMNS: gl.constexpr = b.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16])
    # A wide tile is unscaled as it is stored. In the unit's layout its shifts would overflow the registers.
    LATE: gl.constexpr = COLUMNS > ROWS
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, ROWS, COLUMNS)
        a_statistics = statistics + row_offset(regions[0], extent, matrix, row) * FIELDS
        b_statistics = statistics + row_offset(regions[1], extent, matrix, column) * FIELDS
        if LATE:
            a_shift = load_shifts(a_statistics, out.rows - row, gl.arange(0, ROWS, gl.SliceLayout(1, STORED)))
            b_shifts = ()
            for part in gl.static_range(COLUMNS // PART):
                columns = gl.arange(part * PART, (part + 1) * PART, gl.SliceLayout(0, STORED))
                b_shifts = b_shifts + (load_shifts(b_statistics, out.columns - column, columns),)
        else:
            a_shift = load_shifts(a_statistics, out.rows - row, gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))
            b_shift = prefetch_shifts(b_statistics, out.columns - column, COLUMNS)
        total = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
        block = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
        # What stays in the unit for all of K: the corrections, or the one product of a scheme that has none.
        staying = hopper.warpgroup_mma_init(gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT))
        for k in range(0, slice_depth(extent, matrix), a.shape[2]):
            slot = wait_until_full(ring, count) * len(SCHEME.roundings)
            if SCHEME.steps is None:
                staying = start_product(ring, slot, slot, staying, True)
                staying = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(PENDING, deps=[staying]))
            else:
                main = start_product(ring, slot, slot, block, False)
                for each in gl.static_range(PENDING):
                    a_slot, b_slot = slot + SCHEME.corrections[each][0], slot + SCHEME.corrections[each][1]
                    staying = start_product(ring, a_slot, b_slot, staying, True)
                block = hopper.warpgroup_mma_wait(PENDING, deps=[main])
            # Only this stage's products are still running, so the one before it is done with.
            mbarrier.arrive(ring.free.index(find_stage(ring, count - 1)[0]), pred=k > 0)
            if SCHEME.steps is not None:
                total += block
            count += 1

        if not LATE:
            b_spread = gl.convert_layout(b_shift, gl.SliceLayout(0, LAYOUT))
        stayed = hopper.warpgroup_mma_wait(0, deps=[staying])
        mbarrier.arrive(ring.free.index(find_stage(ring, count - 1)[0]))
        total = stayed if SCHEME.steps is None else total + stayed * (1 / SCHEME.lift)
        out_tile = open_tile(c, epilogue, out, matrix, row, column)
        if LATE:
            parts = in_parts(total)
            for part in gl.static_range(len(parts)):
                products = unscale(
                    gl.convert_layout(parts[part], STORED), a_shift[:, None], b_shifts[part][None, :]
                )
                store_part(out_tile, out, products, part * PART, STORED)
        elif out.mirrored:
            # The unit's own layout suits a tile and its image alike.
            store_part(out_tile, out, unscale(total, a_shift[:, None], b_spread[None, :]), 0, LAYOUT)
        else:
            store_in_parts(out_tile, out, unscale(total, a_shift[:, None], b_spread[None, :]), STORED)


@gluon.jit
def start_product(
    ring: Ring,
    a_slot: gl.tensor,
    b_slot: gl.tensor,
    total: gl.tensor,
    ONTO: gl.constexpr,
) -> gl.tensor:
    b = ring.blocks[1].index(b_slot).permute((1, 0))
    return hopper.warpgroup_mma(ring.blocks[0].index(a_slot), b, total, use_acc=ONTO, is_async=True)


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
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    STAGES: gl.constexpr,
    SCOUTED: gl.constexpr,
    STORED: gl.constexpr,
) -> None:
    SLOTS: gl.constexpr = STAGES * len(SCHEME.roundings)
    a = gl.allocate_shared_memory(gl.float16, [SLOTS, ROWS, DEPTH], a_pieces.layout)
    b = gl.allocate_shared_memory(gl.float16, [SLOTS, COLUMNS, DEPTH], b_pieces.layout)
    ring = open_ring((a, b), STAGES, 1, 1)
    wait_for_earlier_launch()
    if SCOUTED:
        places = gl.arange(0, PLACES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        if is_hopeless(flags, places):
            return
    gl.warp_specialize(
        [
            (
                multiply_tiles,
                (c, (bias, alpha, beta), statistics, ring, regions, extent, out, tiles, SCHEME, STORED),
            ),
            (fetch_tiles, ((a_pieces, b_pieces), ring, regions, extent, space, out, tiles)),
        ],
        [1],
        [FETCHER_REGISTERS],
    )
