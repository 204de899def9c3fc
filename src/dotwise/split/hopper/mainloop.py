"""One turn of a consumer's main loop over pieces in shared memory, for the product and the convolution.

A ring is the stages of shared memory that a producer warp fills, and `count` the number of stages that have
passed through it. A scheme's `corrections` are its products with a low piece. If its `steps` is None, the
main product stays on the tensor cores for all of K. Its `order` gives the piece of A and of B in each
product.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from dotwise.split.hopper.rings import Ring, release, wait_until_full

# This is the producer warp's register budget per thread.
PRODUCER_REGISTERS = gl.constexpr(40)


@gluon.jit
def start_product(
    ring: Ring,
    slot: gl.tensor,
    SCHEME: gl.constexpr,
    PRODUCT: gl.constexpr,
    total: gl.tensor,
    USE_ACC: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    """Start one of the scheme's products, of which the main one is last.

    `TRANSPOSED` blocks have K down their rows.
    """
    b = ring.blocks[1].index(slot + SCHEME.order[PRODUCT][1])
    a = ring.blocks[0].index(slot + SCHEME.order[PRODUCT][0])
    if TRANSPOSED:
        total = hopper.warpgroup_mma(a.permute((1, 0)), b, total, use_acc=USE_ACC, is_async=True)
    else:
        total = hopper.warpgroup_mma(a, b.permute((1, 0)), total, use_acc=USE_ACC, is_async=True)
    return total


@gluon.jit
def consume_stage(
    ring: Ring,
    count: gl.tensor,
    position: gl.tensor,
    start: gl.tensor,
    total: gl.tensor,
    block: gl.tensor,
    accumulator: gl.base_value,
    SCHEME: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    """Multiply the ring's next stage, and return the new `total`, `block` and `accumulator`.

    The main product restarts in `block`, and joins `total` by a rounded addition. The `accumulator` stays on
    the tensor cores for all of K. It takes the corrections, or the one product if there are none. The
    previous stage is released if the loop's `position` is past its `start`.
    """
    PENDING: gl.constexpr = max(len(SCHEME.corrections), 1)
    slot = wait_until_full(ring, count) * SCHEME.pieces
    if SCHEME.steps is None:
        accumulator = start_product(ring, slot, SCHEME, -1, accumulator, USE_ACC=True, TRANSPOSED=TRANSPOSED)
        accumulator = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(PENDING, deps=[accumulator]))
    else:
        main = start_product(ring, slot, SCHEME, -1, block, USE_ACC=False, TRANSPOSED=TRANSPOSED)
        for each in gl.static_range(PENDING):
            accumulator = start_product(
                ring, slot, SCHEME, each, accumulator, USE_ACC=True, TRANSPOSED=TRANSPOSED
            )
        block = hopper.warpgroup_mma_wait(PENDING, deps=[main])
    # Only this stage's products are still running, so the stage before it can be released.
    release(ring, count - 1, pred=position > start)
    if SCHEME.steps is not None:
        total += block
    return total, block, accumulator


@gluon.jit
def compiler_barrier(x: gl.tensor) -> gl.tensor:
    """Return x through a compiler barrier, so that it is computed before this point and used after it."""
    return gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, is_pure=False, pack=1)
