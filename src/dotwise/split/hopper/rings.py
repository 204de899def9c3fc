"""A ring of shared-memory stages, which a producer fills while consumers use them.

It serves the Gluon kernels. Each warp's `count` is its number of turns, that is of stages used, so far.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

THREAD_REGISTERS = 168
"""Each thread's registers in a kernel of three warpgroups. The producer passes most of its share on."""

# Triton has renamed both of these between the versions that are supported.
start_loading = getattr(tma, "async_load", tma.async_copy_global_to_shared)
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


class Ring(NamedTuple):
    """Each stage has a full and an empty barrier.

    The producer and the consumers each count their own turns.
    """

    blocks: Any
    full: Any
    empty: Any


def block_layout(block: tuple[int, ...], element: str) -> Any:
    """Return the shared-memory layout of a descriptor's block."""
    return gl.NVMMASharedLayout.get_default_for(list(block), gl.dtype(element))


@gluon.jit
def open_ring(
    blocks: gl.base_value, STAGES: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr
) -> Ring:
    """Return a ring over these blocks of shared memory, with a full and an empty barrier for each stage."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=PRODUCERS)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return Ring(blocks, full, empty)


class Turn(NamedTuple):
    """One use of a ring: the stage that it takes, and the phase of that stage's barriers."""

    stage: Any
    phase: Any


@gluon.jit
def find_turn(ring: Ring, count: gl.tensor) -> Turn:
    """Return the turn that follows `count` earlier ones."""
    STAGES: gl.constexpr = ring.full.shape[0]
    count = count.to(gl.uint32)
    return Turn((count % STAGES).to(gl.int32), (count // STAGES & 1).to(gl.int32))


@gluon.jit
def wait_until_empty(ring: Ring, count: gl.tensor) -> gl.tensor:
    """Wait until the consumers have released the stage of this turn, and return it."""
    stage, phase = find_turn(ring, count)
    mbarrier.wait(ring.empty.index(stage), phase ^ 1)
    return stage


@gluon.jit
def wait_until_full(ring: Ring, count: gl.tensor) -> gl.tensor:
    """Wait until the loads into the stage of this turn have landed, and return it."""
    stage, phase = find_turn(ring, count)
    mbarrier.wait(ring.full.index(stage), phase)
    return stage


@gluon.jit
def release(ring: Ring, count: gl.tensor, pred: gl.tensor = True) -> None:
    """Hand the stage of this turn back to the producer, if the predicate holds."""
    mbarrier.arrive(ring.empty.index(find_turn(ring, count).stage), pred=pred)


@gluon.jit
def fetch_pieces(
    source: gl.base_value,
    space: gl.tuple,
    offset: gl.tensor,
    k: gl.tensor,
    blocks: gl.base_value,
    stage: gl.tensor,
    full: gl.base_value,
    PIECES: gl.constexpr,
) -> None:
    """Start the TMA loads of each piece of the rows from `offset` on. They signal the barrier `full`."""
    for piece in gl.static_range(PIECES):
        row = (space.rows * piece + offset).to(gl.int32)
        start_loading(source, [row, k], full, blocks.index(stage * PIECES + piece))
