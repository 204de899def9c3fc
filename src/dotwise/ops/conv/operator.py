"""The record that tells the drop-in and the tools how to take, count and try convolutions.

Eager mode and Inductor call `convolution`, which calls `_convolution`. So only the second is `hooked`, and
the first is taken in graphs alone. A graph from `torch.jit.trace` holds the second, with the flags as they
stood then, and a frozen one holds the two forms with a ReLU.

A `Taken` holds an operator's parser, its quick test for calls that are too small for our kernels, and any
test of whether the arguments themselves allow TF32. A call is too small under `MIN_FLOPS`, whose key says
whether cuDNN may use TF32.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.base import Operator, Taken
from dotwise.ops.conv.arguments import MIN_FLOPS, Arguments, OwnFlags, rough_flops
from dotwise.ops.conv.call import Convolution
from dotwise.ops.conv.cases import BENCHMARK, trials
from dotwise.runtime.compat import cudnn, flags
from dotwise.runtime.settings import convolution_setting, cudnn_setting, flag_reader


def _forward(*arguments: Any) -> Convolution:
    return Convolution(Arguments(*arguments))


def _with_own_flags(*arguments: Any) -> Convolution:
    """Parse `_convolution`, whose last two arguments stand for cuDNN's switch and its flag for TF32."""
    return Convolution(Arguments(*arguments[:9]), OwnFlags(*arguments[11:]))


def _with_relu(input: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Convolution:
    """Parse `cudnn_convolution_relu`."""
    stride, padding, dilation, groups = window
    given = Arguments(
        input, weight, bias, stride, padding, dilation, transposed=False, output_padding=[0], groups=groups
    )
    return Convolution(given, relu=True)


def _with_sum_and_relu(input: Tensor, weight: Tensor, addend: Tensor, alpha: Any, *rest: Any) -> Convolution:
    """Parse `cudnn_convolution_add_relu`."""
    return replace(_with_relu(input, weight, *rest), addend=(addend, 1 if alpha is None else alpha))


def _backward(grad: Tensor, input: Tensor, weight: Tensor, _: object, *rest: Any) -> Convolution:
    """Parse `convolution_backward`, whose last argument says which gradients are wanted."""
    return Convolution(Arguments._make((input, weight, None, *rest[:-1], grad, tuple(rest[-1]))))


def _is_small(input: Tensor, weight: Tensor, *_: object) -> bool:
    """Return whether no level takes this call, given cuDNN's flag for TF32."""
    if input.dtype is not torch.float32:
        return True
    flops = rough_flops(input, weight)
    # The smallest calls are spared the reading of the flag.
    return flops < MIN_FLOPS[False] or flops < MIN_FLOPS[cudnn_setting("cuda", precision=None) == "tf32"]


def _is_small_with_own_flags(input: Tensor, weight: Tensor, *rest: Any) -> bool:
    """Return whether no level takes a call of `_convolution`, whose last argument allows TF32."""
    return input.dtype is not torch.float32 or rough_flops(input, weight) < MIN_FLOPS[rest[-1]]


def _is_small_backward(grad: Tensor, input: Tensor, weight: Tensor, *_: object) -> bool:
    return _is_small(input, weight)


def _flags(device_type: str) -> Callable[[], tuple] | None:
    """Return what reads a GPU's flags. On a CPU, the result's strides depend on more than any flags."""
    read, precision, is_enabled = flag_reader(device_type), flags.fp32_precision, cudnn.is_enabled
    return (lambda: (read(), precision("cuda", "conv"), is_enabled())) if device_type == "cuda" else None


_taken = partial(Taken, flags=_flags)

OPERATOR = Operator(
    "convolution",
    taken={
        "convolution": _taken(_forward, _is_small, hooked=False),
        "_convolution": _taken(_with_own_flags, _is_small_with_own_flags, lambda *arguments: arguments[-1]),
        "cudnn_convolution_relu": _taken(_with_relu, _is_small),
        "cudnn_convolution_add_relu": _taken(_with_sum_and_relu, _is_small),
        "convolution_backward": _taken(_backward, _is_small_backward),
    },
    benchmark=BENCHMARK,
    trials=trials,
    setting=convolution_setting,
)
