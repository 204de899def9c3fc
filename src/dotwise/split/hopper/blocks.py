"""Load an operand's blocks by TMA, split them in registers, and keep the statistics of their rows.

A block is the half of a tile's rows that one consumer warpgroup takes, and a `Panel` is the rows of an
operand that one program reads. A producer warp fills a ring of stages in shared memory, and `count` is the
number of stages that have passed through it. `ACROSS` is set if neighbours in memory belong to different
rows.

A row is scaled by 2^shift. The shift follows its largest value so far, so earlier sums are rescaled when that
grows. A value's rank is an integer that orders magnitudes, with zero last, and a value is faint if it is so
small that its pieces lose bits.

Each row leaves four statistics for the guard: its `shift`, its count of `faint` values, a `weight` that
bounds the sum of its magnitudes, and its `term`. That is the place of its only nonzero value, or is negative
if there is no such place. An unusual row raises a flag by storing the call's `epoch`, a number that differs
from one call to the next. `RunningStatistics` holds each row's largest and least magnitude so far, and their
sum.

`cut_below` splits a block at its rows' running scales, and returns the factor for the earlier sums.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from dotwise.split.addressing import Panel, load_at, widen
from dotwise.split.hopper.rings import (
    Ring,
    barrier,
    find_turn,
    open_ring,
    start_loading,
    wait_until_empty,
    wait_until_full,
)
from dotwise.split.running import RunningStatistics, close_running, cut_below, magnitude_rank
from dotwise.split.statistics import STATISTICS_FIELDS, RowStatistics, any_unusual, put_statistics, raise_flag

# This is the number of rows in a block.
BLOCK_ROWS = gl.constexpr(64)
# Older versions of Triton keep that method private.
REINTERPRET = gl.constexpr("_" * (not hasattr(gl.shared_memory_descriptor, "reinterpret")) + "reinterpret")


@gluon.constexpr_function
def sums_layout(columns: int) -> Any:
    """Return the layout of one warpgroup's accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


# A block has this layout in registers when it is the left operand of a product.
OPERAND = gl.constexpr(gl.DotOperandLayout(0, sums_layout(2 * BLOCK_ROWS.value), 2))


class BlockStatistics(NamedTuple):
    """What the blocks so far have shown of each row."""

    running: Any
    """The `RunningStatistics`."""
    last: Any
    """The place along K of each row's last block that is not all zero."""


