"""The bias's gradient leaves through shared memory and the copy engine. Plain stores hold a group up."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from dotwise.ops.attention.kernels.hopper.products import meet

_start_storing = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global


@gluon.jit
def open_outlets(target: gl.base_value, TILE: gl.constexpr) -> gl.tuple:
    """For each group, the descriptor and a block of shared memory."""
    outlets = ()
    for _ in gl.static_range(gl.constexpr(TILE.groups)):
        outlets = outlets + (
            (target, gl.allocate_shared_memory(gl.float32, target.block_type.shape, target.layout)),
        )
    return outlets


@gluon.jit
def send_slopes(
    outlet: gl.tuple, head: gl.tensor, first_query: gl.tensor, first_key: gl.tensor, slopes: gl.tensor
) -> None:
    """Their rows are keys. What lies outside the head is left out."""
    target, block = outlet
    finish_sending()
    meet()
    block.store(slopes.permute((1, 0)).reshape(block.shape))
    hopper.fence_async_shared()
    meet()
    _start_storing(target, [head, first_query, first_key], block)


@gluon.jit
def finish_sending() -> None:
    hopper.tma.store_wait(0)
