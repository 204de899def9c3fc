"""Times between marks, by a GPU's own clock where there is one. The host never waits for it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Mark(NamedTuple):
    device: torch.device | None
    """The GPU whose clock it is on, or None for the host."""
    moment: Any
    """The time in seconds on the host, or a CUDA event."""


class Clock:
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

    def between(self, start: Mark | None, end: Mark, tell: Callable[[float], None]) -> None:
        """Have `collect` pass the seconds between two marks to `tell`, unless they are of different
        clocks."""
        if start is not None and start.device == end.device:
            self._open.append((start, end, tell))

    def collect(self, wait: bool = False) -> None:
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
    """A mean of times that leaves out the first, which holds whatever had to be loaded or compiled."""

    def __init__(self) -> None:
        self.count, self._first, self._later = 0, 0.0, 0.0

    def add(self, seconds: float) -> None:
        self._first, self._later = (self._first, self._later + seconds) if self.count else (seconds, 0)
        self.count += 1

    @property
    def warm_up(self) -> float:
        """Return how much longer the first took than the others."""
        return max(self._first - self.seconds, 0)

    @property
    def seconds(self) -> float:
        return self._later / (self.count - 1) if self.count > 1 else self._first
