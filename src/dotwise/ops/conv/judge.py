"""The float64 reference of a convolution's passes.

A judge holds a result's exact values in float64, and the magnitudes that its error bound multiplies. fprop is
the forward pass, dgrad the input's gradient, and wgrad the weight's. A problem's `tensors` are its two
operands and its result. A judge's `pick` takes the judged elements from a whole result. Its `slack` is the
error that is allowed beyond the bound, and an element is `comparable` unless float32 may overflow there.

`U` is float32's unit roundoff.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.numerics.bounds import U, underflow_bound
from dotwise.numerics.judge import Judge
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.ops.conv.pytorch import convolve


class Sample(NamedTuple):
    """The most images, and channels or filters of a group, that a judge holds."""

    images: int | None = None
    channels: int | None = None


def judge_pass(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, sample: Sample) -> Judge:
    """Return the judge of a sample of one pass's result, from its two operands."""
    groups, result = problem.window.groups, problem.tensors[2].shape

    def draw(count: int, most: int | None, times: int = 1) -> Tensor:
        """Draw a sample of indices, at the same places in each of `times` groups."""
        order = torch.randperm(count // times, generator=torch.Generator().manual_seed(0), device="cpu")
        return (
            (torch.arange(0, count, count // times, device="cpu")[:, None] + order[:most])
            .flatten()
            .to(a.device)
        )

    if problem.kind is Pass.WGRAD:
        outer, inner = draw(result[0], sample.channels, groups), draw(result[1], sample.channels)
        a, b = a[:, draw(a.shape[1], sample.channels, groups)], b[:, outer]
    else:
        outer, inner = draw(result[0], sample.images), draw(result[1], sample.channels, groups)
        a, b = a[outer], b[inner] if problem.kind is Pass.FPROP else b[:, draw(b.shape[1], sample.channels)]
    a, b = a.double(), b.double()
    exact, size = convolve(problem, a, b), convolve(problem, a.abs(), b.abs())
    added = exact.new_zeros(()) if bias is None else bias[inner].double().view(-1, *[1] * (a.ndim - 2))
    whole = size + added.abs()
    slack = underflow_bound(problem.k) + 2 * U * whole * (bias is not None)
    return Judge(
        exact + added, size, slack, whole.float().isfinite(), pick=lambda x: x[outer[:, None], inner]
    )


def join_judges(judges: Sequence[Judge], places: Sequence[int | None]) -> Judge:
    """Join the judges of the passes that a call's result holds at these places. None stands for a lone
    result.

    The bound has two parts for each pass: an element's own terms, and the largest element's. PyTorch's kernel
    may use Winograd's method or an FFT, and keeps only the second.
    """

    def flat(tensors: Any) -> Tensor:
        return torch.cat([each.flatten() for each in tensors])

    def pick(result: Any) -> Tensor:
        return flat(x.pick(result if i is None else result[i]) for x, i in zip(judges, places, strict=True))

    parts = (
        flat(part if each is own else torch.zeros_like(each.size) for each in judges)
        for own in judges
        for part in (own.size, own.size.nan_to_num(0, 0).max().expand_as(own.size))
    )
    exact, size, slack, comparable = (
        flat(getattr(each, name) for each in judges) for name in ("exact", "size", "slack", "comparable")
    )
    return Judge(exact, size, slack, comparable, pick, tuple(parts))
