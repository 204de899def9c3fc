"""The products of a convolution's pieces on Hopper, in Gluon, with a producer warp that loads by TMA.

The kernels are persistent: a program stays on its SM and takes tile after tile. They sum as the portable
kernels do, and a scheme's `steps` is None if it has a single product. A `Tiling` describes the tiles of
fprop, the forward pass, or of dgrad, the input's gradient. A `Slicing` describes those of wgrad, the weight's
gradient. `TILE` has m windows by n filters, chunks of `width` channels, and blocks of k terms.

The split has written each operand's pieces to its `Region` of one matrix, the `Workspace`. There an image
lies in cells, each a pixel or a zero of the padding, and a stride deals those out to several phases. A tap is
one position of the filter, and its `total` is the number of taps in its phase. A unit of wgrad's rows is one
chunk at one tap.

Both kinds of warp are `given` the ring of stages in shared memory, the table of taps, where each operand's
pieces lie, how the result is tiled, and the number of tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from dotwise.ops.conv.kernels.addressing import (
    Memory,
    Slicing,
    Tiling,
    find_image_tile,
    find_weight_tile,
    first_row,
    load_tap,
    unit_row,
)
from dotwise.ops.conv.kernels.storing import close_sums, load_filters, store_images, store_partials
from dotwise.split.addressing import Workspace, grid_dependency_wait
from dotwise.split.hopper.mainloop import PRODUCER_REGISTERS, consume_stage
from dotwise.split.hopper.rings import (
    Ring,
    fetch_pieces,
    open_ring,
    release,
    start_loading,
    wait_until_empty,
)
from dotwise.split.hopper.storing import STORE_COLUMNS, in_parts

# Older versions of Triton keep this method private.
reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


@gluon.jit
def sum_blocks(
    ring: Ring,
    first: gl.tensor,
    blocks: gl.tensor,
    SCHEME: gl.constexpr,
    TILE: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    """Return the scaled sums of the ring's next blocks, in parts of at most `STORE_COLUMNS` columns."""
    SHAPE: gl.constexpr = [TILE.m, TILE.n]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TILE.n, 16])
    total, block = gl.zeros(SHAPE, gl.float32, LAYOUT), gl.zeros(SHAPE, gl.float32, LAYOUT)
    accumulator = hopper.warpgroup_mma_init(gl.zeros(SHAPE, gl.float32, LAYOUT))
    for count in range(first, first + blocks):
        total, block, accumulator = consume_stage(
            ring, count, count, first, total, block, accumulator, SCHEME, TRANSPOSED
        )
    accumulated = hopper.warpgroup_mma_wait(0, deps=[accumulator])
    release(ring, first + blocks - 1, pred=blocks > 0)
    total = accumulated if SCHEME.steps is None else close_sums(total, accumulated, SCHEME, TILE)
    return in_parts(total) if TILE.n > STORE_COLUMNS else (total,)


