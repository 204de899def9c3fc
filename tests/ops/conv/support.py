"""Layers to test, and their three passes held against float64 on the CPU."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch

import dotwise
from dotwise.hardware import Gpu
from dotwise.numerics.bounds import U, relative_bound, underflow_bound
from dotwise.numerics.schemes import SCHEMES
from dotwise.ops.conv.arguments import Arguments, describe_layer
from dotwise.ops.conv.grid import find_grids
from dotwise.ops.conv.plan import make_plans
from tests.support import NAN


class Layer(NamedTuple):
    input: tuple
    filters: int
    taps: int | tuple = 3
    stride: int | tuple = 1
    padding: int | tuple = 1
    dilation: int | tuple = 1
    groups: int = 1
    transposed: bool = False
    output_padding: int | tuple = 0

    def each(self, value):
        return list(value) if isinstance(value, tuple) else [value] * (len(self.input) - 2)

    @property
    def settings(self):
        return *map(self.each, self[3:6]), self.transposed, self.each(self.output_padding), self.groups

    @property
    def weight(self):
        outer, inner = (self.input[1], self.filters) if self.transposed else (self.filters, self.input[1])
        return outer, inner // self.groups, *self.each(self.taps)

    def __call__(self, input, weight, bias=None):
        return torch.convolution(input, weight, bias, *self.settings)

    def draw(self, device="cpu", layout=lambda x: x):
        """The input, the weight, the bias and the output's gradient."""
        output = self(*(torch.empty(each, device="meta") for each in (self.input, self.weight))).shape
        input, weight, grad = (
            layout(torch.randn(x, device=device)) for x in (self.input, self.weight, output)
        )
        return [input, weight, torch.randn(2 * self.filters, device=device)[1::2], grad]

    def passes(self, input, weight, bias, grad):
        """The output, and the gradients of the input, the weight and any bias."""
        leaves = [x.detach().requires_grad_() for x in (input, weight, bias) if x is not None]
        output = self(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, grad)

    def arguments(self, input, weight, bias, grad):
        """Of the forward and of the backward pass."""
        return (
            Arguments(input, weight, bias, *self.settings),
            Arguments(input, weight, None, *self.settings, grad, (True, True, False)),
        )

    def problems(self, tensors):
        return [x for each in self.arguments(*tensors) for x in describe_layer(each, forecast=True).problems]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gaps(x):
    """Unaligned, with NaN between its values."""
    frame = torch.full((*x.shape[:-1], 2 * x.shape[-1] + 1), NAN, device=x.device)
    return frame[..., 1::2].copy_(x)


LAYOUTS = {
    "first": lambda x: x,
    "last": channels_last,
    "gaps": with_gaps,
    "last, with gaps": lambda x: with_gaps(x.movedim(1, -1)).movedim(-1, 1),
}


def assert_right(found, layer, tensors, scheme="fp16x3"):
    """The product's bound for each element, with Inf and NaN just where float64 has them."""
    wide = [x if x is None else x.detach().cpu().double() for x in tensors]
    exact, sizes = layer.passes(*wide), layer.passes(*(x if x is None else x.abs() for x in wide))
    taps, images = prod(layer.weight[2:]), tensors[0 if layer.transposed else 3]
    ks = (layer.input[1] // layer.groups * taps, layer.filters // layer.groups * taps, images[:, 0].numel())
    for name, actual, right, size, k in zip(
        ("output", "input", "weight"), found, exact, sizes, ks, strict=False
    ):
        actual, allowed = actual.cpu(), (relative_bound(SCHEMES[scheme], k) + U) * size + underflow_bound(k)
        assert (actual.shape, actual.dtype) == (right.shape, torch.float32)
        good = (right.isfinite() & ((actual - right).abs() <= allowed)) | (actual == right.float())
        good |= actual.isnan() & right.isnan()
        assert good.all(), f"{name}: {(~good).sum()} are wrong, as {actual[~good][0]} for {right[~good][0]}"


def check(layer, tensors, precision="fp16x3", scheme=None):
    with dotwise.enabled(precision):
        found = layer.passes(*tensors)
    assert_right(found, layer, tensors, scheme or precision)
    return found


def plans_for(problem, scheme, target):
    """One for each tile."""
    plans = make_plans(problem, find_grids(problem), SCHEMES[scheme], Gpu(target, 1))
    return list(dict.fromkeys(replace(each, slices=1 + 2 * each.is_wgrad) for each in plans))
