"""The loops over K of the presplit product in Gluon, for tiles that need all products, two or one.

A stage has two slots for each operand, for its high and its low piece. Where neither operand has a low piece,
the second slots hold the next block of K instead. All three loops give the same bits.

The ring is the stages in shared memory, and `count` the number of stages that have passed through it. The sum
of the products with a low piece is divided by the scheme's `low_piece_scale`. A scheme's `steps` is None if
it has a single product. `compiler_barrier` keeps the compiler from moving a value's computation.

A `Work` is a tile, whose sums start at the column `piece_k` of the pieces and have `depth` terms. `lows` says
whether A's rows, and B's, have low pieces. `consume_stage` multiplies one stage's pieces.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from dotwise.split.addressing import Workspace
from dotwise.split.groups import Work
from dotwise.split.hopper.mainloop import compiler_barrier, consume_stage
from dotwise.split.hopper.rings import Ring, release, start_loading, wait_until_empty, wait_until_full


@gluon.jit
def produce_blocks(
    pieces: gl.tuple,
    ring: Ring,
    count: gl.tensor,
    space: Workspace,
    work: Work,
    rows: gl.tuple,
    lows: gl.tuple,
) -> gl.tensor:
    """Load a tile's pieces, starting at `rows` of the workspace, and return the new count of stages."""
    SLOTS: gl.constexpr = ring.blocks[0].shape[0] // ring.full.shape[0]
    TILE_K: gl.constexpr = ring.blocks[0].shape[2]
    PAIR: gl.constexpr = pieces[0].block_type.nbytes + pieces[1].block_type.nbytes
    fills_all, ahead = lows[0] == lows[1], gl.where(lows[0] | lows[1], 0, TILE_K)
    for k in range(work.piece_k, work.piece_k + work.depth, TILE_K + ahead):
        stage = wait_until_empty(ring, count)
        full = ring.full.index(stage)
        if fills_all:
            mbarrier.expect(full, SLOTS * PAIR)
        else:
            mbarrier.expect(full, PAIR + PAIR // 2)
        for side in gl.static_range(2):
            slots = ring.blocks[side]
            start_loading(pieces[side], [rows[side].to(gl.int32), k], full, slots.index(stage * SLOTS))
            if SLOTS > 1:
                if fills_all | lows[side]:
                    second = gl.where(lows[side], rows[side] + space.rows, rows[side]).to(gl.int32)
                    start_loading(pieces[side], [second, k + ahead], full, slots.index(stage * SLOTS + 1))
        count += 1
    return count


@gluon.jit
def start_pair(
    ring: Ring, a_slot: gl.tensor, b_slot: gl.tensor, total: gl.base_value, USE_ACC: gl.constexpr
) -> gl.base_value:
    """Start the asynchronous product of the pieces in these two slots."""
    a, b = ring.blocks[0].index(a_slot), ring.blocks[1].index(b_slot)
    return hopper.warpgroup_mma(a, b.permute((1, 0)), total, use_acc=USE_ACC, is_async=True)


@gluon.jit
def release_previous(ring: Ring, count: gl.tensor, k: gl.tensor) -> None:
    """Release the stage before this count, unless the loop has not got past the start of K."""
    release(ring, count - 1, pred=k > 0)


@gluon.jit
def sum_all_products(
    ring: Ring, count: gl.tensor, depth: gl.tensor, zeros: gl.tensor, SCHEME: gl.constexpr
) -> gl.tuple:
    """Return a tile's sums of all of the scheme's products, and the new count."""
    total, block, accumulator = zeros, zeros, hopper.warpgroup_mma_init(zeros)
    for k in range(0, depth, ring.blocks[0].shape[2]):
        # The loop starts at position 0 along K.
        total, block, accumulator = consume_stage(
            ring, count, k, 0, total, block, accumulator, SCHEME, TRANSPOSED=False
        )
        count += 1
    accumulated = hopper.warpgroup_mma_wait(0, deps=[accumulator])
    release_previous(ring, count, depth)
    return accumulated if SCHEME.steps is None else total + accumulated * (1 / SCHEME.low_piece_scale), count


@gluon.jit
def sum_two_products(
    ring: Ring, count: gl.tensor, depth: gl.tensor, zeros: gl.tensor, a_low: gl.tensor, SCHEME: gl.constexpr
) -> gl.tuple:
    """Return the sums of a tile in which only A, or else only B, has low pieces, and the new count."""
    total, block, accumulator = zeros, zeros, hopper.warpgroup_mma_init(zeros)
    a_piece = a_low.to(gl.int32)
    for k in range(0, depth, ring.blocks[0].shape[2]):
        slot = wait_until_full(ring, count) * 2
        main = start_pair(ring, slot, slot, block, USE_ACC=False)
        accumulator = start_pair(ring, slot + a_piece, slot + 1 - a_piece, accumulator, USE_ACC=True)
        block = hopper.warpgroup_mma_wait(1, deps=[main])
        release_previous(ring, count, k)
        total += block
        count += 1
    accumulated = hopper.warpgroup_mma_wait(0, deps=[accumulator])
    release_previous(ring, count, depth)
    # Merged with the end of `sum_all_products`, this would make the assembler wait after every product.
    return compiler_barrier(total + accumulated * (1 / SCHEME.low_piece_scale)), count


@gluon.jit
def sum_main_products(ring: Ring, count: gl.tensor, depth: gl.tensor, zeros: gl.tensor) -> gl.tuple:
    """Return the sums of a tile with no low pieces, and the new count.

    Two accumulators take turns, so that one block is added while the tensor cores work on the next.
    """
    total, first, second = zeros, zeros, zeros
    for k in range(0, depth, 2 * ring.blocks[0].shape[2]):
        slot = wait_until_full(ring, count) * 2
        earlier = start_pair(ring, slot, slot, first, USE_ACC=False)
        total = compiler_barrier(total + compiler_barrier(second))
        later = start_pair(ring, slot + 1, slot + 1, second, USE_ACC=False)
        release_previous(ring, count, k)
        first = hopper.warpgroup_mma_wait(1, deps=[earlier])
        total = compiler_barrier(total + first)
        # If this product ran on into the next turn, the assembler would wait after every instruction.
        second = hopper.warpgroup_mma_wait(0, deps=[later])
        count += 1
    release_previous(ring, count, depth)
    return total + second, count
