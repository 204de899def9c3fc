"""The record of attention."""

from math import prod
from typing import Any

from torch import Tensor

from dotwise.hardware import Rates
from dotwise.ops.base import Counted, Operator
from dotwise.runtime.shapes import spelt

_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")

# The shares of a card's float32 and float16 rates that PyTorch's kernels reach, and what a causal mask gains.
_FLOAT32_SHARE, _FLOAT16_SHARE, _CAUSAL_GAIN = 0.62, 0.5, 1.6


def _forward(_: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Counted:
    """Its two products in full, whatever a mask leaves out."""
    flops = 2 * prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    return Counted(f"{spelt(query.shape)} by {key.shape[-2]} keys", flops, "fused attention", True)


def _backward(_: Any, grad: Tensor, *arguments: Any) -> Counted:
    """Four products, and one of the forward pass again."""
    forward = _forward(_, *arguments)
    return forward._replace(flops=2.5 * forward.flops)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    **_: Any,
) -> tuple[Counted, Counted] | None:
    narrow = query.dtype.itemsize == 2
    grouped = enable_gqa and query.ndim == key.ndim == 4 and query.shape[1] != key.shape[1]
    if query.is_nested or {query.ndim, key.ndim, value.ndim} != {4} or query.dtype.itemsize > 4:
        return None
    if (grouped and not narrow) or any(x.stride(-1) != 1 for x in (query, key, value)):
        return None

    def rate(rates: Rates) -> float:
        dense = _FLOAT16_SHARE * rates.fp16 if narrow else _FLOAT32_SHARE * rates.fp32
        return dense * _CAUSAL_GAIN if is_causal else dense

    forward, backward = _forward(None, query, key, value), _backward(None, query, query, key, value)
    return forward._replace(rate=rate), backward._replace(rate=rate)


ATTENTION = Operator(
    "attention",
    counted={
        **{f"_scaled_dot_product_{name}": _forward for name in _KERNELS},
        **{f"_scaled_dot_product_{name}_backward": _backward for name in _KERNELS},
    },
    fused={"scaled_dot_product_attention": _fused},
)
