"""Timing a pair of calls, and the verdict on a whole sweep."""

from statistics import geometric_mean

import torch

from dotwise.tools.bench import clock
from dotwise.tools.bench.report import too_slow

BURST, ROUNDS, MORE_ROUNDS = 0.001, 3, 11


class Tally:
    """The timings and errors of one sweep."""

    def __init__(self) -> None:
        clock.BURST = BURST
        self.timings, self.slower, self.noisy, self.worst, self.speedups = 0, 0, 0, 0.0, list[float]()

    def hold(self, *shares: float) -> None:
        """Note some errors, as shares of their bounds."""
        self.worst = max(self.worst, *shares)

    def time(self, label: str, routed: bool, theirs: clock.Way, ours: clock.Way) -> None:
        """Time both ways. If ours seems too slow, time it longer, and PyTorch's twice to show the noise."""
        plain, own = _microseconds([theirs, ours], ROUNDS)
        if too_slow(own, plain):
            plain, own, again = _microseconds([theirs, ours, theirs], MORE_ROUNDS)
            self.noisy += too_slow(again, plain)
            if too_slow(own, plain):
                self.slower += 1
                print(f"{label}, {routed=}: {own:.1f} us for {plain:.1f}, or {again:.1f}")
        self.timings += 1
        self.speedups += [plain / own] * routed

    def verdict(self) -> bool:
        """Print the totals, and return whether every call was right and fast enough."""
        speedups = self.speedups
        print(f"Of {self.timings} timings, {self.slower} are too slow, and {len(speedups)} routed.")
        print(f"In {self.noisy} of those that were repeated, PyTorch was too slow beside itself.")
        if speedups:
            least, mean = min(speedups), geometric_mean(speedups)
            print(f"Those routed gain {least:.2f} at least, and {mean:.2f} in the mean.")
        if self.worst:
            print(f"The worst element has {self.worst:.1%} of the error that its bound allows.")
        return not self.slower and self.worst <= 1


def _microseconds(ways: list[clock.Way], rounds: int) -> list[float]:
    return [1e6 * each for each in clock.alternate(ways, torch.device("cuda"), rounds)]
