"""The counting and timing of the calls that the drop-in sees, and of the time between them.

The measurement is a watcher, so the drop-in shows it each call, with an `Original`: PyTorch's kernel, ready
to run on the call's arguments. Where PyTorch runs a call by further calls, those are counted in its place. A
forecast estimates a call's route and time on a GPU, which need not be in this machine. `call_or_none` runs
the report's own work so that a failure in it cannot stop the program.

A ledger holds one process's rows. Each row is a `Kind` of call: a module, pass, shape and route. Its `Tally`
holds its counts, times and errors, and `plain_seconds` are its time without dotwise. A call's place is the
module, pass and line that made it, and a row's `stand_in` holds the times of all shapes at that place. The
rows `OTHER_WORK` are those of operators that are none of ours. An upcast product is a float32 one of 16-bit
values, and `narrow_seconds` are its time had it stayed in 16 bits.

`HANDING_BACK` is the host's time for a hook that leaves its call to PyTorch. `on_our_own` runs a function
unseen by the drop-in and by any `__torch_function__`.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from dotwise.hardware import Gpu, devices
from dotwise.ops.base import Call, Counted, Forecast, Route, follow_route
from dotwise.ops.names import TF32_BY_DEFAULT
from dotwise.ops.policy import with_rates
from dotwise.override import switch
from dotwise.override.hooks import Original, on_our_own
from dotwise.runtime.compat.compilations import count_compilations
from dotwise.runtime.cost import HANDING_BACK, OPERATOR_SECONDS
from dotwise.tools.run import others, upcasts
from dotwise.tools.run.aside import call_or_none
from dotwise.tools.run.checks import Check, is_sampled
from dotwise.tools.run.clock import MOST_LAUNCH_SECONDS, Clock, Mark, Mean, is_capturing
from dotwise.tools.run.dots import Dots, once_triton_is_imported
from dotwise.tools.run.ledger import OTHER_WORK, OUT_OF_REACH, PYTORCH, UPCAST_DTYPE, Kind, Ledger, Tally
from dotwise.tools.run.places import UNKNOWN_PLACE, Place, Places, dtype_of
from dotwise.tools.run.times import Times

MOST_OPERATORS = 5
"""A call that takes the host longer than this many usual ones has waited for the GPU."""
BY_VALUES = "its values need PyTorch's method"
"""The reason for a call that was routed, and then went to PyTorch for what its operands held."""


class _Thread(threading.local):
    inside = False
    """Whether the thread is in a call that is being timed, whose time then holds that of the calls inside
    it."""


class _Visit:
    """One call that is being timed. The report's own work lies outside its marks."""

    def __init__(
        self, clock: Clock | None, pytorch_kernel: Original, places: Places, visits: Counter
    ) -> None:
        self.clock = clock
        self.operands = pytorch_kernel.tensors
        self.device = pytorch_kernel.tensors[0].device
        self.entered, self.place = self.mark(), call_or_none(places.find) or UNKNOWN_PLACE
        self.spans: list[tuple[str, Mark | None, Mark | None]] = []
        self.since, self.host = pytorch_kernel.since, dict[str, float]()
        visits[key := (self.place, *(x.shape for x in self.operands if not x.is_nested))] += 1
        self.is_held = is_sampled(visits[key])
        """Whether the GPU is kept busy, so that it runs the call and the work after it without a wait."""

    def mark(self) -> Mark | None:
        return self.clock.mark(self.device) if self.clock else None

    def timed(self, name: str, function: Callable[[], Any]) -> Any:
        """Run a function, and note its span under that name, which is "own" or "pytorch"."""
        if self.clock and self.is_held:
            self.clock.hold(MOST_LAUNCH_SECONDS)
        start, before, result = self.mark(), perf_counter(), function()
        self.host[name] = perf_counter() - before
        self.spans.append((name, start, self.mark()))
        return result

    def kind(self, shape: str, route: str, why: str, coarse: str | None) -> Kind:
        """Return the ledger's row for this call."""
        dtype = dtype_of(self.operands[0])
        return self.place.kind(shape, route, why, _card(self.device), dtype=dtype, coarse=coarse)

    @property
    def gpu(self) -> Gpu | None:
        return _gpu(self.device)


class _End(NamedTuple):
    """The end of a visit, where the gap before the next call begins."""

    mark: Mark | None
    host: float
    place: Place
    is_held: bool


