"""Time each pass of drawn layers under the drop-in, beside cuDNN's float32, and hold each to its bound.

    python -m scripts.sweep_convolution [LEVEL]

At "high" the peer is cuDNN's TF32. It exits with 1 if any is slower by more than both 5% and 10 microseconds.
"""

import random
import sys
from collections.abc import Iterator
from math import prod

import torch

from dotwise.ops.conv.call import Convolution
from dotwise.tools.bench import clock
from scripts.sweeping import Sweep
from tests.ops.conv.support import LAYOUTS, Layer

COUNT, MOST_FLOPS, MOST_VALUES = 200, 2**37, 2**26
CHANNELS = [3, 16, 32, 48, 64, 64, 96, 128, 128, 192, 256, 256, 320, 512, 1024]
SIDES = {1: (6, 15), 2: (2.8, 8), 3: (2.5, 6.5)}
"""The logarithm of an image's side, by its dimensions."""
TAPS = {1: [1, 3, 3, 5, 7, 11], 2: [1, 1, 3, 3, 3, 3, 5, 7], 3: [1, 3, 3, 3]}


def layers(seed: int = 2) -> Iterator[tuple[Layer, str]]:
    """With the layout of each. Sizes are spread evenly in their logarithm."""
    draw = random.Random(seed)
    while True:
        rank, channels, transposed = (
            draw.choice((1, 2, 2, 2, 2, 3)),
            draw.choice(CHANNELS),
            draw.random() < 0.15,
        )
        filters, groups = (
            draw.choice((channels, draw.choice(CHANNELS))),
            draw.choice((*[1] * 10, 4, channels)),
        )
        stride, taps = draw.choice((1, 2) if transposed else (1, 1, 1, 2)), draw.choice(TAPS[rank])
        taps = draw.choice((taps, 2, 4)) if stride > 1 else taps
        dilation = draw.choice((1, 1, 1, 1, 1, 2)) if stride == 1 else 1
        input = int(2 ** draw.uniform(0, 8)), channels, *[int(2 ** draw.uniform(*SIDES[rank]))] * rank
        layer = Layer(input, filters, taps, stride, dilation * (taps - 1) // 2, dilation, groups, transposed)
        layout = draw.choice(("first", "first", "last")) if rank > 1 else "first"
        if channels % groups or filters % groups:
            continue
        output = prod(input) // channels * filters * stride ** (rank if transposed else -rank)
        flops = 2 * (prod(input) if transposed else output) * prod(layer.weight[1:])
        if flops <= MOST_FLOPS and max(prod(input), output) <= MOST_VALUES:
            yield layer, layout


def calls(layer: Layer, layout: str) -> dict[str, Convolution]:
    forward, backward = layer.arguments(*layer.draw("cuda", LAYOUTS[layout]))
    return {
        "forward": Convolution(forward),
        "input": Convolution(backward._replace(wanted=(True, False, False))),
        "weight": Convolution(backward._replace(wanted=(False, True, False))),
    }


def main(level: str = "highest") -> None:
    sweep = Sweep()
    for _, (layer, layout) in zip(range(COUNT), layers(), strict=False):
        for name, call in calls(layer, layout).items():
            # cuDNN keeps the kernel that it first picks. Its slow search matters only where it is our rival.
            unsearched = torch.backends.cudnn.flags(True, benchmark=False, allow_tf32=level != "highest")
            with clock.torch_set_to(level), unsearched:
                route = call.route(None)
                if routed := route.engine == "triton":
                    sweep.hold(call.judge(quick=True).errors(call.run(route), call.bound(route)).share)
                else:
                    call.theirs()
            modes = (lambda: clock.torch_set_to(level)), (lambda: clock.dotwise_set_to(level, None))
            sweep.time(f"{layer}, {layout}, {name}", routed, *((mode, call.theirs) for mode in modes))
    sweep.end()


if __name__ == "__main__":
    main(*sys.argv[1:])
