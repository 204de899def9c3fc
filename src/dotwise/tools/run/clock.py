"""Times between marks, by a GPU's own clock where there is one. The host never waits for it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Mark(NamedTuple):
    device: torch.device | None
    """None for the host."""
    moment: Any
    """Seconds, or an event."""


class Clock:
    def __init__(self) -> None:
        self._gpu: torch.device | None = None
        self._open: deque[tuple[Mark, Mark, Callable[[float], None]]] = deque()

    def mark(self, device: torch.device) -> Mark:
        """Work on the CPU is marked on the last GPU in use, so that the two lie on one line of time."""
        self._gpu = device if device.type == "cuda" else self._gpu
        if self._gpu is None:
            return Mark(None, time.perf_counter())
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return Mark(self._gpu, event)

    def between(self, start: Mark | None, end: Mark, tell: Callable[[float], None]) -> None:
        """`tell` gets the seconds from `collect`, unless the marks are of different clocks."""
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
    """Nothing runs while a CUDA graph is captured, and an event would spoil it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Mean:
    """Of times, less the first, which holds whatever had to be loaded or compiled."""

    def __init__(self) -> None:
        self.count, self._first, self._later = 0, 0.0, 0.0

    def add(self, seconds: float) -> None:
        self._first, self._later = (self._first, self._later + seconds) if self.count else (seconds, 0)
        self.count += 1

    @property
    def seconds(self) -> float:
        return self._later / (self.count - 1) if self.count > 1 else self._first
