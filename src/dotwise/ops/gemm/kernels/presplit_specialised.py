"""The presplit product for Hopper, in Gluon: a producer warp loads pieces by TMA, and eight warps multiply.

The kernel is persistent, so the next tile's pieces arrive while this tile's result is stored. The arithmetic
is that of `presplit`, bit for bit. The producer fills a ring of stages in shared memory, and `count` is the
number of stages that have passed through it.

The split pass has left all pieces in one matrix, the `Workspace`, and four statistics for each row. Among
them is the shift, the exponent of the row's scale. It has flagged the rows whose low pieces are not all zero,
by storing the call's `epoch`. With `SAMPLED`, it has also tried the guard's test at a few places of the
result. If most fail, the kernel ends at once and leaves every tile to the guard.

An `Extent` holds the sizes that both operands share. `GROUPED` is "rows" or "k" if `ends` cuts that dimension
into groups, and is empty for a plain product. An `Output` holds the layout of the result, and `STORED` that
of a tile in registers as it is stored. A mirrored result has only one triangle computed. A tile's rows may
span two flags, so `is_either_up` tests a pair.

`regions` has each operand's place among the pieces and statistics. A tile's `Work` is its matrix, its first
row and column, the row at which its matrix ends, and the start and depth of its sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dotwise.ops.gemm.kernels.hopper_loops import (
    produce_blocks,
    sum_all_products,
    sum_main_products,
    sum_two_products,
)
from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import Extent, Workspace, grid_dependency_wait, row_offset
from dotwise.split.groups import find_piece_row, find_work
from dotwise.split.hopper.mainloop import PRODUCER_REGISTERS
from dotwise.split.hopper.rings import open_ring
from dotwise.split.hopper.storing import STORE_COLUMNS, in_parts, prefetch_shifts, store_in_parts, store_part
from dotwise.split.low_pieces import load_low_flags
from dotwise.split.output import Output, open_tile
from dotwise.split.pieces import unscale
from dotwise.split.sampling import most_samples_fail
from dotwise.split.statistics import SAMPLE_PLACES, STATISTICS_FIELDS, is_either_up, load_shifts


@gluon.jit
def start_tile(
    tile: gl.tensor, places: gl.tuple, ends: gl.tensor, out: Output, GROUPED: gl.constexpr
) -> gl.tuple:
    """Return a tile's `Work`, and the flags of A's low pieces and of B's."""
    ring, flag, regions, extent, _ = places
    work = find_work(tile, out, extent, ends, ring.blocks[0].shape[1], ring.blocks[1].shape[1], GROUPED)
    a_flags = load_low_flags(flag[0], row_offset(regions[0], extent, work.matrix, work.row))
    return work, a_flags, load_low_flags(flag[0], row_offset(regions[1], extent, work.matrix, work.column))


@gluon.jit
def produce_tiles(
    pieces: gl.tuple,
    places: gl.tuple,
    ends: gl.tensor,
    space: Workspace,
    out: Output,
    SCHEME: gl.constexpr,
    GROUPED: gl.constexpr,
) -> None:
    """Run the producer warp, which loads each tile's pieces by TMA and leaves out low pieces of zeros."""
    ring, flag, regions, extent, tiles = places
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        work, a_flags, b_flags = start_tile(tile, places, ends, out, GROUPED)
        a_row = find_piece_row(regions[0], extent, work.matrix, work.row, GROUPED)
        b_row = find_piece_row(regions[1], extent, work.matrix, work.column, GROUPED)
        if SCHEME.skips_zero_pieces:
            lows = is_either_up(a_flags, flag[1]), is_either_up(b_flags, flag[1])
        else:
            lows = gl.to_tensor(True), gl.to_tensor(True)
        count = produce_blocks(pieces, ring, count, space, work, (a_row, b_row), lows)


