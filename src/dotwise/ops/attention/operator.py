"""The record of attention."""

from math import prod
from typing import Any

from torch import Tensor

from dotwise.ops.base import Counted, Operator
from dotwise.runtime.shapes import spelt

_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


def _forward(_: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Counted:
    """Its two products in full, whatever a mask leaves out."""
    flops = 2 * prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    return Counted(f"{spelt(query.shape)} by {key.shape[-2]} keys", flops, "fused attention", True)


def _backward(_: Any, grad: Tensor, *arguments: Any) -> Counted:
    """Four products, and one of the forward pass again."""
    forward = _forward(_, *arguments)
    return forward._replace(flops=2.5 * forward.flops)


ATTENTION = Operator(
    "attention",
    counted={
        **{f"_scaled_dot_product_{name}": _forward for name in _KERNELS},
        **{f"_scaled_dot_product_{name}_backward": _backward for name in _KERNELS},
    },
)
