"""What a measurement has timed for one row of the report, on the GPU and on the host.

"own" is a call as it has run under the drop-in, and "pytorch" the same call by PyTorch's kernel. An upcast
product is a float32 one of 16-bit values.
"""

from dataclasses import dataclass, field
from math import inf

from dotwise.ops.base import Forecast
from dotwise.tools.run.clock import MOST_LAUNCH_SECONDS, Mean

COLD = 1.7
"""The factor by which the report inflates measured host time, since its work leaves the CPU's caches cold.
Host-bound programs show 1.2 to 2.1."""


@dataclass
class Times:
    """The mean times of one row's calls."""

    own: Mean = field(default_factory=Mean)
    pytorch: Mean = field(default_factory=Mean)
    """The time of PyTorch's kernel, which is run beside a sample of the routed calls."""
    forecast: Forecast | None = None
    """The estimates, whose ratios carry PyTorch's time over to flags that the program has not set."""
    narrow: float = 0
    """The estimated time of an upcast product in 16 bits."""
    host: dict[str, float] = field(default_factory=dict)
    """The least time that the host has taken for "own" and "pytorch". Longer ones have waited for the GPU."""
    added: float = 0
    """What dotwise adds to the host's time for all of the row's calls, by the estimates of its routes."""
    stand_in: Mean | None = None
    """The times of all shapes at the same place, if this row's call was the first there."""

    def note_host(self, seconds: dict[str, float]) -> None:
        """Keep the least host time that has been seen under each name."""
        self.host |= {name: min(each, self.host.get(name, inf)) for name, each in seconds.items()}

    def host_seconds(self) -> tuple[float, float]:
        """Return the host's time for all of the row's calls, with dotwise and without."""
        own, count = self.host.get("own", 0), self.own.count
        if "pytorch" not in self.host:
            return own * count / COLD + self.added, own * count / COLD
        # A routed call is slower under the report. PyTorch's may have waited for the work before it.
        plain = min(self.host["pytorch"], self.pytorch.seconds + MOST_LAUNCH_SECONDS) * count / COLD
        return min(plain + self.added, own * count), plain
