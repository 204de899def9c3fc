"""Time several ways to do one thing by the wall clock, in turns.

A contender is one way to run a case, such as PyTorch's float32 or dotwise.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from math import ceil
from statistics import median

import torch

from dotwise.override.scopes import enabled

BURST = 0.08
"""Seconds of calls back to back. An untimed burst comes before each timed one: a GPU lowers its clock to
hold its power, and each contender must run at the clock that it causes, not at the one before's."""

Way = tuple[Callable[[], AbstractContextManager[None]], Callable[[], object]]
"""A way to run a call: a context to run it in, and the call."""


def time_in_turns(ways: list[Way], device: torch.device, rounds: int, in_step: bool = True) -> list[float]:
    """Time the ways in turns, and return the median seconds of one call of each.

    Unless they must stay `in_step`, a call that outlasts two bursts is timed only once. It must be warm.
    """
    counts, samples = [], list[list[float]]()
    for context, run in ways:
        with context():
            is_long = (first := _seconds(run, 1, device)) > 2 * BURST and not in_step
            counts.append(0 if is_long else ceil(BURST / _seconds(run, 3, device)))
            samples.append([first] * is_long)
    for _ in range(rounds):
        for (context, run), count, times in zip(ways, counts, samples, strict=True):
            if count:
                with context():
                    _seconds(run, count, device)
                    times.append(_seconds(run, count, device))
    return [median(times) for times in samples]


@contextmanager
def torch_set_to(level: str) -> Iterator[None]:
    """Set PyTorch's flags to a level, which the benchmark may do since it is a program and not the library.

    cuDNN times its own kernels and takes the fastest, with TF32 at any level but the highest.
    """
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=level != "highest"):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextmanager
def dotwise_set_to(level: str, precision: str | None) -> Iterator[None]:
    """Set PyTorch to that level, and switch the drop-in on at that precision."""
    with torch_set_to(level), enabled(precision):
        yield


def _seconds(run: Callable[[], object], count: int, device: torch.device) -> float:
    """Return the mean seconds of `count` calls, with the device idle before and after them."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / count
