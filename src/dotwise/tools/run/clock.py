"""Times between marks, by a GPU's own clock where there is one. The host never waits for it.

`spin` keeps a stream busy for a number of cycles.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dotwise.runtime.compat import cuda

LONG = 5e-3
"""The seconds from which a time is taken as it is. The wait for a launch is a small part of that."""
MOST_LAUNCH_SECONDS = 5e-4
"""The most that the host takes to launch a call under the report, in seconds."""
CYCLES = 2e9
"""The approximate number of a GPU's cycles in a second."""


class Mark(NamedTuple):
    """A moment on the host's clock or on a GPU's."""

    device: torch.device | None
    """The GPU whose clock it is on, or None for the host."""
    moment: Any
    """The time in seconds on the host, or a CUDA event."""


class Clock:
    """A queue of spans between marks, each of which is read once the GPU has passed its end."""

    def __init__(self) -> None:
        self._gpu: torch.device | None = None
        self._open: deque[tuple[Mark, Mark, Callable[[float], None]]] = deque()

    def mark(self, device: torch.device) -> Mark:
        """Mark this moment. Work on the CPU is marked on the last GPU in use, so that both share one
        clock."""
        self._gpu = device if device.type == "cuda" else self._gpu
        if self._gpu is None:
            return Mark(None, time.perf_counter())
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return Mark(self._gpu, event)

    def hold(self, seconds: float) -> None:
        """Keep the GPU busy while the host queues what follows, so that it is timed with no wait in it."""
        if self._gpu is not None:
            with torch.cuda.device(self._gpu):
                cuda.spin(int(min(seconds, LONG) * CYCLES))

    def between(self, start: Mark | None, end: Mark, tell: Callable[[float], None]) -> None:
        """Have `collect` pass the seconds between two marks to `tell`, unless they are of different
        clocks."""
        if start is not None and start.device == end.device:
            self._open.append((start, end, tell))

    def collect(self, wait: bool = False) -> None:
        """Report the spans that have ended, or with `wait` all of them."""
        while self._open:
            start, end, tell = self._open[0]
            for each in (start, end) if end.device else ():
                if wait:
                    each.moment.synchronize()
                elif not each.moment.query():
                    return
            self._open.popleft()
            seconds = start.moment.elapsed_time(end.moment) / 1e3 if end.device else end.moment - start.moment
            # Marks of two threads or streams may lie the other way round.
            tell(max(seconds, 0))


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured.

    Nothing runs then, and an event would spoil the graph.
    """
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Mean:
    """A mean of times that leaves out the first, which holds whatever had to be loaded or compiled.

    The report slows the host, so most short times include a wait for a launch. Those that were taken
    while `Clock.hold` kept the GPU busy do not, and their mean replaces the other short ones.
    """

    def __init__(self) -> None:
        self.count, self._first = 0, 0.0
        self._long, self._short, self._held = _Sum(), _Sum(), _Sum()

    def add(self, seconds: float, is_held: bool = False) -> None:
        if not self.count:
            self._first = seconds
        elif seconds >= LONG:
            self._long.add(seconds)
        else:
            self._short.add(seconds)
            if is_held:
                self._held.add(seconds)
        self.count += 1

    @property
    def warm_up(self) -> float:
        """Return how much longer the first took than the others."""
        return max(self._first - self.seconds, 0)

    @property
    def seconds(self) -> float:
        held = self._held
        short = held.seconds / held.count * self._short.count if held.count else self._short.seconds
        return (self._long.seconds + short) / (self.count - 1) if self.count > 1 else self._first


@dataclass
class _Sum:
    """A number of timed spans, and their seconds together."""

    count: int = 0
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.count, self.seconds = self.count + 1, self.seconds + seconds
