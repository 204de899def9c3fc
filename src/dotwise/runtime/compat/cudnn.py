"""Which kernel PyTorch picks for a convolution, the layout of its results, and TF32 for a single call.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
`PRIVATE_FAST_PATHS` is the feature of the private names that only stand in for a slower public function.
"""

from typing import Any

import torch
from torch import Tensor

from dotwise.runtime.compat.feature import PRIVATE_FAST_PATHS, Feature, do_nothing

_CHOOSING = Feature("convolutions are left to PyTorch, at the precision of its own flags")
_SWITCHING = Feature("a convolution that cuDNN would run in TF32 runs in float64")

is_enabled = PRIVATE_FAST_PATHS.bind("torch._C._get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)


@_CHOOSING.or_else(do_nothing)
def backend_of(input: Tensor, weight: Tensor, *rest: Any) -> tuple[str, torch.memory_format] | None:
    """For the arguments of `convolution`, return the name of PyTorch's kernel and its results' format.

    It raises what PyTorch's own checks do.
    """
    backend = torch._C._select_conv_backend(input, weight, *rest)
    if input.ndim == 3:
        input, weight = input.new_empty(1, 1, 1, 1), weight.unsqueeze(2)
    return backend.name, torch._C._conv_determine_backend_memory_format(input, weight, backend)


@_CHOOSING.or_else(do_nothing)
def result_formats(
    input: Tensor, weight: Tensor, grad: Tensor | None, transposed: bool
) -> tuple[torch.memory_format, torch.memory_format] | None:
    """For two or three dimensions, return cuDNN's format for images and that for the weight's gradient.

    PyTorch asks the two operands of each pass. So they differ where one fits both formats, as one pixel does.
    """
    from torch._prims_common import suggest_memory_format

    def format_of(x: Tensor) -> torch.memory_format:
        # PyTorch's function is slow, and channels cannot come last if another stride is smaller.
        return torch.contiguous_format if min(x.stride()) < x.stride(1) else suggest_memory_format(x)

    def joint(*formats: torch.memory_format) -> torch.memory_format:
        return max(formats, key=lambda each: each != torch.contiguous_format)

    def once_contiguous(x: Tensor, format: torch.memory_format) -> torch.memory_format:
        return format_of(x) if x.is_contiguous(memory_format=format) else format

    of_weight = format_of(weight)
    format = joint(format_of(input), of_weight)
    if grad is None:
        return format, format
    of_input = once_contiguous(input, format)
    of_grad = once_contiguous(grad, of_input) if transposed else of_input
    return joint(of_grad, of_weight), joint(of_input, of_grad)


def _in_float64(input: Tensor, weight: Tensor, window: tuple, extra: list[int] | None) -> Tensor:
    *steps, groups = window
    given: tuple = input.double(), weight.double(), None, *steps, extra is not None, extra or [0], groups
    return torch.convolution(*given).float()


@_SWITCHING.or_else(_in_float64)
def convolve_without_tf32(input: Tensor, weight: Tensor, window: tuple, extra: list[int] | None) -> Tensor:
    """Run cuDNN's convolution of two or three dimensions with TF32 off, for this call alone.

    `window` is the stride, padding, dilation and groups. With an `extra` padding it is transposed.
    """
    flags, (stride, padding, dilation, groups) = torch._C, window
    deterministic = flags._get_cudnn_deterministic() or flags._get_deterministic_algorithms()
    rest = stride, dilation, groups, flags._get_cudnn_benchmark(), deterministic, False
    if extra is None:
        return torch.cudnn_convolution(input, weight, padding, *rest)
    return torch.cudnn_convolution_transpose(input, weight, padding, extra, *rest)
