"""A scheme's convolution in PyTorch operations, for devices that run no kernels.

A value is faint if it is so small beside the largest of its row that its pieces lose bits. A row's shift is
the exponent of the power of two by which the split scales it. A scheme's `order` lists the pairs of pieces to
multiply. wgrad is the weight's gradient, and dgrad the input's.
"""

import torch
from torch import Tensor

from dotwise.numerics.schemes import Scheme
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.ops.conv.pytorch import convolve
from dotwise.split import host


def by_pieces(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, scheme: Scheme) -> Tensor:
    """Run the pass with the kernels' scales, pieces and guard, and with its sums in float64."""
    groups, is_wgrad = problem.window.groups, problem.kind is Pass.WGRAD
    # With the groups as a dimension, each operand has a scale for every index of the two that are `kept`.
    first = _Operand(a, 1, groups, (1, 2) if is_wgrad else (0, 1), scheme)
    if is_wgrad:
        second = _Operand(b, 1, groups, (1, 2), scheme)
    else:
        second = _Operand(b, 0, groups, (0, 2) if problem.kind is Pass.DGRAD else (0, 1), scheme)
    total = sum(convolve(problem, first.pieces[i], second.pieces[j]) for i, j in scheme.order)
    assert isinstance(total, Tensor)

    # The result, as groups of filters by channels, or as images by groups of channels.
    grouped, pixels = total.unflatten(int(not is_wgrad), (groups, -1)), [1] * (a.ndim - 2)
    if is_wgrad:
        rows = first.statistics((groups, 1, -1, *pixels))
        columns = second.statistics((groups, -1, 1, *pixels))
    else:
        rows, columns = first.statistics((-1, groups, 1, *pixels)), second.statistics((groups, -1, *pixels))
        ones = total.new_ones(groups, 1, *b.shape[2:])
        faint, terms = (convolve(problem, x.sum(2).double(), ones)[:, :, None] for x in first.marks)
        rows = rows._replace(faint=faint, terms=terms)
    grouped /= host.power_of_two(rows.shift).double() * host.power_of_two(columns.shift).double()
    # The guard sums an element again if it has a single term, or if faint values may have spoiled it.
    again = torch.logical_or(*host.judge_elements(grouped.float(), rows, columns, problem.k, scheme))
    if again.any():
        total = torch.where(again.reshape(total.shape), convolve(problem, a.double(), b.double()), total)
    return total.float() if bias is None else total.float() + bias.view(-1, *pixels)


class _Operand:
    """An operand's pieces, with a scale for each index of the two dimensions that are `kept`."""

    def __init__(self, x: Tensor, grouped: int, groups: int, kept: tuple[int, int], scheme: Scheme) -> None:
        x, self._summed = x.unflatten(grouped, (groups, -1)), [i for i in range(x.ndim + 1) if i not in kept]
        amaxes = x.nan_to_num(0, 0, 0).abs().amax(self._summed, keepdim=True)
        # Each largest magnitude stands for its row, as a row of one value.
        self._shift = host.row_statistics(amaxes.reshape(-1, 1), scheme, depth=1).shift.view(amaxes.shape)
        self.pieces = [each.flatten(grouped, grouped + 1) for each in host.cut(x, self._shift, scheme)]
        strong = x.isfinite() & ((x * host.power_of_two(self._shift)).abs() >= scheme.faint)
        self.marks = (x != 0) & ~strong, x != 0
        """Masks of the faint values, among which are Inf and NaN, and of the nonzero values."""

    def statistics(self, shape: tuple[int, ...]) -> host.RowStatistics:
        """Return each scale's exponent and its counts of faint values and of terms, in that shape."""
        faint, terms = (each.sum(self._summed, dtype=torch.float64).view(shape) for each in self.marks)
        # Every row counts as finite, and its weight, the sum of its magnitudes, is unknown.
        return host.RowStatistics(
            self._shift.view(shape), faint, terms, finite=faint >= 0, weight=faint + torch.inf
        )
