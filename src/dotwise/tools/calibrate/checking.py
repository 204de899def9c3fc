"""Hold every operator's kernels against float64 on one device.

A trial gives a small call, and a route of it on our kernels.

An error's `share` is the worst element's error over what it is allowed.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from typing import NamedTuple

import torch

from dotwise.ops.base import Trial
from dotwise.ops.registry import OPERATORS
from dotwise.runtime.fallback import KernelError

AHEAD = 8
"""The number of trials that run while the one before them is awaited."""


class Verdict(NamedTuple):
    """The names of the kernels that a trial has run, and what was wrong, or None."""

    kernels: frozenset[str]
    fault: str | None


def find_trials(device: torch.device) -> list[Trial]:
    return [trial for operator in OPERATORS for trial in operator.trials(device)]


def check(trials: list[Trial]) -> Iterator[Verdict]:
    """Yield each trial's verdict. Each runs in a thread, so that their kernels compile side by side."""
    with ThreadPoolExecutor(AHEAD) as pool:
        started: deque[Callable[[], Verdict]] = deque()
        for trial in trials:
            started.append(_start(trial, pool))
            if len(started) > AHEAD:
                yield started.popleft()()
        yield from (finish() for finish in started)


def _start(trial: Trial, pool: ThreadPoolExecutor) -> Callable[[], Verdict]:
    """Start a trial, and return a function that waits for its verdict.

    Data are drawn in this thread, and so are the same each time.
    """
    try:
        call, route = trial()
    except KernelError as error:
        return partial(_unbuilt, error)
    judge, result = call.judge(quick=False), pool.submit(call.run, route)

    def finish() -> Verdict:
        try:
            errors = judge.errors(result.result(), call.bound(route) or 0.0)
        except KernelError as error:
            return _unbuilt(error)
        share = errors.share if errors else inf
        fault = None if share <= 1 else f"{call} has {share:.3g} times the allowed error, with {route.plan}"
        return Verdict(route.plan.kernels, fault)

    return finish


def _unbuilt(error: KernelError) -> Verdict:
    return Verdict(error.failure.kernels, str(error))
