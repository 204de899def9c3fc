"""Each pass of random layers, under the drop-in and by cuDNN: its float32, or at "high" its TF32."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import NamedTuple

import torch

from dotwise.ops.conv.call import Convolution
from dotwise.tools.bench import clock
from scripts.sweep.tally import Tally
from tests.ops.conv.support import LAYOUTS, Layer

MOST_FLOPS, MOST_VALUES = 2**37, 2**26
CHANNELS = [3, 16, 32, 48, 64, 64, 96, 128, 128, 192, 256, 256, 320, 512, 1024]
SIDES = {1: (6, 15), 2: (2.8, 8), 3: (2.5, 6.5)}
"""The logarithm of an image's side, by its dimensions."""
TAPS = {1: [1, 3, 3, 5, 7, 11], 2: [1, 1, 3, 3, 3, 3, 5, 7], 3: [1, 3, 3, 3]}


def layers(draw: random.Random) -> Iterator[tuple[Layer, str]]:
    """Draw layers and their layouts, with sizes that are spread evenly in their logarithm."""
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


class AtLevel(NamedTuple):
    level: str

    def cases(self, draw: random.Random) -> Iterator[tuple[Layer, str]]:
        return layers(draw)

    def check(self, case: tuple[Layer, str]) -> float:
        with self._without_search():
            routes = [(call, call.route(None)) for call in calls(*case).values()]
            errors = (x.judge(quick=True).errors(x.run(y), x.bound(y)) for x, y in routes if y.plan)
            return max((each.share for each in errors), default=0)

    def time(self, case: tuple[Layer, str], tally: Tally) -> None:
        modes = partial(clock.torch_set_to, self.level), partial(clock.dotwise_set_to, self.level, None)
        for name, call in calls(*case).items():
            # cuDNN keeps the kernel that it first picks. Its slow search matters only for the baseline.
            with self._without_search():
                if not (routed := call.route(None).plan is not None):
                    call.run_pytorch()
            tally.time(f"{case}, {name}", routed, *((mode, call.run_pytorch) for mode in modes))

    @contextmanager
    def _without_search(self) -> Iterator[None]:
        unsearched = torch.backends.cudnn.flags(True, benchmark=False, allow_tf32=self.level != "highest")
        with clock.torch_set_to(self.level), unsearched:
            yield
