"""Run a filter of one tap, one as large as the image, or a patch embedding as a product of `ops.gemm`.

A tap is one position of the filter. wgrad is the weight's gradient. A problem's `images` describe its two
operands and its result, and its `tensors` are their layouts. A pipeline launches a product's kernels on a, b
and a bias, with alpha and beta. A `Window` holds a layer's stride, padding, dilation and groups. An
`Epilogue` says how a kernel applies the bias, alpha and beta. A `Strided` is a tensor's shape, strides and
alignment.
"""

from collections.abc import Callable
from math import prod

from torch import Tensor

from dotwise.numerics.schemes import Level, Scheme
from dotwise.ops.conv import patches
from dotwise.ops.conv.problem import Images, Pass, Problem, Window
from dotwise.ops.gemm import pipeline
from dotwise.ops.gemm.arguments import result_shape
from dotwise.ops.gemm.problem import Epilogue, describe
from dotwise.ops.gemm.route import Route, route_to_kernels
from dotwise.runtime.machine import Machine
from dotwise.runtime.shapes import Strided, is_dense


def find_route(problem: Problem, precision: Level | Scheme, machine: Machine) -> Route | None:
    """Return the product's best route on the kernels, or None. The caller compares it with cuDNN."""
    if isinstance(precision, Level) and patches.has_patches(problem):
        problem = patches.as_one_tap(problem)
    if not (factors := _as_matrices(problem)):
        return None
    product, shape = describe(*factors), result_shape(factors[0].shape, factors[1].shape)
    # A scheme takes the product whatever it costs, and one for each image may cost much.
    is_costly = isinstance(precision, Scheme) and is_by_image(problem, shape)
    return None if is_costly else route_to_kernels(product, shape, precision, machine)


def is_by_image(problem: Problem, shape: tuple[int, ...]) -> bool:
    """Return whether a product of that shape holds a weight gradient for each image, to be added up."""
    return problem.kind is Pass.WGRAD and len(shape) > 2


def _as_matrices(problem: Problem) -> tuple[Strided, Strided] | None:
    """Return factors whose product lies in memory as the result must, or None if they would need a copy.

    With channels first, wgrad has a pair of factors for each image, and their products must be added up.
    """
    if not (problem := _flattened(problem)).is_product:
        return None
    a, b, out = problem.images
    if problem.kind is Pass.WGRAD:
        # The images' products must not take more memory than the operands.
        is_long = a.pixels * (a.channels + b.channels) >= a.channels * b.channels
        for whole_batch in (True, False) if is_long else (True,):
            if (input := _by_pixel(a, whole_batch)) and (output := _by_pixel(b, whole_batch)):
                return _turned(output), input
        return None
    filters = Strided((b.number, b.channels), (b.image_stride, b.channel_stride), b.aligned)
    images = _by_pixel(a)
    if images is None:
        return None
    return (images, _turned(filters)) if out.channel_stride == 1 else (filters, _turned(images))


def build(problem: Problem, route: Route, bias_stride: int | None, device: int) -> Callable[..., Tensor]:
    """Return a function of the pass's operands and its bias. The kernels need only their addresses."""
    shape, strides, _ = problem.tensors[2]
    filters_first = problem.kind is Pass.WGRAD or _flattened(problem).tensors[2].strides[1] != 1
    epilogue = Epilogue()
    if bias_stride is not None:
        epilogue = Epilogue((0, bias_stride, 0) if filters_first else (0, 0, bias_stride))
    if is_by_image(problem, route.shape):
        launch = pipeline.build(route, device, epilogue)
        return lambda a, b, _: launch((b, a, a), (1.0, 1.0))[0].sum(0).as_strided(shape, strides)
    launch = pipeline.build(route, device, epilogue, layout=(shape, strides))

    def multiply(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        bias = a if bias is None else bias
        return launch((b, a, bias) if filters_first else (a, b, bias), (1.0, 1.0))[0]

    if patches.has_patches(problem):
        return lambda a, b, bias: multiply(*patches.gather(problem, a, b), bias)
    return multiply


def _flattened(problem: Problem) -> Problem:
    """Return a filter that covers the image as one tap of many channels, if the two lie alike in memory."""
    kind, window, input, output, weight = problem
    if problem.taps == 1 or input.shape[1:] != weight.shape[1:] or any(window.padding):
        return problem
    if not is_dense(input.shape[1:], input.strides[1:]) or input.strides[1:] != weight.strides[1:]:
        return problem
    size, ones = prod(input.shape[1:]), (1,) * len(window.stride)
    input, weight = (
        Strided((x.shape[0], size, *ones), (x.strides[0], 1, *ones), x.aligned) for x in (input, weight)
    )
    return Problem(
        kind, Window(stride=ones, padding=window.padding, dilation=ones, groups=1), input, output, weight
    )


def _by_pixel(x: Images, whole_batch: bool = False) -> Strided | None:
    """Return images as a matrix of pixels by channels, for each image or for all, or None if that needs a
    copy."""
    steps = [*[(x.number, x.image_stride)] * whole_batch, *zip(x.sizes, x.strides, strict=True)]
    pixels, stride = 1, 1
    for size, step in reversed(steps):
        if size > 1 and pixels == 1:
            stride = step
        elif size > 1 and step != pixels * stride:
            return None
        pixels *= size
    shape, strides = (x.number, pixels, x.channels), (x.image_stride, stride, x.channel_stride)
    return Strided(shape[whole_batch:], strides[whole_batch:], x.aligned)


def _turned(x: Strided) -> Strided:
    """Swap the last two dimensions."""
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in x[:2])
    return Strided(shape, strides, x.aligned)
