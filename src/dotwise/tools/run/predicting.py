"""The prediction, which watches every operator that a program runs and works out its time on a target."""

from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dotwise.hardware import devices
from dotwise.ops.base import Call, Composite, Counted, Forecast, Operator, Route, follow
from dotwise.ops.registry import OPERATORS, find_composite, find_counted, find_taken
from dotwise.override import hooks, switch
from dotwise.override.hooks import Original, on_our_own
from dotwise.runtime import choices, cost, regions
from dotwise.runtime.compat import dispatcher, nodes, storage, tracers
from dotwise.runtime.tags import Tags
from dotwise.tools.run.aside import aside
from dotwise.tools.run.checks import Check, is_sampled
from dotwise.tools.run.ledger import OUT_OF_REACH, PYTORCH, Kind, Ledger, Tally
from dotwise.tools.run.places import NOWHERE, Place, Places
from dotwise.tools.run.timeline import WAITS, Timeline, traffic_time


class _Row(NamedTuple):
    label: str
    flops: float


class Predictor(tracers.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, target: str, check: bool) -> None:
        super().__init__()
        self._ledger, self._gpu, self._places = ledger, devices.usual_card(target), Places()
        self._checker = _Checker() if check else None
        self._fusing, self._fused = False, Tags[bool]()
        self.forget()

    def forget(self) -> None:
        self._ledger.forget()
        self._ours, self._plain = Timeline(), Timeline()
        self._last: Kind | None = None
        self._since = Tally()
        """The time since the last row. The time before the first is the program's set-up, and is left out."""

    def begin(self) -> None:
        switch.intercept(self._whole)
        switch.watch(self._checker)
        self._thread = get_ident()
        self.__enter__()

    def end(self) -> None:
        if get_ident() == self._thread:
            self.__exit__(None, None, None)
        switch.watch(None)
        switch.intercept(None)
        self._settle()

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: tuple = (), options: Any = None
    ) -> Any:
        options = options or {}
        operands = [x for x in storage.leaves((arguments, options)) if isinstance(x, Tensor)]
        if not hasattr(function, "decompose"):
            return function(*arguments, **options)
        if any(map(tracers.wraps_tensors, types)):
            # A subclass such as DTensor makes calls on its plain parts, which come here in their turn.
            return NotImplemented
        name = dispatcher.aten_name(function)
        dense = all(x.layout == torch.strided and not x.is_nested for x in operands)
        if dense and any(name in each.callers or name in each.composites for each in OPERATORS):
            run = partial(dispatcher.run_kernel, function, operands[0].device, *arguments, **options)
            with self:
                for each in OPERATORS if operands[0].is_meta else ():
                    if name in each.on_meta:
                        each.on_meta[name](*arguments, **options)
                return self._whole(name, run, arguments, options) if find_composite(name) else run()
        if dense and dispatcher.is_composite(function):
            # In inference mode, `linear` and its like arrive whole.
            with self:
                return dispatcher.steps_of(function)(*arguments, **options)
        node = nodes.running_node()
        # A loader's workers stay on the host.
        if self._fusing or (node is not None and self._fused.of(node)) or get_worker_info():
            return function(*arguments, **options)

        if self._checker and (taken := dense and find_taken(name)):
            aside(self._checker.expect, self._places, taken[1].parse(*arguments, **options))
        result = function(*arguments, **options)
        aside(self._account, function, arguments, options, operands, result, dense)
        return result

    def _account(
        self, function: Any, arguments: tuple, options: Any, operands: list[Tensor], result: Any, dense: bool
    ) -> None:
        name = dispatcher.aten_name(function)
        taken, count = (find_taken(name), find_counted(name)) if dense else (None, None)
        if taken:
            self._take(taken[0], taken[1].parse(*arguments, **options), place := self._places.find())
        elif count:
            traffic = traffic_time(function, operands, result, self._gpu)
            self._count(count(result, *arguments), place := self._places.find(), traffic)
        else:
            return self._pass(name, traffic_time(function, operands, result, self._gpu))
        self._places.note(operands, result, place)

    def _take(self, operator: Operator, call: Call, place: Place) -> None:
        self._record(call, self._forecast(operator, call), place)

    def _forecast(self, operator: Operator, call: Call) -> Forecast:
        assigned, choice = regions.precision_in_force(), choices.in_force().choice
        off = hooks.KEPT_OUT if choice.on else "the drop-in is off"
        reason = call.obstacle() or (None if assigned or choice.covers(operator.name) else off)
        return call.forecast(assigned or choice.precision, self._gpu, reason)

    def _record(self, call: Call | _Row, found: Forecast, place: Place) -> None:
        route = found.scheme.name if found.scheme else PYTORCH
        kind = Kind(call.label, route, found.reason, *place, self._target)
        self._add(kind, call.flops, found.host, found.ours, found.theirs)
        if self._checker and (sample := self._checker.take_sample()):
            with self._ledger.changing(kind) as tally:
                tally.add(sample)

    def _whole(self, name: str, run: Callable[[], Any], arguments: tuple, options: dict[str, Any]) -> Any:
        """Run a composite operator, of which a GPU may make one kernel where this device makes many."""
        found = find_composite(name)
        assert found is not None
        if self._fusing:
            return run()
        # Looking at the arguments makes views, which are not the program's.
        if not (passes := self._as_one(partial(aside, self._passes, *found, arguments, options))):
            return run()
        place, first = aside(self._places.find) or NOWHERE, nodes.next_node_number()
        if self._checker:
            aside(self._checker.expect, self._places, passes[0][0])
        result = self._as_one(run)
        aside(self._record, *passes[0], place)
        self._fused.spread(result, range(first, nodes.next_node_number()), True)
        if result.grad_fn is not None:
            call, forecast = passes[1]
            # The hook lasts as long as the graph, and must not keep the call's tensors for that long.
            row = _Row(call.label, call.flops), forecast, place._replace(direction="backward")
            result.grad_fn.register_prehook(lambda _: aside(self._record, *row))
        return result

    def _as_one(self, function: Callable[[], Any]) -> Any:
        """Run a function without counting the operators that it calls."""
        self._fusing = True
        try:
            return function()
        finally:
            self._fusing = False

    def _passes(
        self, operator: Operator, composite: Composite, arguments: tuple, options: dict[str, Any]
    ) -> list[tuple[Call, Forecast]] | None:
        """Forecast a composite's fused passes, or return None if the target would take PyTorch's steps one by
        one too."""
        calls = composite.on_a_gpu(*arguments, **options) or ()
        passes = [(call, self._forecast(operator, call)) for call in calls]
        return passes if passes and (passes[0][1].scheme or not passes[0][0].delegates) else None

    @property
    def _target(self) -> str:
        return self._gpu.target.name

    def _count(self, call: Counted, place: Place, traffic: float = 0) -> None:
        seconds = max(call.flops / (call.rate(self._gpu.rates) * self._gpu.sms), traffic)
        kind = Kind(
            call.label, OUT_OF_REACH if call.out_of_reach else PYTORCH, call.why, *place, self._target
        )
        self._add(kind, call.flops, 0, seconds, seconds)

    def _add(self, kind: Kind, flops: float, host: float, ours: float, theirs: float) -> None:
        self._settle()
        seconds = self._ours.run(cost.OPERATOR + host, ours), self._plain.run(cost.OPERATOR, theirs)
        with self._ledger.changing(kind) as tally:
            tally.add(Tally(1, flops, *seconds))
        self._last = kind

    def _pass(self, name: str, seconds: float) -> None:
        """Count an operator that has no row.

        If it waits longer for the host after our call, that counts against ours.
        """
        host = cost.OPERATOR if seconds else cost.VIEW
        ours, plain = self._ours.run(host, seconds), self._plain.run(host, seconds)
        self._since.seconds += max(ours - plain, 0)
        self._since.plain_seconds += max(plain - ours, 0)
        self._since.other_seconds += min(ours, plain)
        if name == WAITS:
            self._ours.wait()
            self._plain.wait()

    def _settle(self) -> None:
        if self._last is not None:
            with self._ledger.changing(self._last) as tally:
                tally.add(self._since)
        self._since = Tally()


class _Checker:
    """A watcher that checks the calls which are really routed here, as a scheme's are on a CPU."""

    def __init__(self) -> None:
        self.sample: Tally | None = None
        self._calls, self._due = dict[tuple[str, Place], int](), False

    def expect(self, places: Places, call: Call) -> None:
        row = call.label, places.find()
        number = self._calls[row] = self._calls.get(row, 0) + 1
        self.sample, self._due = None, is_sampled(number)

    def take_sample(self) -> Tally | None:
        sample, self.sample = self.sample, None
        return sample

    def left(self, call: Call, reason: str, theirs: Original) -> Any:
        return theirs()

    def counted(self, count: Callable[[Any], Counted], theirs: Original) -> Any:
        return theirs()

    def routed(self, call: Call, route: Route, theirs: Original) -> Any:
        check, self._due = Check(call) if self._due and route.scheme else None, False
        route, result = on_our_own(follow, route, call.run)
        if result is None:
            return theirs()
        if check:
            self.sample = check.tally(route, result)
        return on_our_own(call.finish, result)
