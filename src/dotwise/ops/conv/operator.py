"""The record of convolutions.

Eager mode and Inductor call `convolution`, which calls `_convolution`. A graph from `torch.jit.trace` holds
the second, with the flags as they stood then, and a frozen one holds the two forms with a ReLU.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from dotwise.ops.base import Operator, Taken
from dotwise.ops.conv.arguments import MIN_FLOPS, Arguments, OwnFlags, rough_flops
from dotwise.ops.conv.call import Convolution
from dotwise.ops.conv.cases import BENCHMARK, trials
from dotwise.runtime.settings import convolution_setting, cudnn_setting


def _forward(*arguments: Any) -> Convolution:
    return Convolution(Arguments(*arguments))


def _with_own_flags(*arguments: Any) -> Convolution:
    """Parse `_convolution`, whose last two arguments stand for cuDNN's switch and its flag for TF32."""
    return Convolution(Arguments(*arguments[:9]), OwnFlags(*arguments[11:]))


def _with_relu(input: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Convolution:
    stride, padding, dilation, groups = window
    given = Arguments(input, weight, bias, stride, padding, dilation, False, [0], groups)
    return Convolution(given, relu=True)


def _with_sum_and_relu(input: Tensor, weight: Tensor, addend: Tensor, alpha: Any, *rest: Any) -> Convolution:
    return replace(_with_relu(input, weight, *rest), addend=(addend, 1 if alpha is None else alpha))


def _backward(grad: Tensor, input: Tensor, weight: Tensor, _: object, *rest: Any) -> Convolution:
    return Convolution(Arguments._make((input, weight, None, *rest[:-1], grad, tuple(rest[-1]))))


def _is_small(input: Tensor, weight: Tensor, *_: object) -> bool:
    """For PyTorch's kernel as it is set."""
    flops = rough_flops(input, weight)
    # The smallest calls are spared the reading of the flag.
    return flops < MIN_FLOPS[False] or flops < MIN_FLOPS[cudnn_setting("cuda", None) == "tf32"]


def _is_small_with_own_flags(input: Tensor, weight: Tensor, *rest: Any) -> bool:
    return rough_flops(input, weight) < MIN_FLOPS[rest[-1]]


def _is_small_backward(grad: Tensor, input: Tensor, weight: Tensor, *_: object) -> bool:
    return _is_small(input, weight)


CONVOLUTION = Operator(
    "convolution",
    {
        "convolution": Taken(_forward, _is_small, hooked=False),
        "_convolution": Taken(_with_own_flags, _is_small_with_own_flags, lambda *arguments: arguments[-1]),
        "cudnn_convolution_relu": Taken(_with_relu, _is_small),
        "cudnn_convolution_add_relu": Taken(_with_sum_and_relu, _is_small),
        "convolution_backward": Taken(_backward, _is_small_backward),
    },
    benchmark=BENCHMARK,
    trials=trials,
    setting=convolution_setting,
)
