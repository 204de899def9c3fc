"""Store the bias's gradient through shared memory and TMA, since plain stores would stall a consumer.

That gradient is dS, the gradient of the scores. `TILE.groups` is the number of consumer warpgroups, and
`target` is the TMA descriptor of the gradient.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from dotwise.split.hopper.rings import barrier

_start_storing = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global


@gluon.jit
def allocate_ds_smem(target: gl.base_value, TILE: gl.constexpr) -> gl.tuple:
    """Return the descriptor and a block of shared memory for each consumer."""
    targets = ()
    for _ in gl.static_range(gl.constexpr(TILE.groups)):
        targets = targets + (
            (target, gl.allocate_shared_memory(gl.float32, target.block_type.shape, target.layout)),
        )
    return targets


@gluon.jit
def store_ds(
    target_and_smem: gl.tuple, head: gl.tensor, first_query: gl.tensor, first_key: gl.tensor, ds: gl.tensor
) -> None:
    """Start storing a block of dS, whose rows are keys. TMA leaves out what lies outside the head."""
    target, block = target_and_smem
    wait_for_ds_stores()
    barrier()
    block.store(ds.permute((1, 0)).reshape(block.shape))
    hopper.fence_async_shared()
    barrier()
    _start_storing(target, [head, first_query, first_key], block)


@gluon.jit
def wait_for_ds_stores() -> None:
    hopper.tma.store_wait(0)
