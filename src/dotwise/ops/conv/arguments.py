"""The arguments of PyTorch's two operators, and the passes that they ask for.

fprop is the forward pass, dgrad the input's gradient, and wgrad the weight's. A forecast is the estimate of a
call's route and time on a GPU, which need not be in this machine. A `Window` holds a layer's stride, padding,
dilation and groups. A `Strided` is a tensor's shape, strides and alignment.
"""

from math import inf, prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dotwise.ops.conv.problem import AXES, Pass, Problem, Window, channels_last
from dotwise.runtime.compat import cudnn
from dotwise.runtime.shapes import Strided, contiguous_strides

MIN_FLOPS = {False: 2**31, True: 2**33}
"""With fewer FLOPs, PyTorch is done before our kernels would be launched. The key tells whether it uses
TF32."""
MIN_VALUES = 2**25
"""An input of this many values is never small."""
DEPTHWISE = 64
"""A FLOP of a depthwise layer counts this many times, since PyTorch's kernels for those are so slow."""

UNKNOWN_LAYOUT = "this PyTorch does not tell how it lays the result out"

Baseline = Literal["cudnn", "blas", "plain"]
"""What PyTorch would run: cuDNN or BLAS, which each have a flag for TF32, or a kernel that has none."""


class Layer(NamedTuple):
    """A call of a convolution, reduced to numbers."""

    problems: tuple[Problem, ...]
    """The passes that the call asks for: one forward, or up to two gradients."""
    bias_stride: int | None
    """The bias's stride, or None if there is no bias."""
    baseline: Baseline
    rough_flops: float
    backward: bool


class OwnFlags(NamedTuple):
    """The cuDNN flags among `_convolution`'s arguments, which override the global ones."""

    cudnn: bool
    tf32: bool


class Arguments(NamedTuple):
    """The arguments of `convolution`, or with a `grad` those of `convolution_backward`."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    grad: Tensor | None = None
    wanted: tuple[bool, ...] = ()
    """Which gradients are wanted: the input's, the weight's and the bias's."""

    @property
    def settings(self) -> tuple:
        """The arguments from the stride to the groups, as both operators take them."""
        return self[3:9]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.input, self.weight, self.bias, self.grad) if x is not None]

    @property
    def channels(self) -> int:
        """The output's channels."""
        return self.weight.shape[1] * self.groups if self.transposed else self.weight.shape[0]

    def by_torch(self, wanted: tuple[bool, ...] | None = None) -> Any:
        """Run the call by PyTorch's operator, for the gradients that are `wanted` or else the call's own."""
        if self.grad is None:
            return torch.convolution(*self[:9])
        given = self.grad, self.input, self.weight, [self.channels], *self.settings
        return torch.ops.aten.convolution_backward.default(*given, wanted or self.wanted)

    def operands(self, kind: Pass) -> tuple[Tensor, Tensor]:
        """Return the two tensors that `Problem.tensors` describes as the operands of this pass."""
        if kind is not Pass.WGRAD:
            return self.input if self.grad is None else self.grad, self.weight
        assert self.grad is not None
        return (self.grad, self.input) if self.transposed else (self.input, self.grad)


def rough_flops(input: Tensor, weight: Tensor) -> float:
    """Return a pass's FLOPs, were the output as large as the input, to compare with `MIN_FLOPS`."""
    values = input.numel()
    if not values or input.ndim < 2:
        return 0
    flops = 2 * values * weight.numel() / input.shape[1] if values < MIN_VALUES else inf
    return flops * DEPTHWISE if weight.shape[1:2] == (1,) else flops


def why_uncovered(given: Arguments) -> str | None:
    """Return why these tensors are PyTorch's whatever their sizes, or None."""
    device = given.input.device
    if given.wanted and given.grad is None:
        return "the output's gradient is undefined"
    for x in given.tensors:
        if x.dtype is not torch.float32:
            return f"only float32 is routed, and this is {x.dtype}"
        if x.device != device or x.layout is not torch.strided:
            return "the tensors are not dense, or are on different devices"
    return None


