"""The product as an operator, `dotwise::matmul`, for what must see it as one.

That is torch.compile, torch.export, torch.func, dispatch modes and DTensor. An eager call on plain tensors
does not pay for the detour. `autograd` gives it its derivatives. With `mixed`, 16-bit operands count as their
float32 values. A `with_dtensor` function runs once, when DTensor first needs it.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.gemm import arguments
from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.pipeline import multiply
from dotwise.ops.library import library, with_dtensor
from dotwise.runtime.compat import tracers

library.define("matmul(Tensor a, Tensor b, str? precision) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
operator = torch.ops.dotwise.matmul.default
"""The operator, for operands of two or more dimensions. Its result is contiguous, and is complex64 for
complex64 operands, and float32 for any mix of float32, bfloat16 and float16."""


def _compute(a: Tensor, b: Tensor, precision: str | None) -> Tensor:
    return multiply(find_route(a, b, precision, mixed=arguments.is_narrow(a, b)), a, b).contiguous()


library.impl("matmul", _compute, "CompositeExplicitAutograd")


@torch.library.register_fake(operator, lib=library)
def _shape(a: Tensor, b: Tensor, precision: str | None) -> Tensor:
    arguments.check_alike("a", a, "b", b, mixed := arguments.is_narrow(a, b))
    return a.new_empty(arguments.result_shape(a.shape, b.shape), dtype=torch.float32 if mixed else a.dtype)


def _over_a_batch(_: Any, axes: tuple, a: Tensor, b: Tensor, precision: str | None) -> tuple[Tensor, int]:
    """Run the operator under `vmap`, with the mapped dimension as a first batch dimension."""
    a, b = (x[None] if axis is None else x.movedim(axis, 0) for x, axis in ((a, axes[0]), (b, axes[1])))
    rank = max(a.ndim, b.ndim)
    a, b = (x[(slice(None), *[None] * (rank - x.ndim))] for x in (a, b))
    return operator(a, b, precision), 0


torch.library.register_vmap(operator, _over_a_batch, lib=library)


def prepare_for_modes() -> None:
    """Give any active `FlopCounterMode` the formula. Importing its module beforehand would load Triton."""
    if tracers.count_dispatch_modes():
        tracers.count_flops_by(operator, _flops)


def _flops(a: Tensor, b: Tensor, precision: str | None, out_val: Tensor) -> int:
    """Count the operator's FLOPs as PyTorch counts those of `mm`."""
    return 2 * prod(out_val.shape) * a.shape[-1]


@with_dtensor
def _register_sharding() -> None:
    """Tell DTensor how the product may be sharded."""
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    @register_sharding(operator)
    def placements(a: Any, b: Any, precision: str | None) -> list[tuple[list, list]]:
        """List the result's placements on one dimension of the mesh, each with those of a and b that give
        it."""
        rank = max(a.ndim, b.ndim)
        choices: list[tuple] = [
            (Replicate(), Replicate(), Replicate()),
            (Shard(rank - 2), Shard(a.ndim - 2), Replicate()),
            (Shard(rank - 1), Replicate(), Shard(b.ndim - 1)),
            (Partial(), Shard(a.ndim - 1), Shard(b.ndim - 2)),
        ]
        for axis in range(-rank, -2):
            spans = [x.ndim >= -axis and x.shape[axis] > 1 for x in (a, b)]
            if any(spans):
                own = (
                    Shard(x.ndim + axis) if span else Replicate()
                    for x, span in zip((a, b), spans, strict=True)
                )
                choices.append((Shard(rank + axis), *own))
        return [([result], [*operands, None]) for result, *operands in choices]
