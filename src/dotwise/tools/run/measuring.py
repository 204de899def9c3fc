"""The counting and timing of the calls that the drop-in sees, and of the time between them."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from dotwise.ops.base import Call, Counted, Route, follow
from dotwise.ops.names import UNASKED
from dotwise.override import switch
from dotwise.override.hooks import Original, on_our_own
from dotwise.tools.run.aside import aside
from dotwise.tools.run.checks import Check, is_sampled
from dotwise.tools.run.clock import Clock, Mark, Mean, is_capturing
from dotwise.tools.run.ledger import OUT_OF_REACH, PYTORCH, Kind, Ledger, Tally
from dotwise.tools.run.places import NOWHERE, Places


class _Times(NamedTuple):
    """The mean times of one row's calls."""

    own: Mean
    theirs: Mean
    """The time of PyTorch's kernel, which is run beside a sample of the routed calls."""
    before: Mean
    """The time since the end of the call before."""


class _Thread(threading.local):
    inside = False
    """Whether the thread is in a call that is being timed, whose time then holds that of the calls inside
    it."""


class _Visit:
    """One call that is being timed. The report's own work lies outside its marks."""

    def __init__(self, clock: Clock | None, theirs: Original, places: Places) -> None:
        self.clock, self.operands, self.device = clock, theirs.tensors, theirs.tensors[0].device
        self.entered, self.place = self.mark(), aside(places.find) or NOWHERE
        self.spans: list[tuple[str, Mark | None, Mark | None]] = []

    def mark(self) -> Mark | None:
        return self.clock.mark(self.device) if self.clock else None

    def timed(self, name: str, function: Callable[[], Any]) -> Any:
        start, result = self.mark(), function()
        self.spans.append((name, start, self.mark()))
        return result

    def kind(self, shape: str, route: str, why: str) -> Kind:
        return Kind(shape, route, why, *self.place, _card(self.device))


class Measurer:
    """A watcher for the drop-in's hooks."""

    def __init__(self, ledger: Ledger, check: bool) -> None:
        self._ledger, self._check, self._places, self._thread = ledger, check, Places(), _Thread()
        self.forget()

    def forget(self) -> None:
        self._ledger.forget()
        self._clock, self._lock = Clock(), threading.RLock()
        self._times = defaultdict[Kind, _Times](lambda: _Times(Mean(), Mean(), Mean()))
        self._last: Mark | None = None

    def begin(self) -> None:
        switch.watch(self)

    def end(self) -> None:
        with self._lock:
            aside(self._clock.collect, True)

    def left(self, call: Call, reason: str, theirs: Original) -> Any:
        if call.delegates:
            return theirs()
        visit = self._visit(theirs)
        result = self._run(visit, theirs)
        aside(lambda: self._count(visit, visit.kind(call.label, PYTORCH, reason), call.flops, result))
        return result

    def counted(self, count: Callable[[Any], Counted], theirs: Original) -> Any:
        visit = self._visit(theirs)
        result = self._run(visit, theirs)
        if call := aside(count, result):
            kind = visit.kind(call.label, OUT_OF_REACH if call.out_of_reach else PYTORCH, call.why)
            aside(self._count, visit, kind, call.flops, result)
        return result

    def routed(self, call: Call, route: Route, theirs: Original) -> Any:
        if route.scheme is None:
            return self._hand_back(call, route, theirs)
        visit, check = self._visit(theirs), None
        number = self._ledger.calls(visit.kind(call.label, route.scheme.name, route.reason)) + 1
        if is_sampled(number) and not is_capturing():
            check = Check(call) if self._check else None
            if route.engine == "triton" and visit.clock:
                route = aside(_race, visit, call, route, number == 1) or route
        route, result = self._run(visit, partial(on_our_own, follow, route, call.run))
        if route.scheme is None:
            return self.left(call, route.reason, theirs)
        kind = visit.kind(call.label, route.scheme.name, route.reason)
        self._sample(check, kind, route, result)
        result = on_our_own(call.finish, result)
        aside(self._count, visit, kind, call.flops, result)
        return result

    def _hand_back(self, call: Call, route: Route, theirs: Original) -> Any:
        """Run a call by PyTorch's kernel. One that runs in TF32 unasked is checked too, to show its error."""
        if not (self._check and route.reason.endswith(UNASKED)):
            return self.left(call, route.reason, theirs)
        visit = self._visit(theirs)
        kind = visit.kind(call.label, PYTORCH, route.reason)
        due = is_sampled(self._ledger.calls(kind) + 1) and not is_capturing()
        check, result = Check(call) if due else None, self._run(visit, theirs)
        self._sample(check, kind, route, result)
        aside(self._count, visit, kind, call.flops, result)
        return result

    def _sample(self, check: Check | None, kind: Kind, route: Route, result: Any) -> None:
        if check:
            found = check.tally(route, result)
            with self._ledger.changing(kind) as tally:
                tally.add(found)

    def _visit(self, theirs: Original) -> _Visit:
        return _Visit(None if self._thread.inside or is_capturing() else self._clock, theirs, self._places)

    def _run(self, visit: _Visit, function: Callable[[], Any]) -> Any:
        before, self._thread.inside = self._thread.inside, True
        try:
            return visit.timed("own", function)
        finally:
            self._thread.inside = before

    def _count(self, visit: _Visit, kind: Kind, flops: float, result: Any) -> None:
        self._places.note(visit.operands, result, visit.place)
        with self._lock:
            self._update(kind, Tally(1, flops))
            if visit.clock:
                for name, start, end in [("before", self._last, visit.entered), *visit.spans]:
                    assert end is not None
                    self._clock.between(start, end, partial(self._add_time, kind, name))
                self._clock.collect()
                self._last = visit.mark()

    def _add_time(self, kind: Kind, name: str, seconds: float) -> None:
        getattr(self._times[kind], name).add(seconds)
        if name == "own":
            self._update(kind, Tally())

    def _update(self, kind: Kind, more: Tally) -> None:
        own, theirs, before = self._times[kind]
        with self._ledger.changing(kind) as tally:
            tally.add(more)
            tally.seconds = own.seconds * own.count
            tally.plain_seconds = (theirs if theirs.count else own).seconds * own.count
            tally.other_seconds = before.seconds * before.count


def _race(visit: _Visit, call: Call, route: Route, first: bool) -> Route:
    """Time PyTorch's kernel too. Before a row's first call both run once, to be loaded or compiled."""
    baseline = call.baseline()
    if first:
        route = follow(route, call.rehearse)[0]
        baseline()
    visit.timed("theirs", baseline)
    return route


@cache
def _card(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None
