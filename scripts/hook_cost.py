"""Measure what the drop-in costs the host, beside plain PyTorch and beside hooks that only hand calls back.

    python scripts/hook_cost.py [tiny] [routed] [programs]

The ways take turns. A repeated call's figure is its fastest round's, since other work only slows a host.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from math import prod
from operator import sub, truediv
from statistics import fmean, median
from typing import Any

import torch
from torch.nn import functional

import dotwise
from dotwise.ops.registry import OPERATORS
from dotwise.override.slots import Slot
from dotwise.runtime.compat import dispatcher
from dotwise.tools.bench import clock, steps
from dotwise.tools.bench.models import MODELS

ROUNDS, QUEUED, NEW_SHAPES = 20, 25, 100
NOTHING_TO_GAIN = {"bfloat16": 1, "mobilenet": 4, "decoding": 1}
"""Programs of `dotwise bench --models`, and how many of their steps make a round."""
NEW_VARIANT = 5000
"""Microseconds. Only a call that builds a variant takes longer."""
DECODED = 4
"""Tokens. Short rounds are more often undisturbed."""
DEVICE = torch.device("cuda")

Call = Callable[[], Any]
normal = partial(torch.randn, device=DEVICE)


@contextmanager
def empty_hooks() -> Iterator[None]:
    """Put a hook that only hands its arguments back wherever the drop-in has one."""

    def handing_back(slot: Slot) -> Callable:
        return lambda *arguments, **options: slot.original(*arguments, **options)

    def handing_to(steps: Callable, _: Slot) -> Callable:
        return lambda *arguments, **options: steps(*arguments, **options)

    slots = []
    for operator in OPERATORS:
        names = (x for x, taken in operator.taken.items() if taken.hooked)
        slots += [
            Slot(f"aten::{x}", "CUDA", handing_back)
            for x in names
            if dispatcher.has_kernel("aten", x, "CUDA")
        ]
        for name in operator.composites:
            steps = dispatcher.steps_of(dispatcher.overload(name))
            slots += [Slot(f"aten::{name}", x, partial(handing_to, steps)) for x in ("AutogradCUDA", "CUDA")]
    for each in slots:
        each.install()
    try:
        yield
    finally:
        for each in reversed(slots):
            each.remove()


def tiny() -> None:
    x, image, weight = normal(8, 8), normal(1, 8, 8, 8), normal(8, 8, 3, 3)
    options, large = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1), normal(1024, 1024).bfloat16()
    backward = torch.ops.aten.convolution_backward.default
    calls = {
        "addmm": partial(torch.addmm, x[0], x, x),
        "bfloat16 mm": partial(torch.mm, large, large),
        "convolution": partial(functional.conv2d, image, weight, padding=1),
        "its backward pass": partial(backward, image, image, weight, None, *options, (True, False, False)),
        "attention": partial(functional.scaled_dot_product_attention, *[image] * 3),
        "LSTM": partial(torch.nn.LSTM(8, 8, device=DEVICE), x),
    }
    print("Handed back, in microseconds: PyTorch, with empty hooks, under enable()")
    for name, call in calls.items():
        print(name, *(f"{min(each):.1f}" for each in host_times([(x, call) for x in MODES])))


def routed_calls(step: int, memory: torch.Tensor) -> dict[str, tuple[Call, Call | None]]:
    """Return each call as PyTorch's function and as dotwise's. Every `step` has sizes of its own."""

    def take(*shape: int) -> torch.Tensor:
        return memory[: prod(shape)].view(shape)

    x, weight, bias = take(4096 + 3 * step, 1024), take(1024, 1024), take(1024)
    heads = [take(32, 300 + step, 12, 64).transpose(1, 2)] * 3
    image, filters = take(32, 256, 28 + step % 10, 28 + step // 10), take(256, 256, 3, 3)
    attends = functional.scaled_dot_product_attention, dotwise.scaled_dot_product_attention
    return {
        "product": (partial(torch.addmm, bias, x, weight.T), partial(dotwise.linear, x, weight, bias)),
        "attention": (partial(attends[0], *heads), partial(attends[1], *heads)),
        "convolution": (partial(functional.conv2d, image, filters, padding=1), None),
    }


def routed() -> None:
    print("Routed, in microseconds: PyTorch, under enable(), and dotwise's own function")
    memory = normal(2**24)
    for name, (theirs, ours) in routed_calls(0, memory).items():
        ways = [(nullcontext, theirs), (dotwise.enabled, theirs), *[(nullcontext, ours)] * bool(ours)]
        print(name, *(f"{min(each):.1f}" for each in host_times(ways)))
    print("What a new shape adds to a call under enable(): the median, and the mean")
    shapes = [routed_calls(step, memory) for step in range(1, NEW_SHAPES + 1)]
    # The allocator must hold the memory already, or its own time would count.
    torch.empty(2**28, device=DEVICE)
    for name in shapes[0]:
        with dotwise.enabled():
            new, _, known = ([host_time(each[name][0], 1) for each in shapes] for _ in range(3))
        extra = list(map(sub, new, known))
        # The mean leaves out a shape that has waited for a new variant of a kernel.
        print(name, f"{median(extra):.0f} {fmean(x for x in extra if x < NEW_VARIANT):.0f}")


def programs() -> None:
    print("Programs with nothing to gain, in milliseconds: PyTorch, with empty hooks, under enable()")
    print("The last figure is our speed over that with empty hooks, as the median of the rounds' ratios.")
    for name, count in NOTHING_TO_GAIN.items():
        with DEVICE:
            program = MODELS[name].build(False)
        if name == "decoding":
            program = replace(program, inputs=(program.inputs[0][:, :DECODED],))
        step = partial(steps._step(program, None), name)
        times = _, hooked, ours = host_times([(x, step) for x in MODES], count, 1, 2 * ROUNDS)
        print(name, *(f"{median(x) / 1e3:.2f}" for x in times), f"{median(map(truediv, hooked, ours)):.3f}")


def host_times(
    ways: list[clock.Way], count: int = QUEUED, warming: int = QUEUED, rounds: int = ROUNDS
) -> list[list[float]]:
    """Return each way's microseconds for a call, round by round."""
    samples: list[list[float]] = [[] for _ in ways]
    for _ in range(rounds):
        for (mode, call), times in zip(ways, samples, strict=True):
            with mode():
                host_time(call, warming)
                times.append(host_time(call, count))
    return samples


def host_time(call: Call, count: int) -> float:
    """Return the microseconds that the host takes to queue one call. It never waits for the card."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count * 1e6


MODES = nullcontext, empty_hooks, dotwise.enabled

if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    parts = {each.__name__: each for each in (tiny, routed, programs)}
    for part in sys.argv[1:] or parts:
        parts[part]()
