"""Time each contender by the wall clock, and hold its result against float64.

A contender is one way to compute a case, such as PyTorch's kernel or ours. `U` is float32's unit roundoff.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import isfinite

import torch

from dotwise.numerics.bounds import U
from dotwise.ops.base import Call, Case, Contender
from dotwise.tools.bench.clock import Way, dotwise_set_to, time_in_turns, torch_set_to

# This is the number of timed rounds of each case, of which the median counts.
ROUNDS = 3


@dataclass(frozen=True)
class Figures:
    """One contender's speed and error on one case."""

    name: str
    microseconds: float
    tflops: float
    speedup: float
    """The speed-up over the first contender."""
    error: float | None
    """The normwise error, or None if the result has Inf or NaN where float32 can hold the right value."""
    worst: float | None
    """The worst element's error, in units of 2^-24 |A||B|."""


@dataclass(frozen=True)
class Result:
    """The figures of all contenders on one case."""

    name: str
    a_shape: tuple[int, ...]
    b_shape: tuple[int, ...]
    """The shapes of the first two operands."""
    route: str
    """The scheme that dotwise took, or "torch"."""
    figures: list[Figures]
    floor_microseconds: float | None = None
    """The least that dotwise's products, or its traffic, could take at the hardware table's rates."""

    @property
    def ours(self) -> Figures:
        return next(each for each in self.figures if each.name == "dotwise")


def measure(
    case: Case,
    make_call: Callable[..., Call],
    contenders: list[Contender],
    device: torch.device,
    done: Callable[[], None],
) -> Result:
    """Time and judge each contender on one case, and call `done` after each.

    It raises `OverflowError` if no error can be measured.
    """
    operands = case.load(device)
    call = make_call(*operands)
    judge = call.judge(quick=False)
    ways: dict[str, Way] = {}
    errors = []
    for contender in contenders:
        level, precision = contender.setting, contender.drop_in
        context = partial(dotwise_set_to, level, precision) if precision else partial(torch_set_to, level)
        with context():
            if (run := contender.prepare(*operands)) is not None:
                if (found := judge.errors(run(), U)) is None:
                    raise OverflowError("every element of its result overflows float32, or meets Inf or NaN")
                errors.append(found if isfinite(found.normwise) else (None, None))
                ways[contender.name] = (context, run)
        done()
    seconds = time_in_turns(list(ways.values()), device, ROUNDS, in_step=False)
    figures = [
        Figures(name, each * 1e6, call.flops / each / 1e12, seconds[0] / each, *error)
        for name, each, error in zip(ways, seconds, errors, strict=True)
    ]
    level = next((each.setting for each in contenders if each.name == "dotwise"), "highest")
    with torch_set_to(level):
        route = call.route(level)
    shapes, floor = [tuple(x.shape) for x in operands[:2]], call.least_seconds(route)
    taken = route.scheme.name if route.scheme else "torch"
    return Result(case.name, shapes[0], shapes[-1], taken, figures, floor and 1e6 * floor)
