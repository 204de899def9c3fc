import random

import pytest
import torch
from torch.nn import functional

from dotwise.numerics.judge import normwise
from dotwise.ops.conv.baseline import surely_takes_tf32
from tests.first_rule import Case, check, each_way, randn
from tests.ops.conv.support import LAYOUTS, Layer, channels_last
from tests.support import DEVICE

CASES = {
    "3x3": Case(
        lambda *x: functional.conv2d(*x, padding=1),
        lambda: [randn(16, 512, 32, 32), randn(512, 512, 3, 3), randn(512)],
    ),
    "strided, channels last": Case(
        lambda *x: functional.conv2d(*x, stride=2, padding=1),
        lambda: [channels_last(randn(16, 256, 48, 48)), channels_last(randn(512, 256, 3, 3))],
    ),
    "transposed": Case(
        lambda *x: functional.conv_transpose1d(*x, stride=2),
        lambda: [randn(8, 512, 2048), randn(512, 256, 4)],
    ),
    "grouped": Case(
        lambda *x: functional.conv2d(*x, padding=1, groups=8),
        lambda: [randn(16, 512, 32, 32), randn(512, 64, 3, 3)],
        routed=False,
    ),
    "few filters, whose gradient cuDNN keeps out of TF32": Case(
        lambda *x: functional.conv2d(*x, padding=1),
        lambda: [randn(64, 512, 32, 32), randn(64, 512, 3, 3)],
        routed=False,
    ),
    "depthwise": Case(
        lambda *x: functional.conv2d(*x, stride=2, padding=2, groups=96),
        lambda: [randn(32, 96, 56, 56), randn(96, 1, 5, 5), randn(96)],
    ),
    "depthwise, channels last": Case(
        lambda *x: functional.conv2d(*x, padding=3, groups=96),
        lambda: [channels_last(randn(32, 96, 28, 28)), randn(96, 1, 7, 7)],
    ),
    "volume": Case(
        lambda *x: functional.conv3d(*x, padding=1),
        lambda: [randn(4, 128, 16, 16, 16), randn(128, 128, 3, 3, 3)],
        routed=False,
    ),
}


@each_way(CASES)
def test_a_convolution_is_never_less_right_than_pytorch(fast, name, way):
    check(CASES[name], way)


def drawn_layer(draw):
    """It has between 8 and 64 GFLOP, which is enough to be routed against TF32."""
    while True:
        sizes = draw.choice([(2048,), (16000,), (7, 7), (14, 14), (32, 32), (56, 56), (128, 128)])
        channels, filters = draw.choices([128, 130, 192, 255, 256, 320, 512, 1024], k=2)
        batch, taps, stride = (
            draw.choice([1, 2, 4, 16, 64]),
            draw.choice([1, 3, 3, 5, 7]),
            draw.choice([1, 2]),
        )
        flops = 2 * batch * channels * filters * (taps * sizes[0]) ** len(sizes)
        if 2**33 < flops < 2**36 and batch * max(channels, filters) * sizes[0] ** len(sizes) < 2**24:
            return Layer(
                (batch, channels, *sizes), filters, taps, stride, taps // 2, 1, 1, draw.random() < 0.2
            )


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_cudnn_takes_tf32_wherever_the_route_counts_on_that(fast, seed):
    draw = random.Random(seed)
    for layer in (drawn_layer(draw) for _ in range(12)):
        tensors = layer.draw(DEVICE, LAYOUTS[draw.choice(["first", "last"])])
        results = []
        for tf32 in (True, False):
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
                results.append(layer.passes(*tensors)[:3])
        for problem, coarse, fine in zip(layer.problems(tensors), *results, strict=True):
            # Rounding both operands to TF32 errs by 2^-11 times about 0.6.
            assert normwise([coarse], [fine.double()]) > 2**-13 or not surely_takes_tf32(problem), problem