@gluon.constexpr_function
def read_layout(depth: int) -> Any:
    """Return the tensor cores' layout for A, but with a thread's two rows adjacent, which spares bank
    conflicts."""
    registers = [[0, 1], [1, 0], *([0, k] for k in (8, 16, 32) if k < depth)]
    lanes = [[0, 2], [0, 4], [2, 0], [4, 0], [8, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [BLOCK_ROWS.value, depth])


@gluon.jit
def shuffle(x: gl.tensor) -> gl.tensor:
    """Number the rows as the tensor cores do, for which a thread's two rows lie eight apart.

    No value moves.
    """
    return x.reshape([x.shape[0] // 16, 8, 2, x.shape[1]]).permute((0, 2, 1, 3)).reshape(x.shape)


@gluon.jit
def unshuffle(x: gl.tensor) -> gl.tensor:
    """Undo `shuffle`, and number the rows as memory does."""
    return x.reshape([x.shape[0] // 16, 2, 8, x.shape[1]]).permute((0, 2, 1, 3)).reshape(x.shape)


@gluon.jit
def open_blocks(source: gl.base_value, STAGES: gl.constexpr) -> Ring:
    """Allocate a ring whose stages each hold a block of the operand for each of two consumers."""
    SHAPE: gl.constexpr = [2 * STAGES, 1, source.block_shape[1], source.block_shape[2]]
    return open_ring(
        gl.allocate_shared_memory(source.dtype, SHAPE, source.layout), STAGES, PRODUCERS=1, CONSUMERS=2
    )


@gluon.jit
def fetch_blocks(
    source: gl.base_value,
    ring: Ring,
    count: gl.tensor,
    matrix: gl.tensor,
    row: gl.tensor,
    k: gl.tensor,
    ACROSS: gl.constexpr,
) -> None:
    """Load one block for each consumer by TMA. What lies outside the operand arrives as zeros."""
    stage = wait_until_empty(ring, count)
    full = ring.full.index(stage)
    mbarrier.expect(full, 2 * source.block_type.nbytes)
    # A broadcast operand has one matrix.
    matrix = gl.minimum(matrix, source.shape[0] - 1)
    for group in gl.static_range(2):
        if ACROSS:
            start_loading(
                source, [matrix, k, row + group * BLOCK_ROWS], full, ring.blocks.index(2 * stage + group)
            )
        else:
            start_loading(
                source, [matrix, row + group * BLOCK_ROWS, k], full, ring.blocks.index(2 * stage + group)
            )


@gluon.jit
def start_statistics() -> BlockStatistics:
    """Return the statistics of rows of which nothing has been read yet."""
    zeros = gl.zeros([BLOCK_ROWS], gl.float32, gl.SliceLayout(1, OPERAND))
    return BlockStatistics(RunningStatistics(zeros, magnitude_rank(zeros), zeros), zeros.to(gl.int32))


@gluon.jit
def split_block(
    ring: Ring,
    count: gl.tensor,
    k: gl.tensor,
    before: BlockStatistics,
    recording: gl.tensor,
    GROUP: gl.constexpr,
    ACROSS: gl.constexpr,
    SCHEME: gl.constexpr,
    RELEASE: gl.constexpr,
) -> gl.tuple:
    """Return a block's pieces, the factor for earlier sums, and the new statistics, all with the rows
    shuffled.

    Of the tiles that share these rows, only one is `recording`. The others need just the largest value.
    `RELEASE` hands the block's stage back to the producer once it has been read.
    """
    stage = wait_until_full(ring, count)
    block = ring.blocks.index(2 * stage + GROUP).reshape([ring.blocks.shape[2], ring.blocks.shape[3]])
    if ACROSS:
        block = block.permute((1, 0))
    x = gl.convert_layout(
        shuffle(widen(block.load(read_layout(block.shape[1])))), OPERAND, assert_trivial=True
    )
    largest = gl.max(gl.abs(x), 1)
    if RELEASE:
        hopper.fence_async_shared()
        mbarrier.arrive(ring.empty.index(stage))

    least, total, last = before.running.least, before.running.total, before.last
    if recording:
        least = gl.minimum(least, gl.min(magnitude_rank(x), 1))
        total += gl.sum(gl.abs(x), 1)
        last = gl.where(largest > 0, k, last)
    amax = gl.maximum(before.running.amax, largest)
    pieces, rescale = cut_below(x, amax, before.running.amax, SCHEME)
    return pieces, rescale, BlockStatistics(RunningStatistics(amax, least, total), last)


@gluon.jit
def store_piece_in_smem(ring: Ring, count: gl.tensor, piece: gl.tensor, GROUP: gl.constexpr) -> gl.base_value:
    """Store a piece in the shared memory of the block that it was cut from, which must not have been
    released."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([BLOCK_ROWS, piece.shape[1]], gl.float16)
    HALVES: gl.constexpr = 2 if ring.blocks.dtype == gl.float32 else 1
    SHAPE: gl.constexpr = [HALVES * ring.blocks.shape[0], BLOCK_ROWS, piece.shape[1]]
    halves = getattr(ring.blocks, REINTERPRET)(gl.float16, SHAPE, LAYOUT)
    place = halves.index(HALVES * (2 * find_turn(ring, count).stage + GROUP))
    # Each warp overwrites what others have read, and the tensor cores read what all have written.
    barrier()
    place.store(piece)
    hopper.fence_async_shared()
    barrier()
    return place


@gluon.jit
def as_operands(pieces: gl.tuple, SUMS: gl.constexpr) -> gl.tuple:
    """Give pieces the layout of A operands for accumulators of another width. No value moves."""
    operands = ()
    for each in gl.static_range(len(pieces)):
        operands = operands + (
            gl.convert_layout(pieces[each], gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True),
        )
    return operands


@gluon.jit
def record_rows(
    seen: BlockStatistics,
    panel: Panel,
    records: gl.tuple,
    offset: gl.tensor,
    DEPTH: gl.constexpr,
    SCHEME: gl.constexpr,
) -> None:
    """Store the rows' statistics, and raise their flag if any is unusual."""
    statistics, flags, epoch = records
    shuffled = gl.arange(0, BLOCK_ROWS, gl.SliceLayout(1, OPERAND))
    rows = shuffled // 16 * 16 + shuffled % 8 * 2 + shuffled // 8 % 2
    taken = close_running(seen.running, panel.depth, SCHEME)
    term = taken.term
    if any_unusual(taken):
        raise_flag(flags, epoch, offset, BLOCK_ROWS)
        ks = seen.last[:, None] + gl.arange(0, DEPTH, gl.SliceLayout(0, OPERAND))[None, :]
        found = gl.max(gl.where(load_at(panel, rows[:, None], ks) != 0, ks, 0), 1)
        term = gl.where(term >= 0, found, term)
    put_statistics(
        statistics + offset * STATISTICS_FIELDS,
        panel,
        rows,
        RowStatistics(taken.shift, taken.faint, term, taken.weight),
    )
