"""The record of convolutions."""

from math import prod
from typing import Any

from torch import Tensor

from dotwise.hardware import Rates
from dotwise.ops.base import Counted, Operator
from dotwise.runtime.settings import convolutions_use_tf32
from dotwise.runtime.shapes import spelt

_MATRIX_SHARE = 0.45
"""Of a card's TF32 or float16 rate, what cuDNN reaches."""


def _forward(result: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Counted:
    transposed = rest[4]
    flops = 2 * (x if transposed else result).numel() * prod(weight.shape[1:])
    size = x.dtype.itemsize

    def rate(rates: Rates) -> float:
        if size == 2 or (size == 4 and convolutions_use_tf32()):
            return _MATRIX_SHARE * (rates.fp16 if size == 2 else rates.tf32)
        return rates.fp32

    return Counted(f"{spelt(x.shape)} by {spelt(weight.shape)}", flops, "convolution", True, rate)


def _backward(_: Any, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Counted:
    """The last argument says which gradients are wanted. The first two each cost a forward pass."""
    forward = _forward(grad, x, weight, *rest)
    return forward._replace(flops=forward.flops * sum(rest[-1][:2]))


CONVOLUTION = Operator("convolution", counted={"convolution": _forward, "convolution_backward": _backward})