class Measurer:
    """A watcher for the drop-in's hooks."""

    others = others.RECORD

    def __init__(self, ledger: Ledger, check: bool) -> None:
        self._ledger, self._check, self._places, self._thread = ledger, check, Places(), _Thread()
        self._patches = ExitStack()
        self.forget()

    def forget(self) -> None:
        """Drop all counts and times, as a forked process must."""
        self._ledger.forget()
        self._clock, self._lock = Clock(), threading.RLock()
        self._times, self._first = defaultdict[Kind, Times](Times), dict[Place, Kind]()
        self._upcast: dict[Place, bool] = {}
        self._visits, self._next_gap = Counter[tuple](), dict[Place, float]()
        self._last: _End | None = None
        self._compilations = count_compilations()

    def begin(self) -> None:
        self._patches.callback(switch.watch, switch.watch(self))
        dots = Dots(self._ledger, self._places, target=None)
        self._patches.enter_context(once_triton_is_imported(dots.watch))

    def end(self) -> None:
        with self._patches, self._lock:
            call_or_none(partial(self._clock.collect, wait=True))

    def left(self, call: Call, reason: str, pytorch_kernel: Original, route: Route | None = None) -> Any:
        """Run and count a call that stays with PyTorch for that reason."""
        if call.makes_inner_calls:
            return pytorch_kernel()
        visit = self._visit(pytorch_kernel)
        result = self._run(visit, pytorch_kernel)
        call_or_none(self._count_left, visit, call, reason, route, result)
        return result

    def _count_left(self, visit: _Visit, call: Call, reason: str, route: Route | None, result: Any) -> None:
        found = call.forecast(None, visit.gpu, reason) if visit.gpu else None
        coarse = route.coarse() if route else found.coarse if found else None
        kind = visit.kind(call.label, PYTORCH, reason, coarse)
        self._count(visit, kind, call.flops, result, found, _hook_time(visit))

    def counted(self, count: Callable[[Any], Counted], pytorch_kernel: Original) -> Any:
        """Run an operator that dotwise never takes, and count it as `count` describes it."""
        visit = self._visit(pytorch_kernel)
        result = self._run(visit, pytorch_kernel)
        if call := call_or_none(count, result):
            route = OTHER_WORK if not call.label else OUT_OF_REACH if call.out_of_reach else PYTORCH
            kind = visit.kind(call.label, route, call.why, call.coarse)
            call_or_none(self._count, visit, kind, call.flops, result, visit.gpu and call.forecast(visit.gpu))
        return result

    def routed(self, call: Call, route: Route, pytorch_kernel: Original) -> Any:
        """Run and count a call by its route. A sample of the calls is checked, and timed beside PyTorch."""
        if route.scheme is None:
            return self._hand_back(call, route, pytorch_kernel)
        visit, check = self._visit(pytorch_kernel), None
        number = self._ledger.calls(self._routed_kind(visit, call, route)) + 1
        if is_sampled(number) and not is_capturing():
            check = Check(call) if self._check else None
            if route.engine == "triton" and visit.clock:
                route = call_or_none(_race, visit, call, route, number == 1) or route
        route, result = self._run(visit, partial(on_our_own, follow_route, route, call.run))
        if result is None:
            return self.left(call, BY_VALUES if route.scheme else route.reason, pytorch_kernel, route)
        kind = self._routed_kind(visit, call, route)
        self._sample(check, kind, route, result)
        result = on_our_own(call.finish, result)
        call_or_none(self._count_routed, visit, call, kind, route, result)
        return result

    def _routed_kind(self, visit: _Visit, call: Call, route: Route) -> Kind:
        """Return a routed call's row, which is marked if the first operands at its place held 16-bit
        values."""
        assert route.scheme is not None
        kind = visit.kind(call.label, route.scheme.name, route.reason, route.coarse())
        if visit.gpu and visit.clock and visit.place not in self._upcast:
            self._upcast[visit.place] = bool(call_or_none(upcasts.hold_16_bit_values, call.factors()))
        return kind._replace(dtype=UPCAST_DTYPE) if self._upcast.get(visit.place) and call.factors() else kind

    def _count_routed(self, visit: _Visit, call: Call, kind: Kind, route: Route, result: Any) -> None:
        """Count a routed call, with the estimate of what it adds to the host's time."""
        found, added = None, 0.0
        if (gpu := visit.gpu) and not self._ledger.calls(kind):
            found = call.forecast(None, gpu, kind.why)
            if kind.dtype == UPCAST_DTYPE:
                self._times[kind].narrow = upcasts.narrow_time(call.flops, call.factors(), gpu)
        if gpu:
            added = sum(x.rules.time(x.plan, gpu).host for x in route.choices if x.plan)
            # A place's first step belongs to warming up, and only later shapes show that they vary.
            is_new = found and visit.place.direction == "forward" and visit.place in self._first
            added += call.new_shape_host if is_new else 0
        self._count(visit, kind, call.flops, result, found, added)

    def _hand_back(self, call: Call, route: Route, pytorch_kernel: Original) -> Any:
        """Run a call by PyTorch's kernel. One that runs in TF32 unasked is checked too, to show its error."""
        if not (self._check and route.reason.endswith(TF32_BY_DEFAULT)):
            return self.left(call, route.reason, pytorch_kernel, route)
        visit = self._visit(pytorch_kernel)
        kind = visit.kind(call.label, PYTORCH, route.reason, route.coarse())
        due = is_sampled(self._ledger.calls(kind) + 1) and not is_capturing()
        check, result = Check(call) if due else None, self._run(visit, pytorch_kernel)
        self._sample(check, kind, route, result)
        call_or_none(self._count_left, visit, call, route.reason, route, result)
        return result

    def _sample(self, check: Check | None, kind: Kind, route: Route, result: Any) -> None:
        if check:
            self._ledger.add(kind, check.tally(route, result))

    def _visit(self, pytorch_kernel: Original) -> _Visit:
        return _Visit(
            None if self._thread.inside or is_capturing() else self._clock,
            pytorch_kernel,
            self._places,
            self._visits,
        )

    def _run(self, visit: _Visit, function: Callable[[], Any]) -> Any:
        before, self._thread.inside = self._thread.inside, True
        try:
            return visit.timed("own", function)
        finally:
            self._thread.inside = before

    def _count(
        self, visit: _Visit, kind: Kind, flops: float, result: Any, found: Forecast | None, added: float = 0
    ) -> None:
        """Enter a call in its row, and queue its spans and the gap before it on the clock.

        `found` is its forecast, and `added` the seconds that dotwise adds to the host's time.
        """
        self._places.note(visit.operands, result, visit.place)
        with self._lock:
            times = self._times[kind]
            times.forecast = times.forecast or found
            if visit.gpu and visit.clock:
                times.added += added
                times.note_host(visit.host)
            self._first.setdefault(visit.place, kind)
            self._update(kind, Tally(int(kind.route != OTHER_WORK), flops))
            if visit.clock and visit.entered:
                if self._last:
                    self._count_gap(self._last, visit, visit.place.kind("", OTHER_WORK, "", kind.gpu))
                for name, start, end in visit.spans:
                    assert end is not None
                    self._clock.between(
                        start, end, partial(self._add_time, kind, visit.place, name, visit.is_held)
                    )
                self._clock.collect()
                self._compilations = count_compilations()
                if visit.is_held:
                    self._clock.hold(MOST_LAUNCH_SECONDS + 2 * self._next_gap.get(visit.place, 0))
                self._last = _End(visit.mark(), perf_counter(), visit.place, visit.is_held)

    def _count_gap(self, last: _End, visit: _Visit, kind: Kind) -> None:
        """Count the time since the call before. Each place has one mean of that, whatever its shapes."""
        assert visit.entered is not None
        if self._compilations != count_compilations():
            return self._clock.between(last.mark, visit.entered, partial(self._add_compiling, kind))
        self._next_gap[last.place] = host = max(visit.since - last.host, 0)
        if visit.gpu:
            self._times[kind].note_host({"own": host})
        self._clock.between(last.mark, visit.entered, partial(self._add_gap, kind, last.is_held))

    def _add_gap(self, kind: Kind, is_held: bool, seconds: float) -> None:
        self._times[kind].own.add(seconds, is_held)
        self._update(kind, Tally())

    def _add_compiling(self, kind: Kind, seconds: float) -> None:
        self._ledger.add(kind._replace(setup=True, why="compiling"), Tally(seconds=seconds))

    def _add_time(self, kind: Kind, place: Place, name: str, is_held: bool, seconds: float) -> None:
        """Add a span's seconds to its row, once the clock has read them."""
        getattr(self._times[kind], name).add(seconds, is_held)
        if name != "own":
            return
        # Where shapes vary, the first at a place may have loaded a library, and never come again.
        first = self._times[self._first[place]]
        first.stand_in = first.stand_in or Mean()
        first.stand_in.add(seconds, is_held)
        self._update(kind, Tally())
        if first.own.count == 1 and kind != self._first[place]:
            self._update(self._first[place], Tally())

    def _update(self, kind: Kind, more: Tally) -> None:
        """Add `more` to a row, and compute its times anew from their means."""
        times = self._times[kind]
        count, found = times.own.count, times.forecast
        is_cold = count == 1 and not times.pytorch.count
        own = times.stand_in if is_cold and times.stand_in else times.own
        with self._ledger.changing(kind) as tally:
            tally.add(more)
            tally.seconds, tally.warm_up_seconds = own.seconds * count, own.warm_up
            tally.plain_seconds = plain = (times.pytorch if times.pytorch.count else own).seconds * count
            tally.host_seconds, tally.plain_host_seconds = times.host_seconds()
            tally.narrow_seconds = times.narrow * count
            tally.float32_seconds, tally.tf32_seconds = (
                (plain * found.float32 / found.pytorch_seconds, plain * found.tf32 / found.pytorch_seconds)
                if found and found.pytorch_seconds
                else (plain, plain)
            )


def _hook_time(visit: _Visit) -> float:
    """Estimate what a hook adds to a call that it hands back, in proportion to this host's time for that."""
    return min(visit.host["own"], MOST_OPERATORS * OPERATOR_SECONDS) * HANDING_BACK / OPERATOR_SECONDS


def _race(visit: _Visit, call: Call, route: Route, first: bool) -> Route:
    """Time PyTorch's kernel too. Before a row's first call both run once, to be loaded or compiled."""
    baseline = call.baseline()
    if first:
        route = follow_route(route, call.run_out_of_place)[0]
        baseline()
    visit.timed("pytorch", baseline)
    return route


@cache
def _card(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


@cache
def _gpu(device: torch.device) -> Gpu | None:
    """Return the card behind a device, with rates that are good enough for the ratio of two estimates."""
    return with_rates(devices.describe_gpu(device)) if device.type == "cuda" else None
