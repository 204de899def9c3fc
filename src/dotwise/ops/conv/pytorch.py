"""One pass of a convolution by PyTorch's own kernels, in whatever type its operands have.

fprop is the forward pass, dgrad the input's gradient, and wgrad the weight's.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dotwise.ops.conv.problem import AXES, Pass, Problem, Window
from dotwise.runtime.compat import cudnn

WIDENED = 2**25
"""The rough number of each operand's values that are held in float64 at a time."""


def convolve(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run the pass on operands that may have other numbers of images and channels than the problem's."""
    # A window starts with its stride, padding and dilation.
    window, groups, rank = problem.window[:3], problem.window.groups, a.ndim - 2
    axes, none, spare = problem.axes[AXES - rank :], [0] * rank, _spare(problem)
    if problem.kind is Pass.DGRAD:
        return torch.convolution(a, b, bias, *window, transposed=True, output_padding=spare, groups=groups)
    if problem.kind is Pass.FPROP:
        # A transposed convolution's output may be padded by more than a stride.
        result = torch.convolution(a, b, bias, *window, transposed=False, output_padding=none, groups=groups)
        for dimension, size in enumerate(problem.output.shape[2:], 2):
            result = result if result.shape[dimension] == size else result.narrow(dimension, 0, size)
        return result
    weight = a.new_empty(b.shape[1], a.shape[1] // groups, *problem.weight.shape[2:])
    turned = any(more >= x.stride for more, x in zip(spare, axes, strict=True))
    given = (
        (a, b, weight, None, *window, True, spare) if turned else (b, a, weight, None, *window, False, none)
    )
    return torch.ops.aten.convolution_backward.default(*given, groups, [False, True, False])[1]


def without_tf32(problem: Problem) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """Return a function that runs fprop or dgrad by cuDNN's float32. wgrad has no such switch."""
    window, extra = problem.window, _spare(problem) if problem.kind is Pass.DGRAD else None
    if is_line := len(window.stride) == 1:
        window = Window((1, *window.stride), (0, *window.padding), (1, *window.dilation), window.groups)
        extra = extra and [0, *extra]
    spread = (-1, *[1] * len(problem.window.stride))

    def run(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        if is_line:
            images, filters = a.contiguous().unsqueeze(2), b.unsqueeze(2)
            result = cudnn.convolve_without_tf32(images, filters, window, extra)[:, :, 0]
        else:
            result = cudnn.convolve_without_tf32(a, b, window, extra)
        return result if bias is None else result.add_(bias.view(spread))

    return run


def in_float64(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Run the pass in float64, which no setting of PyTorch's coarsens, and round the result to float32."""
    count = max(WIDENED * len(a) // max(a.numel(), b.numel()), 1)
    if problem.kind is Pass.WGRAD:
        parts = zip(a.split(count), b.split(count), strict=True)
        return sum((convolve(problem, x.double(), y.double()) for x, y in parts), a.new_zeros(())).float()
    filters, added = b.double(), None if bias is None else bias.double()
    return torch.cat([convolve(problem, x.double(), filters, added).float() for x in a.split(count)])


def _spare(problem: Problem) -> list[int]:
    """Return how many places at the end of each axis of the padded input no window reaches."""
    axes = problem.axes[AXES - len(problem.window.stride) :]
    return [x.input + 2 * x.padding - (x.output - 1) * x.stride - (x.taps - 1) * x.dilation - 1 for x in axes]