@gluon.jit
def indices(part: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """Return the row and column indices of a part of a tile, from its first `row` and `column`."""
    rows = row + gl.arange(0, part.shape[0], gl.SliceLayout(1, part.type.layout))
    columns = column + gl.arange(0, part.shape[1], gl.SliceLayout(0, part.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def spread(values: gl.tensor, part: gl.tensor) -> gl.tensor:
    """Give one value for each column the layout that the columns have in this part of a tile."""
    return gl.convert_layout(values, gl.SliceLayout(0, part.type.layout))


@gluon.jit
def produce_images(sources: gl.tuple, space: Workspace, given: gl.tuple, PIECES: gl.constexpr) -> None:
    """Run the producer warp of fprop or dgrad, which loads both operands' pieces for each tap and chunk."""
    ring, table, regions, tiling, tiles = given
    a, b = ring.blocks
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        group, phase, down, across = find_image_tile(tile, tiling)
        first = phase * tiling.taps
        for place in range(first, first + load_tap(table, first).total):
            tap = load_tap(table, place)
            a_row = tap.row + down * a.shape[1]
            b_row = tap.number * regions[1].cells + across * b.shape[1]
            for chunk in range(regions[0].chunks.value):
                stage = wait_until_empty(ring, count)
                full = ring.full.index(stage)
                mbarrier.expect(full, PIECES * (sources[0].block_type.nbytes + sources[1].block_type.nbytes))
                # A row of pieces is one chunk wide, so each load starts at column 0.
                fetch_pieces(
                    sources[0], space, first_row(regions[0], group, chunk) + a_row, 0, a, stage, full, PIECES
                )
                fetch_pieces(
                    sources[1], space, first_row(regions[1], group, chunk) + b_row, 0, b, stage, full, PIECES
                )
                count += 1


@gluon.jit
def consume_images(
    buffers: gl.tuple, out: Memory, given: gl.tuple, SCHEME: gl.constexpr, TILE: gl.constexpr
) -> None:
    """Run the consumer of fprop or dgrad, which sums each tile's blocks and stores the tile."""
    ring, table, regions, tiling, tiles = given
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        group, phase, down, across = find_image_tile(tile, tiling)
        blocks = load_tap(table, phase * tiling.taps).total * regions[0].chunks.value
        parts = sum_blocks(ring, count, blocks, SCHEME, TILE, TRANSPOSED=False)
        count += blocks
        for part in gl.static_range(len(parts)):
            sums, first = parts[part], across * TILE.n + part * STORE_COLUMNS
            # A thread holds many columns, and gets their values sooner from other threads than from memory.
            columns = first + gl.arange(0, sums.shape[1], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            shift, bias = load_filters(buffers, out, regions[1], group, columns)
            filters = (spread(shift, sums), spread(bias, sums))
            places = indices(sums, down * TILE.m, first)
            # The store keeps the accumulator's own order of lanes.
            store_images(
                buffers, out, regions[0], tiling, (group, phase), places, filters, sums, LANES_DOWN=False
            )


@gluon.jit
def dotwise_conv_images_specialised(
    result: gl.tensor,
    bias: gl.tensor,
    a_pieces: gl.tensor,
    b_pieces: gl.tensor,
    statistics: gl.tensor,
    table: gl.tensor,
    bias_stride: gl.tensor,
    out: Memory,
    regions: gl.tuple,
    tiling: Tiling,
    space: Workspace,
    tiles: gl.tensor,
    SCHEME: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Compute fprop or dgrad in a persistent kernel, with a producer warp and a consumer."""
    PIECES: gl.constexpr = SCHEME.pieces
    a = gl.allocate_shared_memory(gl.float16, [TILE.stages * PIECES, TILE.m, TILE.width], a_pieces.layout)
    b = gl.allocate_shared_memory(gl.float16, [TILE.stages * PIECES, TILE.n, TILE.width], b_pieces.layout)
    given = (open_ring((a, b), TILE.stages, PRODUCERS=1, CONSUMERS=1), table, regions, tiling, tiles)
    grid_dependency_wait()
    gl.warp_specialize(
        [
            (consume_images, ((result, (bias, bias_stride), statistics), out, given, SCHEME, TILE)),
            (produce_images, ((a_pieces, b_pieces), space, given, PIECES)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )


@gluon.jit
def produce_wgrad(
    source: gl.base_value,
    space: Workspace,
    chunks: gl.tuple,
    given: gl.tuple,
    PIECES: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Run wgrad's producer.

    `chunks` is the ring's memory, chunk by chunk. Past the last chunk, that is repeated.
    """
    ring, table, regions, slicing, tiles = given
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        _, group, down, across, start, end = find_weight_tile(tile, slicing)
        units, filters = (), ()
        for each in gl.static_range(gl.constexpr(TILE.m // TILE.width)):
            unit = gl.minimum(down * (TILE.m // TILE.width) + each, slicing.units - 1)
            units = units + (unit_row(table, regions[0], group, unit),)
        for each in gl.static_range(gl.constexpr(TILE.n // TILE.width)):
            chunk = gl.minimum(across * (TILE.n // TILE.width) + each, regions[1].chunks.value - 1)
            filters = filters + (first_row(regions[1], group, chunk),)
        rows = (units, filters)
        for cell in range(start, end, gl.constexpr(TILE.k)):
            stage = wait_until_empty(ring, count)
            full = ring.full.index(stage)
            mbarrier.expect(full, PIECES * (len(units) + len(filters)) * source.block_type.nbytes)
            for side in gl.static_range(2):
                for piece in gl.static_range(PIECES):
                    for each in gl.static_range(len(rows[side])):
                        slot = chunks[side].index((stage * PIECES + piece) * len(rows[side]) + each)
                        start_loading(source, [space.rows * piece + rows[side][each] + cell, 0], full, slot)
            count += 1


@gluon.jit
def consume_wgrad(buffers: gl.tuple, given: gl.tuple, SCHEME: gl.constexpr, TILE: gl.constexpr) -> None:
    """Run the consumer of wgrad, which sums each tile over a slice of pixels and stores the sums."""
    ring, _, regions, slicing, tiles = given
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        section, group, down, across, start, end = find_weight_tile(tile, slicing)
        blocks = (end - start) // TILE.k
        parts = sum_blocks(ring, count, blocks, SCHEME, TILE, TRANSPOSED=True)
        count += blocks
        for part in gl.static_range(len(parts)):
            rows, columns = indices(parts[part], down * TILE.m, across * TILE.n + part * STORE_COLUMNS)
            store_partials(
                buffers,
                regions,
                slicing,
                (section, group),
                rows,
                columns,
                parts[part],
                gl.constexpr(TILE.width),
            )


@gluon.jit
def dotwise_conv_weight_specialised(
    partials: gl.tensor,
    pieces: gl.tensor,
    statistics: gl.tensor,
    table: gl.tensor,
    regions: gl.tuple,
    slicing: Slicing,
    space: Workspace,
    tiles: gl.tensor,
    SCHEME: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Compute wgrad's partial sums in a persistent kernel, with a producer warp and a consumer."""
    PIECES: gl.constexpr = SCHEME.pieces
    SLOTS: gl.constexpr = TILE.stages * PIECES
    a = gl.allocate_shared_memory(gl.float16, [SLOTS, TILE.k, TILE.m], pieces.layout)
    b = gl.allocate_shared_memory(gl.float16, [SLOTS, TILE.k, TILE.n], pieces.layout)
    # A block that is wider than its layout's swizzle lies in memory as such blocks one after another.
    chunks = (
        reinterpret(a, gl.float16, [SLOTS * TILE.m // TILE.width, TILE.k, TILE.width], pieces.layout),
        reinterpret(b, gl.float16, [SLOTS * TILE.n // TILE.width, TILE.k, TILE.width], pieces.layout),
    )
    given = (open_ring((a, b), TILE.stages, PRODUCERS=1, CONSUMERS=1), table, regions, slicing, tiles)
    grid_dependency_wait()
    gl.warp_specialize(
        [
            (consume_wgrad, ((partials, statistics), given, SCHEME, TILE)),
            (produce_wgrad, (pieces, space, chunks, given, PIECES, TILE)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )
