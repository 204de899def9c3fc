"""Counts a program's calls by shape and route, and holds some of the routed ones against float64."""

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dotwise.ops.base import Call, Counted, Route, follow

OUT_OF_REACH = "out of reach"
PYTORCH = "PyTorch"


class Kind(NamedTuple):
    """A row of the report."""

    shape: str
    route: str
    """A scheme, PYTORCH or OUT_OF_REACH."""
    why: str


class Sample(NamedTuple):
    """The errors of one call."""

    ours: float
    """Normwise, as is PyTorch's."""
    theirs: float
    share: float
    """Our worst element's error, in units of its bound. Over 1 is a fault."""


@dataclass
class Tally:
    calls: int = 0
    flops: float = 0
    samples: list[Sample] = field(default_factory=list)


class Ledger:
    """A watcher for the drop-in's hooks."""

    def __init__(self, check: bool) -> None:
        self.check, self.rows, self._lock = check, dict[Kind, Tally](), threading.Lock()

    def left(self, call: Call, reason: str) -> None:
        if not call.delegates:
            self._add(Kind(call.label, PYTORCH, reason), call.flops)

    def counted(self, call: Counted) -> None:
        self._add(Kind(call.label, OUT_OF_REACH if call.out_of_reach else PYTORCH, call.why), call.flops)

    def routed(self, call: Call, route: Route) -> Any:
        judge = theirs = None
        if route.scheme is not None and self._samples(route, _kind(call, route)):
            # Before the call, which may overwrite its own arguments.
            judge = call.judge(quick=True)
            theirs = judge.errors(call.theirs(), 0)
        route, result = follow(route, call.run)
        if result is None:
            self.left(call, route.reason)
            return None
        tally = self._add(_kind(call, route), call.flops)
        if judge and theirs and (ours := judge.errors(result, call.bound(route) or 0)):
            tally.samples.append(Sample(ours.normwise, theirs.normwise, ours.share))
        return result

    def _samples(self, route: Route, kind: Kind) -> bool:
        """The first call of each shape, and ever more rarely later ones, whose data may have changed."""
        on_gpu = route.machine.name.startswith("cuda")
        if not self.check or (on_gpu and torch.cuda.is_current_stream_capturing()):
            return False
        number = self.rows[kind].calls + 1 if kind in self.rows else 1
        return number.bit_count() == 1

    def _add(self, kind: Kind, flops: float) -> Tally:
        with self._lock:
            tally = self.rows.setdefault(kind, Tally())
            tally.calls += 1
            tally.flops += flops
        return tally


def _kind(call: Call, route: Route) -> Kind:
    return Kind(call.label, route.scheme.name if route.scheme else PYTORCH, route.reason)