@gluon.jit
def consume_tiles(
    c: gl.tensor,
    epilogue: gl.tuple,
    statistics: gl.tensor,
    places: gl.tuple,
    ends: gl.tensor,
    out: Output,
    SCHEME: gl.constexpr,
    STORED: gl.constexpr,
    GROUPED: gl.constexpr,
) -> None:
    """Run the consumer, which sums each tile's products, undoes the scales and stores the tile."""
    ring, flag, regions, extent, tiles = places
    a, b = ring.blocks
    TILE_M: gl.constexpr = a.shape[1]
    TILE_N: gl.constexpr = b.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TILE_N, 16])
    # A wide tile is unscaled as it is stored. In the accumulator's layout its shifts would overflow the
    # registers.
    LATE: gl.constexpr = TILE_N > TILE_M
    count = 0
    work, a_flags, b_flags = start_tile(gl.program_id(0), places, ends, out, GROUPED)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, row, column, end, _, depth = work
        a_low, b_low = is_either_up(a_flags, flag[1]), is_either_up(b_flags, flag[1])
        a_statistics = statistics + row_offset(regions[0], extent, matrix, row) * STATISTICS_FIELDS
        b_statistics = statistics + row_offset(regions[1], extent, matrix, column) * STATISTICS_FIELDS
        if LATE:
            a_shift = load_shifts(
                a_statistics, out.rows - row, gl.arange(0, TILE_M, gl.SliceLayout(1, STORED))
            )
            b_shifts = ()
            for part in gl.static_range(TILE_N // STORE_COLUMNS):
                columns = gl.arange(
                    part * STORE_COLUMNS, (part + 1) * STORE_COLUMNS, gl.SliceLayout(0, STORED)
                )
                b_shifts = b_shifts + (load_shifts(b_statistics, out.columns - column, columns),)
        else:
            a_shift = load_shifts(
                a_statistics, out.rows - row, gl.arange(0, TILE_M, gl.SliceLayout(1, LAYOUT))
            )
            b_shift = prefetch_shifts(b_statistics, out.columns - column, TILE_N)
        zeros = gl.zeros([TILE_M, TILE_N], gl.float32, LAYOUT)
        if not SCHEME.skips_zero_pieces or a_low & b_low:
            total, count = sum_all_products(ring, count, depth, zeros, SCHEME)
        elif a_low | b_low:
            total, count = sum_two_products(ring, count, depth, zeros, a_low, SCHEME)
        else:
            total, count = sum_main_products(ring, count, depth, zeros)

        # The next tile's flags arrive while this one is stored.
        following = gl.minimum(tile + gl.num_programs(0), tiles - 1)
        work, a_flags, b_flags = start_tile(following, places, ends, out, GROUPED)
        if not LATE:
            b_spread = gl.convert_layout(b_shift, gl.SliceLayout(0, LAYOUT))
        out_tile = open_tile(c, epilogue, out, matrix, row, column, end)
        if LATE:
            parts = in_parts(total)
            for part in gl.static_range(len(parts)):
                products = unscale(
                    gl.convert_layout(parts[part], STORED), a_shift[:, None], b_shifts[part][None, :]
                )
                store_part(out_tile, out, products, part * STORE_COLUMNS, STORED)
        elif out.mirrored:
            # The accumulator's own layout suits a tile and its mirror image alike.
            store_part(
                out_tile, out, unscale(total, a_shift[:, None], b_spread[None, :]), FIRST=0, STORED=LAYOUT
            )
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
    epoch: gl.tensor,
    ends: gl.tensor,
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
    GROUPED: gl.constexpr,
    STORED: gl.constexpr,
) -> None:
    """Multiply both operands' pieces in a persistent kernel, with a producer warp and a consumer."""
    SLOTS: gl.constexpr = STAGES * len(SCHEME.roundings)
    a = gl.allocate_shared_memory(gl.float16, [SLOTS, TILE_M, TILE_K], a_pieces.layout)
    b = gl.allocate_shared_memory(gl.float16, [SLOTS, TILE_N, TILE_K], b_pieces.layout)
    ring = open_ring((a, b), STAGES, PRODUCERS=1, CONSUMERS=1)
    grid_dependency_wait()
    if SAMPLED:
        sampled = gl.arange(0, SAMPLE_PLACES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        if most_samples_fail(flags, sampled):
            return
    places = (ring, (flags, epoch), regions, extent, tiles)
    gl.warp_specialize(
        [
            (
                consume_tiles,
                (c, (bias, alpha, beta), statistics, places, ends, out, SCHEME, STORED, GROUPED),
            ),
            (produce_tiles, ((a_pieces, b_pieces), places, ends, space, out, SCHEME, GROUPED)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )
