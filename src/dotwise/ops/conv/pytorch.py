"""One pass of a convolution by PyTorch's own kernels, in whatever type its operands have."""

import torch
from torch import Tensor

from dotwise.ops.conv.problem import AXES, Pass, Problem
from dotwise.runtime.compat import cudnn

WIDENED = 2**25
"""The rough number of each operand's values that are held in float64 at a time."""


def convolve(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run the pass on operands that may have other numbers of images and channels than the problem's.

    Only a weight's gradient reads PyTorch's flag for cuDNN. The other passes never use TF32 there.
    """
    (*window, groups), rank = problem.window, a.ndim - 2
    axes, none = problem.axes[AXES - rank :], [0] * rank
    spare = [
        x.input + 2 * x.padding - (x.output - 1) * x.stride - (x.taps - 1) * x.dilation - 1 for x in axes
    ]
    if problem.kind is Pass.DGRAD:
        return cudnn.convolve_without_tf32(a, b, bias, *window, True, spare, groups)
    if problem.kind is Pass.FPROP:
        # A transposed convolution's output may be padded by more than a stride.
        result = cudnn.convolve_without_tf32(a, b, bias, *window, False, none, groups)
        for dimension, size in enumerate(problem.output.shape[2:], 2):
            result = result if result.shape[dimension] == size else result.narrow(dimension, 0, size)
        return result
    weight = a.new_empty(b.shape[1], a.shape[1] // groups, *problem.weight.shape[2:])
    turned = any(more >= x.stride for more, x in zip(spare, axes, strict=True))
    given = (
        (a, b, weight, None, *window, True, spare) if turned else (b, a, weight, None, *window, False, none)
    )
    return torch.ops.aten.convolution_backward.default(*given, groups, [False, True, False])[1]


def in_float64(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Run the pass in float64, which no setting of PyTorch's coarsens, and round the result to float32."""
    count = max(WIDENED * len(a) // max(a.numel(), b.numel()), 1)
    if problem.kind is Pass.WGRAD:
        parts = zip(a.split(count), b.split(count), strict=True)
        return sum((convolve(problem, x.double(), y.double()) for x, y in parts), a.new_zeros(())).float()
    filters, added = b.double(), None if bias is None else bias.double()
    return torch.cat([convolve(problem, x.double(), filters, added).float() for x in a.split(count)])


def laid_out(problem: Problem, result: Tensor) -> Tensor:
    """Return the result with the strides that PyTorch would give it."""
    shape, strides, _ = problem.tensors[2]
    return result if result.stride() == strides else result.new_empty_strided(shape, strides).copy_(result)
