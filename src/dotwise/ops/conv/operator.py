"""The record of convolutions. PyTorch's two operators are all that eager mode and Inductor call."""

from typing import Any

from torch import Tensor

from dotwise.ops.base import Operator, Taken
from dotwise.ops.conv.arguments import MIN_FLOPS, Arguments, rough_flops
from dotwise.ops.conv.call import Convolution
from dotwise.ops.conv.cases import BENCHMARK, trials
from dotwise.runtime import compat
from dotwise.runtime.settings import convolution_setting


def _forward(*arguments: Any) -> Convolution:
    return Convolution(Arguments(*arguments))


def _backward(grad: Tensor, input: Tensor, weight: Tensor, _: object, *rest: Any) -> Convolution:
    return Convolution(Arguments._make((input, weight, None, *rest[:-1], grad, tuple(rest[-1]))))


def _is_small(input: Tensor, weight: Tensor, *_: object) -> bool:
    """For PyTorch's kernel as it is set."""
    flops = rough_flops(input, weight)
    # The smallest calls are spared the reading of the flag.
    return flops < MIN_FLOPS[False] or flops < MIN_FLOPS[convolution_setting("cuda", None) == "tf32"]


def _is_small_backward(grad: Tensor, input: Tensor, weight: Tensor, *_: object) -> bool:
    return _is_small(input, weight)


CONVOLUTION = Operator(
    "convolution",
    {
        "convolution": Taken(_forward, _is_small, compat.convolve),
        "convolution_backward": Taken(_backward, _is_small_backward),
    },
    benchmark=BENCHMARK,
    trials=trials,
    setting=convolution_setting,
)
