"""A pass of a convolution, reduced to numbers.

`input` and `output` are those of an ordinary convolution. A transposed one is the same convolution run
backwards, so its own input is `output` here. Either way the weight's sizes are the output's channels, the
input's channels in a group, and the taps.

A tap is one position of the filter. A `Strided` is a tensor's shape, strides and alignment.
"""

from collections.abc import Sequence
from enum import Enum
from math import prod
from typing import NamedTuple

from dotwise.runtime.shapes import Strided, contiguous_strides

AXES = 3
"""Images with fewer dimensions get leading ones of size 1."""


class Pass(Enum):
    """Which of the output, the input's gradient and the weight's gradient is computed."""

    FPROP = "fprop"
    """A forward pass, or the input gradient of a transposed convolution."""
    DGRAD = "dgrad"
    """An input gradient, or the forward pass of a transposed convolution."""
    WGRAD = "wgrad"


class Window(NamedTuple):
    """How a filter moves over an image, with a value for each of the call's own dimensions."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Axis(NamedTuple):
    """Output place o and tap t meet input place o * stride + t * dilation - padding."""

    input: int
    output: int
    taps: int
    stride: int
    padding: int
    dilation: int


class Images(NamedTuple):
    """A tensor as images in groups of channels. A filter is an image too, whose pixels are its taps."""

    number: int
    channels: int
    """The number of channels in a group."""
    sizes: tuple[int, ...]
    image_stride: int
    group_stride: int
    channel_stride: int
    strides: tuple[int, ...]
    aligned: bool

    @property
    def pixels(self) -> int:
        return prod(self.sizes)

    def swapped(self) -> "Images":
        """Return the tensor with its images as channels, and its channels as images."""
        return self._replace(
            number=self.channels,
            channels=self.number,
            image_stride=self.channel_stride,
            channel_stride=self.image_stride,
        )


class Problem(NamedTuple):
    """One pass, with the shape and strides of each tensor, whether it is read or written."""

    kind: Pass
    window: Window
    input: Strided
    output: Strided
    weight: Strided

    @property
    def tensors(self) -> tuple[Strided, Strided, Strided]:
        """The two operands, and the result."""
        kind, _, input, output, weight = self
        if kind is Pass.WGRAD:
            return input, output, weight
        return (input, weight, output) if kind is Pass.FPROP else (output, weight, input)

    @property
    def images(self) -> tuple[Images, Images, Images]:
        """The two operands and the result as `Images`.

        Each filter of an operand makes one channel of the result.
        """
        (a, b, out), groups, is_wgrad = self.tensors, self.window.groups, self.kind is Pass.WGRAD
        second = _images(b, int(is_wgrad), groups)
        second = second.swapped() if self.kind is Pass.DGRAD else second
        return _images(a, 1, groups), second, _images(out, int(not is_wgrad), groups)

    @property
    def axes(self) -> tuple[Axis, ...]:
        shapes = (x.shape[2:] for x in (self.input, self.output, self.weight))
        own = [Axis(*each) for each in zip(*shapes, *self.window[:3], strict=True)]
        return (*[Axis(1, 1, 1, 1, 0, 1)] * (AXES - len(own)), *own)

    @property
    def taps(self) -> int:
        return prod(self.weight.shape[2:])

    @property
    def k(self) -> int:
        """The number of terms in an element's sum. In dgrad with a stride, some of them are zeros."""
        if self.kind is Pass.WGRAD:
            return prod(self.output.shape) // self.output.shape[1]
        return self.tensors[0].shape[1] // self.window.groups * self.taps

    @property
    def flops(self) -> float:
        return 2.0 * prod(self.output.shape) * prod(self.weight.shape[1:])

    @property
    def bytes(self) -> int:
        """The bytes of the operands and the result."""
        return 4 * (prod(self.input.shape) + prod(self.output.shape) + prod(self.weight.shape))

    @property
    def is_depthwise(self) -> bool:
        """Whether each of several channels has one filter of its own."""
        return self.weight.shape[1] == 1 and self.weight.shape[0] == self.window.groups > 1

    @property
    def is_product(self) -> bool:
        """Whether the filter is one tap that meets every pixel, in one group."""
        if self.taps != 1 or self.window.groups != 1:
            return False
        return all(x[3:5] == (1, 0) and x.input == x.output for x in self.axes)


def channels_last(shape: Sequence[int]) -> Strided:
    """Return the dense layout of that shape in which the channels lie side by side."""
    images, channels, *pixels = shape
    image_stride, *strides, _ = contiguous_strides((images, *pixels, channels))
    return Strided(tuple(shape), (image_stride, 1, *strides))


def _images(x: Strided, grouped: int, groups: int) -> Images:
    """Return a tensor as `Images`, with its dimension `grouped` cut into the groups."""
    sizes = list(x.shape[:2])
    sizes[grouped] //= groups
    strides = x.strides[0], x.strides[grouped] * sizes[grouped], x.strides[1]
    return Images(sizes[0], sizes[1], _led(x.shape[2:], 1), *strides, _led(x.strides[2:], 0), x.aligned)


def _led(values: Sequence[int], filler: int) -> tuple[int, ...]:
    """Pad the values for an image's axes with leading fillers, to three."""
    return (*[filler] * (AXES - len(values)), *values)
