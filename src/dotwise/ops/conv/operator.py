"""The record of convolutions."""

from math import prod
from typing import Any

from torch import Tensor

from dotwise.ops.base import Counted, Operator
from dotwise.runtime.shapes import spelt


def _forward(result: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Counted:
    transposed = rest[4]
    flops = 2 * (x if transposed else result).numel() * prod(weight.shape[1:])
    return Counted(f"{spelt(x.shape)} by {spelt(weight.shape)}", flops, "convolution", True)


def _backward(_: Any, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Counted:
    """The last argument says which gradients are wanted. The first two each cost a forward pass."""
    forward = _forward(grad, x, weight, *rest)
    return forward._replace(flops=forward.flops * sum(rest[-1][:2]))


CONVOLUTION = Operator("convolution", counted={"convolution": _forward, "convolution_backward": _backward})