def describe_layer(given: Arguments, forecast: bool = False) -> Layer | str:
    """Return the layer, or the reason to leave it to PyTorch. A `forecast` assumes an NVIDIA card."""
    input, weight, bias, *_, grad, wanted = given
    try:
        choice = cudnn.backend_of(*given[:9])
    except (RuntimeError, IndexError) as error:
        return str(error)
    if choice is None:
        return UNKNOWN_LAYOUT
    (backend, format), rank = choice, input.ndim - 2
    if not (1 <= rank <= AXES and input.numel() and weight.numel()):
        return "there is nothing to multiply, or no image of one to three dimensions"
    stride, padding, dilation, extra = (tuple(each * (rank // len(each))) for each in (*given[3:6], given[7]))
    shape = _output_shape(given, window := Window(stride, padding, dilation, given.groups), extra)
    limits = map(max, stride, dilation) if given.transposed else [1] * rank
    if min(shape) < 1 or any(map(int.__ge__, extra, limits)) or (grad is not None and grad.shape != shape):
        return "the shapes do not fit"

    baseline: Baseline = (
        "cudnn" if forecast or "Cudnn" in backend else "blas" if "Slow" in backend else "plain"
    )
    own = baseline == "cudnn" and rank > 1
    if not (
        formats := cudnn.result_formats(input, weight, grad, given.transposed) if own else (format, format)
    ):
        return UNKNOWN_LAYOUT
    of_images, of_weight = formats

    def made(sizes: tuple[int, ...], format: torch.memory_format = of_images) -> Strided:
        if format is torch.contiguous_format:
            return Strided(tuple(sizes), contiguous_strides(sizes))
        return channels_last(sizes)

    def problem(kind: Pass, source: Strided, target: Strided, filters: Strided) -> Problem:
        first, second = (target, source) if given.transposed else (source, target)
        return Problem(kind, window, first, second, filters)

    x, w = _strided(input, forecast), _strided(weight, forecast)
    forward, backward = (Pass.DGRAD, Pass.FPROP) if given.transposed else (Pass.FPROP, Pass.DGRAD)
    if grad is None:
        problems = [problem(forward, x, made(shape), w)]
    else:
        y = _strided(grad, forecast)
        problems = [problem(backward, made(x.shape), y, w)] * wanted[0]
        problems += [problem(Pass.WGRAD, x, y, made(w.shape, of_weight))] * wanted[1]
    if not problems:
        return "there is nothing to multiply"
    bias_stride = None if bias is None else bias.stride(0)
    return Layer(tuple(problems), bias_stride, baseline, rough_flops(input, weight), grad is not None)


def count_flops(given: Arguments) -> float:
    """Count the FLOPs of arguments that PyTorch has accepted."""
    if given.transposed or given.grad is not None:
        output = (given.input if given.transposed or given.grad is None else given.grad).shape
    else:
        rank = given.input.ndim - 2
        window = Window._make([*(each * (rank // len(each)) for each in given[3:6]), given.groups])
        output = _output_shape(given, window, (0,) * rank)  # type: ignore[assignment]
    return 2.0 * prod(output) * prod(given.weight.shape[1:]) * sum(given.wanted[:2] or [1])


def _output_shape(given: Arguments, window: Window, extra: tuple[int, ...]) -> tuple[int, ...]:
    """Return the output's shape. `extra` is a transposed layer's output padding."""
    sizes = []
    for size, taps, stride, padding, dilation, more in zip(
        given.input.shape[2:], given.weight.shape[2:], *window[:3], extra, strict=True
    ):
        reach = dilation * (taps - 1) + 1 - 2 * padding
        sizes.append((size - 1) * stride + reach + more if given.transposed else (size - reach) // stride + 1)
    return given.input.shape[0], given.channels, *sizes


def _strided(x: Tensor, forecast: bool) -> Strided:
    """Return a tensor's shape, strides and alignment. A forecast takes it to be aligned."""
    return Strided(tuple(x.shape), x.stride(), forecast or x.data_ptr() % 16 == 0)
