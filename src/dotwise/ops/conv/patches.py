"""Turn a patch embedding into plain products, by copying each patch of the image into a row (im2col).

Its stride equals its filter's size. With so few channels, the convolution kernels would mostly add padding.

fprop is the forward pass, and wgrad the weight's gradient. A `Strided` is a tensor's shape, strides and
alignment.
"""

from math import prod

import torch
from torch import Tensor

from dotwise.ops.conv.problem import Pass, Problem, Window, channels_last
from dotwise.runtime.shapes import Strided, is_dense

FEW_CHANNELS = 16
"""With more channels, the convolution kernels take such a layer with no copy."""


def has_patches(problem: Problem) -> bool:
    """Return whether this is fprop or wgrad of a layer whose windows neither overlap nor leave gaps."""
    kind, window, input, output, weight = problem
    if kind is Pass.DGRAD or window.groups > 1 or input.shape[1] > FEW_CHANNELS or problem.taps == 1:
        return False
    tiles = all(x.stride == x.taps and not x.padding and x.dilation == 1 for x in problem.axes)
    has_rows = is_dense(weight.shape[1:], weight.strides[1:]) and weight.strides[0] == prod(weight.shape[1:])
    return tiles and has_rows and prod(output.shape[2:]) > 1


def as_one_tap(problem: Problem) -> Problem:
    """Return the pass on the copies that `gather` makes, in which each patch is a pixel of many channels."""
    kind, window, _, output, weight = problem
    (images, _, *pixels), size, ones = output.shape, prod(weight.shape[1:]), (1,) * len(window.stride)
    filters = Strided((weight.shape[0], size, *ones), (size, 1, *ones), weight.aligned)
    output = channels_last(output.shape) if kind is Pass.WGRAD else output
    return Problem(
        kind,
        Window(stride=ones, padding=window.padding, dilation=ones, groups=1),
        channels_last((images, size, *pixels)),
        output,
        filters,
    )


def gather(problem: Problem, input: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Return the patches, each laid out as a filter is, and the weight or the output's gradient."""
    weight, rank = problem.weight, len(problem.window.stride)
    for axis, taps in enumerate(weight.shape[2:], 2):
        input = input.unfold(axis, taps, taps)
    inner = sorted(range(1, 2 + rank), key=lambda axis: -weight.strides[axis])
    patches = input.permute(0, *range(2, 2 + rank), *(axis + rank * (axis > 1) for axis in inner))
    return _copy(patches), _copy(other.movedim(1, -1)) if problem.kind is Pass.WGRAD else other


def count_copied(problem: Problem) -> int:
    """Return the number of values that `gather` copies."""
    return prod(problem.input.shape) + prod(problem.output.shape) * (problem.kind is Pass.WGRAD)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
