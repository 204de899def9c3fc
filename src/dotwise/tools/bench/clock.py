"""Time several ways to do one thing by the wall clock, in turns."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from math import ceil
from statistics import median

import torch

BURST = 0.08
"""Seconds of calls back to back. An untimed burst comes before each timed one: a GPU lowers its clock to
hold its power, and each contender must run at the clock that it causes, not at the one before's."""

Way = tuple[Callable[[], AbstractContextManager[None]], Callable[[], object]]
"""What to run under, and what to run."""


def alternate(ways: list[Way], device: torch.device, rounds: int) -> list[float]:
    """The median seconds of one call of each."""
    counts = []
    for context, run in ways:
        with context():
            run()
            counts.append(ceil(BURST / _seconds(run, 3, device)))
    samples: list[list[float]] = [[] for _ in ways]
    for _ in range(rounds):
        for (context, run), count, times in zip(ways, counts, samples, strict=True):
            with context():
                _seconds(run, count, device)
                times.append(_seconds(run, count, device))
    return [median(times) for times in samples]


@contextmanager
def torch_set_to(level: str) -> Iterator[None]:
    """The benchmark is a program, not the library: it sets PyTorch's flag to time PyTorch under it."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _seconds(run: Callable[[], object], count: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / count
