"""What a sweep gives, and the tally of its timings."""

import random
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, Protocol

import torch

from dotwise.tools.bench import clock
from dotwise.tools.bench.report import too_slow

BURST, ROUNDS, MORE_ROUNDS = 0.001, 3, 11


class Sweep(Protocol):
    def cases(self, draw: random.Random) -> Iterator[Any]: ...

    def check(self, case: Any) -> float:
        """Run a case in every way that `time` will, and return its worst error as a share of the bound."""

    def time(self, case: Any, tally: "Tally") -> None: ...


class Tally:
    """The timings of one sweep."""

    def __init__(self, only_routed: bool) -> None:
        clock.BURST, self._only_routed = BURST, only_routed
        self.timings, self.noisy, self.slower, self.speedups = 0, 0, list[bool](), list[float]()

    def time(self, label: str, routed: bool, theirs: clock.Way, ours: clock.Way) -> None:
        """Time both ways. If ours seems too slow, time it longer, and PyTorch's twice to show the noise."""
        if self._only_routed and not routed:
            return
        plain, own = _microseconds([theirs, ours], ROUNDS)
        if too_slow(own, plain):
            plain, own, again = _microseconds([theirs, ours, theirs], MORE_ROUNDS)
            self.noisy += too_slow(again, plain)
            if too_slow(own, plain):
                self.slower.append(routed)
                print(f"{label}, {routed=}: {own:.1f} us for {plain:.1f}, or {again:.1f}")
        self.timings += 1
        self.speedups += [plain / own] * routed

    def __str__(self) -> str:
        speedups, slower = self.speedups, self.slower
        lines = [
            f"Of {self.timings} timings, {len(slower)} are too slow, and {sum(slower)} of those routed.",
            f"In {self.noisy} of those that were repeated, PyTorch was too slow beside itself.",
        ]
        if speedups:
            least, mean = min(speedups), geometric_mean(speedups)
            lines.append(f"The {len(speedups)} routed gain {least:.2f} at least, and {mean:.2f} in the mean.")
        return "\n".join(lines)


def _microseconds(ways: list[clock.Way], rounds: int) -> list[float]:
    return [1e6 * each for each in clock.time_in_turns(ways, torch.device("cuda"), rounds)]
