"""The prediction, which watches every operator that a program runs and works out its time on a target.

The times go into the ledger, which has a row for each `Kind` of call. A call's place is the module, pass and
line that made it, and `Tags` keep one value for each autograd node, which `spread` gives to all nodes that
lead to some results. The rows `OTHER_WORK` are those of operators that are none of ours. An upcast row is a
float32 product of 16-bit values. A row's `plain_seconds` are its time without dotwise.

A `Forecast` holds a call's route on the target and its estimated seconds: with dotwise, in `float32`, in
`tf32`, and on the `host`. The timelines play those through the queues of the host and the GPU. A `Counted`
describes a call that dotwise never takes. A composite operator is made of others, and the inner calls of a
PyTorch kernel pass through the drop-in too. To raise a Triton kernel is to give its TF32 dots float32's
accuracy.

`call_or_none` runs the report's own work so that a failure in it cannot stop the program. `regions` tracks
the running modules to which `assign` has given a precision. `steps_of` gives the kernel that runs a composite
operator as PyTorch's own steps. `stand_in` lets Triton kernels be launched on CPU and "meta" tensors.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from dotwise.hardware import Gpu, devices
from dotwise.ops.base import Call, Composite, Counted, Forecast, Operator
from dotwise.ops.registry import OPERATORS, find_composite, find_counted, find_taken
from dotwise.override import hooks, kernels, switch
from dotwise.override.kernels import flex
from dotwise.runtime import choices, cost, regions
from dotwise.runtime.compat import dispatcher, nodes, storage, tracers
from dotwise.runtime.compat.layers import FLEX_MODULE, wrap_flex_attention, wrap_recurrent_layers
from dotwise.runtime.dtypes import FLOATS_OF_16_BITS
from dotwise.runtime.imports import patching_once_imported
from dotwise.runtime.tags import Tags
from dotwise.tools.run import layers, upcasts
from dotwise.tools.run.aside import call_or_none
from dotwise.tools.run.autocasting import Autocasting, in_16_bits
from dotwise.tools.run.checks import Checker
from dotwise.tools.run.dots import Dots, once_triton_is_imported
from dotwise.tools.run.ledger import (
    BLIND_SPOT,
    IS_KERNEL,
    OTHER_WORK,
    OUT_OF_REACH,
    PYTORCH,
    UPCAST_DTYPE,
    Kind,
    Ledger,
    Tally,
)
from dotwise.tools.run.places import UNKNOWN_PLACE, Place, Places, dtype_of, is_constructing
from dotwise.tools.run.timeline import SYNCHRONISING_OP, Timelines, kernel_time, traffic_time

KERNELS_BY_BYTES = (
    "Triton kernels are charged for their bytes alone, and not for their dots or for raising them."
)
DENSE_MASK = "FlexAttention's mask has no values here, so it counts as dense."
IN_FLOAT32 = "Under autocast, the operators between the products are charged for float32's bytes."
_WITHOUT_AUTOCAST = ("linalg",)


class _Row(NamedTuple):
    """A call as the ledger needs it, without its tensors."""

    label: str
    flops: float
    dtype: str
    found: Forecast
    route: str
    new_shape_host: float = 0
    """The host's extra seconds if the call's shape is new."""
    narrow_seconds: float = 0
    """The seconds that the call would take on the 16-bit tensors of which its operands are copies."""


class Predictor(tracers.DispatchMode):
    """A dispatch mode that lets each operator run, and enters its estimated times in the ledger."""

    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, target: str, check: bool) -> None:
        super().__init__()
        self._ledger, self._gpu, self._places = ledger, devices.usual_card(target), Places()
        self._checker = Checker() if check else None
        self._fusing, self._fused = False, Tags[bool]()
        self._autocasting, self._patches = Autocasting(), ExitStack()
        self._upcast = WeakIdKeyDictionary()
        """The storages of the float32 tensors that are copies of 16-bit ones."""
        self.forget()

    def forget(self) -> None:
        """Drop all counts and queues, as a forked process must."""
        self._ledger.forget()
        self._timelines, self._visited = Timelines(), set[Place]()
        self._last: Kind | None = None
        """The latest row. The time before the first is the program's set-up, and is left out."""

    def begin(self) -> None:
        patches, self._thread = self._patches, get_ident()
        patches.callback(switch.intercept, switch.intercept(self._whole))
        patches.callback(switch.watch, switch.watch(self._checker))
        self._autocasting.watch(patches)
        wrap_recurrent_layers(patches, self._recurrent)
        wrap = partial(wrap_flex_attention, wrapper=self._flex)
        patches.enter_context(patching_once_imported(FLEX_MODULE, wrap))
        patches.enter_context(once_triton_is_imported(self._stand_in_for_triton))
        self.__enter__()

    def end(self) -> None:
        with self._patches:
            if get_ident() == self._thread:
                self.__exit__(None, None, None)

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
            run = partial(_run_caller, function, operands[0].device, arguments, options)
            if call_or_none(self._is_routed_whole, name, arguments, options):
                call_or_none(self._account, function, arguments, options, operands, result := run(), dense)
                return result
            with self:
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
            call_or_none(self._checker.expect, self._places, taken[1].parse(*arguments, **options))
        result = function(*arguments, **options)
        call_or_none(self._account, function, arguments, options, operands, result, dense)
        return result

    def _is_routed_whole(self, name: str, arguments: tuple, options: dict[str, Any]) -> bool:
        """Return whether the target takes a call as one, so that PyTorch's kernel makes no further calls."""
        if (found := find_taken(name)) is None:
            return False
        arguments, options = self._narrowed(arguments, options)
        call = found[1].parse(*arguments, **options)
        return not call.why_declined() and self._row_of(found[0], call, arguments).found.scheme is not None

    def _account(
        self, function: Any, arguments: tuple, options: Any, operands: list[Tensor], result: Any, dense: bool
    ) -> None:
        """Count an operator that has run, as a call of ours or as other work.

        `dense` tells whether all of its tensors are strided, and none is nested.
        """
        name = dispatcher.aten_name(function)
        taken, count = (find_taken(name), find_counted(name)) if dense else (None, None)
        traffic = traffic_time(function, operands, result, self._gpu)
        if taken:
            if taken[0].name not in _WITHOUT_AUTOCAST:
                arguments, options = self._narrowed(arguments, options)
            row = self._row_of(taken[0], taken[1].parse(*arguments, **options), arguments)
        elif count:
            row = self._counted_row(count(result, *arguments), operands[0], traffic)
        else:
            if dense and name == "_to_copy" and operands[0].dtype in FLOATS_OF_16_BITS:
                self._upcast[result.untyped_storage()] = True
            return self._pass(name, traffic)
        self._record(row, place := self._places.find())
        self._places.note(operands, result, place)

    def _narrowed(self, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Return a call's arguments as a GPU would get them, with no values if autocast changes them."""
        if not self._autocasting.is_on():
            return arguments, options
        self._say(IN_FLOAT32)
        return tuple(map(in_16_bits, arguments)), {name: in_16_bits(x) for name, x in options.items()}

    def _row_of(self, operator: Operator, call: Call, arguments: tuple) -> _Row:
        """Forecast a call on the target, at the precision that is in force."""
        assigned, choice = regions.precision_in_force(), choices.in_force().choice
        off = hooks.KEPT_OUT if choice.on else "the drop-in is off"
        reason = call.why_declined() or (None if assigned or choice.covers(operator.name) else off)
        found = call.forecast(assigned or choice.precision, self._gpu, reason)
        row = _Row(call.label, call.flops, dtype_of(arguments[0]), found, PYTORCH)
        if found.scheme is None:
            return row
        factors = call.factors()
        if factors and all(x.untyped_storage() in self._upcast for x in factors):
            row = row._replace(
                dtype=UPCAST_DTYPE, narrow_seconds=upcasts.narrow_time(call.flops, factors, self._gpu)
            )
        return row._replace(route=found.scheme.name, new_shape_host=call.new_shape_host)

    def _counted_row(self, call: Counted, operand: Tensor, traffic: float = 0) -> _Row:
        route = OUT_OF_REACH if call.out_of_reach else PYTORCH
        return _Row(call.label, call.flops, dtype_of(operand), call.forecast(self._gpu, traffic), route)

    def _record(self, row: _Row, place: Place) -> None:
        """Queue a call on the timelines, and add it to its row of the ledger."""
        found = row.found
        kind = place.kind(
            row.label, row.route, found.reason, self._target, dtype=row.dtype, coarse=found.coarse
        )
        # A place's first step belongs to warming up, and only later shapes show that they vary.
        if place.direction == "forward" and place in self._visited and not self._ledger.calls(kind):
            found = found._replace(host=found.host + row.new_shape_host)
        self._visited.add(place)
        tally = self._timelines.run(cost.OPERATOR_SECONDS, found)
        tally.add(Tally(calls=1, flops=row.flops, narrow_seconds=row.narrow_seconds))
        if self._checker and (sample := self._checker.take_sample()):
            tally.add(sample)
        self._ledger.add(kind, tally)
        self._last = kind

    def _pass(self, name: str, seconds: float) -> None:
        """Count an operator that is none of ours, with the place of the call before it."""
        if self._last is not None:
            found = Forecast.constant("", host=0, seconds=seconds)
            tally = self._timelines.run(cost.OPERATOR_SECONDS if seconds else cost.VIEW_SECONDS, found)
            # If it waits longer for the host after our call, that counts against the call.
            common = min(tally.seconds, tally.plain_seconds)
            if tally.seconds != tally.plain_seconds:
                excess = Tally(seconds=tally.seconds - common, plain_seconds=tally.plain_seconds - common)
                self._ledger.add(self._last, excess)
            tally.seconds = tally.plain_seconds = common
            place = Place(*self._last[3:7], self._last.setup or (seconds > 0 and is_constructing()))
            operator = name.partition(".")[0] if seconds else "views"
            self._ledger.add(place.kind("", OTHER_WORK, operator, self._target), tally)
        if name == SYNCHRONISING_OP:
            self._timelines.wait()

    def _say(self, blind_spot: str) -> None:
        """Enter in the ledger a sentence on something that the prediction cannot see."""
        self._ledger.add(UNKNOWN_PLACE.kind("", BLIND_SPOT, blind_spot, self._target), Tally())

    @property
    def _target(self) -> str:
        return self._gpu.target.name

    def _whole(self, name: str, run: Callable[[], Any], arguments: tuple, options: dict[str, Any]) -> Any:
        """Run a composite operator, of which a GPU may make one kernel where this device makes many."""
        found = find_composite(name)
        assert found is not None
        return self._fuse(run, partial(self._passes, *found, arguments, options))

    def _passes(
        self, operator: Operator, composite: Composite, arguments: tuple, options: dict[str, Any]
    ) -> list[_Row] | None:
        """Forecast a composite's fused passes, or return None if the target takes PyTorch's steps too."""
        arguments, options = self._narrowed(arguments, options)
        calls = composite.on_a_gpu(*arguments, **options) or ()
        rows = [self._row_of(operator, call, (*arguments, *options.values())) for call in calls]
        if not calls or (calls[0].makes_inner_calls and not rows[0].found.scheme):
            return None
        if self._checker:
            self._checker.expect(self._places, calls[0])
        return rows

    def _recurrent(self, cell: str, run: Callable[..., Any], *arguments: Any) -> Any:
        return self._whole(f"{cell}.input", partial(run, *arguments), arguments, {})

    def _flex(self, run: Callable[..., Any], *arguments: Any) -> Any:
        """Run FlexAttention, and count it as the two kernels that a GPU would run."""

        def passes() -> list[_Row]:
            query, key, value = self._narrowed(arguments[:3], {})[0]
            if (density := layers.flex_density(arguments[4])) is None:
                self._say(DENSE_MASK)
            counted = layers.flex_passes(query, key, value, 1 if density is None else density)
            rows = (self._counted_row(each, query) for each in counted)
            return [_on_tensor_cores(row, query, bool(x), self._gpu) for x, row in enumerate(rows)]

        return self._fuse(partial(run, *arguments), passes)

    def _fuse(self, run: Callable[[], Any], passes: Callable[[], Sequence[_Row] | None]) -> Any:
        """Run a function, and count it as the two `passes` in place of its operators, if there are any."""
        # Looking at the arguments makes views, which are not the program's.
        if (
            self._fusing
            or get_ident() != self._thread
            or not (rows := self._as_one(partial(call_or_none, passes)))
        ):
            return run()
        place, first = call_or_none(self._places.find) or UNKNOWN_PLACE, nodes.next_node_number()
        result = self._as_one(run)
        call_or_none(self._record, rows[0], place)
        self._fused.spread(result, range(first, nodes.next_node_number()), value=True)
        if outputs := [x for x in storage.leaves(result) if isinstance(x, Tensor) and x.grad_fn is not None]:
            backward = partial(call_or_none, self._record, rows[1], place._replace(direction="backward"))
            torch.autograd.graph.register_multi_grad_hook(outputs, lambda _: backward(), mode="any")
        return result

    def _as_one(self, function: Callable[[], Any]) -> Any:
        """Run a function without counting the operators that it calls."""
        before, self._fusing = self._fusing, True
        try:
            return function()
        finally:
            self._fusing = before

    def _stand_in_for_triton(self, patches: ExitStack) -> None:
        from dotwise.tools.run.launching import stand_in

        stand_in(self._gpu.target, Dots(self._ledger, self._places, self._target), self._launch, patches)

    def _launch(self, name: str, tensors: list[Tensor], run: Callable[[], Any]) -> Any:
        """Run a Triton kernel's launch, and charge it for the bytes of its tensors."""
        result, seconds = self._as_one(run), kernel_time(tensors, self._gpu)
        self._say(KERNELS_BY_BYTES)
        found = Forecast.constant(IS_KERNEL, host=0, seconds=seconds)
        dtype = dtype_of(tensors[0]) if tensors else "float32"
        call_or_none(lambda: self._record(_Row(name, 0, dtype, found, OUT_OF_REACH), self._places.find()))
        return result


def _run_caller(function: Any, device: torch.device, arguments: tuple, options: dict[str, Any]) -> Any:
    """Run an operator's kernel, with the calls that it would make on a device that has values."""
    name = dispatcher.aten_name(function)
    for each in OPERATORS if device.type == "meta" else ():
        if name in each.on_meta and (result := each.on_meta[name](*arguments, **options)) is not None:
            return result
    return dispatcher.run_kernel(function, device, *arguments, **options)


def _on_tensor_cores(row: _Row, query: Tensor, backward: bool, gpu: Gpu) -> _Row:
    """Return the row of a pass of FlexAttention under the drop-in."""
    found, is_raised = row.found, row.found.coarse and kernels.is_asked(kernels.FLEX_ATTENTION_MARK)
    is_wanted = is_raised or (flex.is_on and not found.coarse and query.dtype is torch.float32)
    if is_wanted and flex.tiles_for("backward" if backward else "forward", query.shape[-1], gpu.target):
        ours = found.float32 / layers.FLEX_GAINS[backward]
        return row._replace(found=found._replace(dotwise_seconds=ours, coarse=None), route=layers.FLEX_ROUTE)
    ours = found.tf32 * layers.RAISED_SLOWDOWN
    return row._replace(found=found._replace(dotwise_seconds=ours, coarse=None)) if is_raised else row
