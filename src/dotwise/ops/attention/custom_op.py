"""The two passes as operators, `dotwise::attention` and `attention_backward`, for what must see them as such.

They never hand a call to PyTorch, so each pass can rely on the other's dropout.
Saved graphs hold these schemas, so a change needs a new overload.

`logarithms` is each query's log-sum-exp of its scores. With `tokens_first`, a result has each token's heads
side by side in memory. A `precision` of `DROP_IN` makes an operator in a compiled graph follow the drop-in at
run time. `regions` tracks the running modules to which `assign` has given a precision. A `with_dtensor`
function runs once, when DTensor first needs it.
"""

from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.attention import ATTENTION_SCHEMES
from dotwise.numerics.schemes import LEVELS
from dotwise.ops.attention.call import Attention
from dotwise.ops.attention.operands import Operands, Saved, result_layouts
from dotwise.ops.base import follow_route
from dotwise.ops.library import library, with_dtensor
from dotwise.runtime import choices, regions
from dotwise.runtime.compat import tracers

_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, "
    "float dropout, bool causal, float? scale"
)
_SAVED = "Tensor out, Tensor logarithms, Tensor grad, bool bias_grad"
_COUNT = len(Operands._fields)

for _schema in (
    f"attention({_OPERANDS}, bool tokens_first, str? precision) -> (Tensor, Tensor)",
    f"attention_backward({_OPERANDS}, {_SAVED}, str? precision) -> (Tensor, Tensor, Tensor, Tensor)",
):
    library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])
forward, backward = torch.ops.dotwise.attention.default, torch.ops.dotwise.attention_backward.default


def unpack(*arguments: Any) -> tuple[Operands, Saved | None, bool]:
    """Turn either operator's arguments into what `Attention` and `result_layouts` take."""
    x, rest = Operands(*arguments[:_COUNT]), arguments[_COUNT:-1]
    return (x, None, rest[0]) if len(rest) == 1 else (x, Saved(*rest), True)


def precision_of(given: str | None) -> str:
    """Resolve an attention operator's precision. The default is "highest", as in PyTorch's fused kernel."""
    if given not in (None, choices.DROP_IN):
        return str(given)
    named = regions.precision_in_force()
    if named is None and given is not None:
        # "ieee" stands for PyTorch's own setting, since its fused attention has float32's accuracy.
        choice = choices.for_call("attention", setting=lambda: "ieee")
        named = (
            choice.precision
            if choice.covers("attention") and choice.precision in (*LEVELS, *ATTENTION_SCHEMES)
            else None
        )
    return named or "highest"


def _compute(*arguments: Any) -> tuple[Tensor, ...]:
    """Run either operator on real memory."""
    call = Attention(*unpack(*arguments))
    return follow_route(call.route(precision_of(arguments[-1])), call.run)[1]


def _shapes(*arguments: Any) -> tuple[Tensor, ...]:
    """Return empty results of either operator, for fake tensors."""
    return tuple(arguments[0].new_empty_strided(*each) for each in result_layouts(*unpack(*arguments)))


for _operator in (forward, backward):
    library.impl(_operator, _compute, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _shapes, lib=library)


def prepare_for_modes() -> None:
    """Give any active `FlopCounterMode` the formulas."""
    if tracers.count_dispatch_modes():
        tracers.count_flops_by(forward, _flops)
        tracers.count_flops_by(backward, _flops)


def _flops(*arguments: Any, out_val: Any) -> int:
    """Count FLOPs as PyTorch does for its own operators, whatever a mask leaves out."""
    x, saved, _ = unpack(*arguments)
    return int(x.problem()._replace(causal=False).flops(saved is not None))


@with_dtensor
def _register_sharding() -> None:
    """Tell DTensor how both passes may be sharded."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    @register_sharding([forward, backward])
    def placements(*arguments: Any) -> list[tuple[list, list]]:
        """List the placements of results and arguments on one mesh dimension: whole, by batch, or by head."""
        query, key = arguments[:2]
        axes = [axis for axis in range(query.ndim - 2) if key.shape[axis] > 1]
        # Each shard must hold whole groups of heads.
        axes = [x for x in axes if query.shape[x] == key.shape[x] or key.shape[x] % query.mesh.size() == 0]

        def place(x: Any, axis: int | None) -> Any:
            if not hasattr(x, "placements"):
                return None
            return Shard(axis) if axis is not None and x.ndim > axis and x.shape[axis] > 1 else Replicate()

        results = 2 if len(arguments) == _COUNT + 2 else 4
        return [
            ([place(query, axis)] * results, [place(x, axis) for x in arguments]) for axis in (None, *axes)
        ]
