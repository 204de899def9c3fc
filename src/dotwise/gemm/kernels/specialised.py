"""The presplit product for Hopper, in Gluon: one warp fetches pieces while eight multiply them.

A program stays on its processor and takes tile after tile, so the next tile's pieces arrive while this one's
result is stored. The arithmetic is that of `presplit`, bit for bit.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from dotwise.gemm.kernels.addressing import (
    Extent,
    Output,
    Workspace,
    describe_product,
    find_tile,
    open_window,
    shelf_row,
    slice_depth,
    store_at,
    wait_for_earlier_launch,
)
from dotwise.gemm.kernels.notes import FIELDS, load_shifts
from dotwise.gemm.kernels.pieces import unscale
from dotwise.gemm.plan import Tile

REGISTERS = 168
"""For each thread of three groups of four warps. The fetching group hands most of its share to the others."""
FETCHER_REGISTERS = gl.constexpr(40)

start_loading = getattr(tma, "async_load", tma.async_copy_global_to_shared)


def shared_layout(tile: Tile) -> Any:
    return gl.NVMMASharedLayout.get_default_for([tile.rows, tile.depth], gl.float16)


class Ring(NamedTuple):
    """Stages of pieces in shared memory, each with a barrier for being full and one for being free."""

    a: Any
    b: Any
    full: Any
    free: Any


@gluon.jit
def fetch_tiles(
    pieces: gl.tuple,
    ring: Ring,
    shelves: gl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    tiles: gl.tensor,
) -> None:
    STAGES: gl.constexpr = ring.full.shape[0]
    PIECES: gl.constexpr = ring.a.shape[0] // STAGES
    ROWS: gl.constexpr = ring.a.shape[1]
    COLUMNS: gl.constexpr = ring.b.shape[1]
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, ROWS, COLUMNS)
        a_home = shelf_row(shelves[0], extent, matrix, row).to(gl.int32)
        b_home = shelf_row(shelves[1], extent, matrix, column).to(gl.int32)
        for k in range(0, slice_depth(extent, matrix), ring.a.shape[2]):
            stage = count % STAGES
            full = ring.full.index(stage)
            mbarrier.wait(ring.free.index(stage), (count // STAGES & 1) ^ 1)
            mbarrier.expect(full, PIECES * (pieces[0].block_type.nbytes + pieces[1].block_type.nbytes))
            for piece in gl.static_range(PIECES):
                first, slot = (space.rows * piece).to(gl.int32), stage * PIECES + piece
                start_loading(pieces[0], [first + a_home, k], full, ring.a.index(slot))
                start_loading(pieces[1], [first + b_home, k], full, ring.b.index(slot))
            count += 1


@gluon.jit
def multiply_tiles(
    c: gl.tensor,
    epilogue: gl.tuple,
    notes: gl.tensor,
    ring: Ring,
    shelves: gl.tuple,
    extent: Extent,
    out: Output,
    tiles: gl.tensor,
    SCHEME: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.full.shape[0]
    PIECES: gl.constexpr = ring.a.shape[0] // STAGES
    PENDING: gl.constexpr = max(len(SCHEME.corrections), 1)
    ROWS: gl.constexpr = ring.a.shape[1]
    COLUMNS: gl.constexpr = ring.b.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16])
    # A warp stores along one row, so that it fills whole sectors even where rows are not aligned. The unit's
    # own layout suits a mirror image better.
    ALONG_ROWS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    STORED: gl.constexpr = LAYOUT if out.mirrored else ALONG_ROWS
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column = find_tile(tile, out, ROWS, COLUMNS)
        total = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
        block = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
        # What stays in the unit for all of K: the corrections, or the one product of a scheme that has none.
        staying = hopper.warpgroup_mma_init(gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT))
        for k in range(0, slice_depth(extent, matrix), ring.a.shape[2]):
            slot = count % STAGES * PIECES
            mbarrier.wait(ring.full.index(count % STAGES), count // STAGES & 1)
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
            mbarrier.arrive(ring.free.index((count + STAGES - 1) % STAGES), pred=k > 0)
            if SCHEME.steps is not None:
                total += block
            count += 1

        window = open_window(c, epilogue, out, matrix, row, column)
        rows = gl.arange(0, ROWS, gl.SliceLayout(1, STORED))[:, None]
        columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, STORED))[None, :]
        a_shift = load_shifts(notes + shelf_row(shelves[0], extent, matrix, row) * FIELDS, window.rows, rows)
        b_notes = notes + shelf_row(shelves[1], extent, matrix, column) * FIELDS
        b_shift = load_shifts(b_notes, window.columns, columns)
        stayed = hopper.warpgroup_mma_wait(0, deps=[staying])
        mbarrier.arrive(ring.free.index((count + STAGES - 1) % STAGES))
        total = stayed if SCHEME.steps is None else total + stayed * (1 / SCHEME.lift)
        store_at(
            window, out, rows, columns, unscale(gl.convert_layout(total, STORED), a_shift, b_shift), True
        )


@gluon.jit
def start_product(
    ring: Ring,
    a_slot: gl.tensor,
    b_slot: gl.tensor,
    total: gl.tensor,
    ONTO: gl.constexpr,
) -> gl.tensor:
    b = ring.b.index(b_slot).permute((1, 0))
    return hopper.warpgroup_mma(ring.a.index(a_slot), b, total, use_acc=ONTO, is_async=True)


@gluon.jit(launch_metadata=describe_product)
def dotwise_specialised(
    c: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    a_pieces: gl.tensor,
    b_pieces: gl.tensor,
    notes: gl.tensor,
    shelves: gl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    tiles: gl.tensor,
    SCHEME: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    SLOTS: gl.constexpr = STAGES * len(SCHEME.roundings)
    ring = Ring(
        gl.allocate_shared_memory(gl.float16, [SLOTS, ROWS, DEPTH], a_pieces.layout),
        gl.allocate_shared_memory(gl.float16, [SLOTS, COLUMNS, DEPTH], b_pieces.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), count=1)
        mbarrier.init(ring.free.index(stage), count=1)
    wait_for_earlier_launch()
    gl.warp_specialize(
        [
            (
                multiply_tiles,
                (c, (bias, alpha, beta), notes, ring, shelves, extent, out, tiles, SCHEME),
            ),
            (fetch_tiles, ((a_pieces, b_pieces), ring, shelves, extent, space, out, tiles)),
        ],
        [1],
        [FETCHER_REGISTERS],
    )
