"""Kernels in Python that stand in for PyTorch's, and hand back what they do not take.

A hook fills a slot, which is one operator's kernel for one dispatch key. It finds the choice in force: a
precision, with the operators that it covers. That comes from the drop-in, or from a region, the call of a
module to which `assign` has given a precision. For a backward pass, `history` has recorded the forward pass's
choice. `will_do` says whether PyTorch's own setting keeps a precision's promise.

`follow_route` runs a route, and routes the call again if a kernel fails or memory runs out. A shortcut
launches a repeated call with no further checks. A composite operator gets an `Offer` instead: its precision,
and a way to run PyTorch's steps. A watcher, such as the report, is shown each call that the drop-in sees.
`past_the_drop_in` runs a function on PyTorch's own kernels. `must_be_highest` is true where PyTorch has
switched TF32 off for a step of its own. `steps_of` gives the kernel that runs a composite operator as
PyTorch's own steps. Autograd makes `AFTER_A_VIEW` nodes after an in-place kernel on a view.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

import torch

from dotwise.numerics.schemes import SCHEMES, level_of
from dotwise.ops.base import (
    RETRIED_ERRORS,
    Call,
    Composite,
    Counted,
    Offer,
    Operator,
    Route,
    Taken,
    follow_route,
)
from dotwise.override.slots import Kernel, Slot, is_gone
from dotwise.runtime import choices, fallback, history, regions
from dotwise.runtime.bypass import past_the_drop_in, this_thread
from dotwise.runtime.compat import dispatcher, flags, nodes
from dotwise.runtime.settings import must_be_highest, will_do
from dotwise.runtime.signature import signature

Part = Literal["taken", "composites", "counted", "watched"]
"""A field of `Operator` that gets hooks. The last two get them only for a watcher."""
_Result = TypeVar("_Result")

ON_CPU = "the tensors are on the CPU"
KEPT_OUT = "ops leaves this operator out"
UNSEEN = "cannot tell where this build of PyTorch switches TF32 off, and leaves reduced precision to it"


@dataclass(slots=True)
class Original:
    """PyTorch's kernel, ready to run on a call's arguments."""

    kernel: Kernel
    arguments: tuple
    options: dict[str, Any]
    since: float = field(default_factory=time.perf_counter)
    """When the hook began the work that it does only for a watcher."""

    def __call__(self) -> Any:
        return self.kernel(*self.arguments, **self.options)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in self.arguments if isinstance(x, torch.Tensor)]


class Watcher(Protocol):
    """An observer of the drop-in's calls, such as the report.

    Each method must run the call, and return its result.
    """

    others: Operator
    """Further aten operators that it is to be shown, as `counted`."""

    def left(self, call: Call, reason: str, pytorch_kernel: Original) -> Any:
        """Run a call that goes to PyTorch."""

    def routed(self, call: Call, route: Route, pytorch_kernel: Original) -> Any:
        """Run a call that must `follow_route` the route, `on_our_own`. That may end at PyTorch's kernel."""

    def counted(self, count: Callable[[Any], Counted], pytorch_kernel: Original) -> Any:
        """Run a call that dotwise never takes. `count` describes it, given its result."""


Interceptor = Callable[[str, Callable[[], Any], tuple, dict[str, Any]], Any]
"""A function of a composite operator's name, what runs the call, and its arguments. It sees every call."""


@dataclass
class State:
    """What the hooks read at every call."""

    watcher: Watcher | None = None
    interceptor: Interceptor | None = None
    passes_small: bool = False
    """Whether a call that is too small for any level may go back without a closer look."""

    def update(self) -> None:
        unnamed = choices.shared is not None and choices.shared.choice.precision is None
        self.passes_small = unnamed and self.watcher is None and not regions.in_use


state = State()


def make_slots(operator: Operator, key: str, part: Part) -> list[Slot]:
    """Make the hooks for those kernels of an operator and a dispatch key, ready to be installed."""
    namespace, device_type, slots = "dotwise" if part == "watched" else "aten", key.lower(), []
    for name, record in getattr(operator, part).items():
        if part == "composites":
            make = partial(_offering, dispatcher.overload(name), operator, record, device_type)
            # Inference mode skips the first key. PyTorch allows a composite operator no kernel for "Meta".
            keys = [f"Autograd{key}", *[key] * (key != "Meta")]
        elif part == "counted":
            make, keys = partial(_counting, record), [key]
        else:
            make = partial(_taking, operator, record, device_type, name.endswith("_"))
            keys = [key] * record.hooked
        slots += [
            Slot(f"{namespace}::{name}", x, make) for x in keys if dispatcher.has_kernel(namespace, name, x)
        ]
    return slots


def precision_for(
    precision: str | None, device_type: str, operator: Operator
) -> tuple[str | None, str | None]:
    """Return the precision that the drop-in gives to a call now, and any reason to leave the call to
    PyTorch."""
    if precision in SCHEMES:
        return precision, None
    if device_type == "cpu":
        return precision, ON_CPU
    if must_be_highest(precision):
        return "highest", None
    if (
        not flags.SEES_TF32_SUSPENDED
        and (precision or level_of(operator.setting(device_type, None)).name) != "highest"
    ):
        fallback.warn_once(UNSEEN)
        return precision, f"dotwise {UNSEEN}"
    return precision, None


def run_by(route: Route, call: Call, pytorch_kernel: Original) -> Any:
    """Run a call by its route, for a watcher that changes nothing."""
    result = on_our_own(follow_route, route, call.run)[1]
    return pytorch_kernel() if result is None else on_our_own(call.finish, result)


def on_our_own(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call it unseen by the drop-in, and by any `__torch_function__` of the program's."""
    with flags.without_torch_function():
        return past_the_drop_in(function, *arguments)


def _taking(operator: Operator, taken: Taken, device_type: str, in_place: bool, slot: Slot) -> Kernel:
    """Make the hook of an operator that dotwise may take. Its first lines hand small calls back."""
    original = slot.call_original
    too_small, setting, spare = taken.too_small, operator.setting, nodes.AFTER_A_VIEW * in_place
    unnamed_setting, read_flags = partial(setting, device_type, None), taken.flags(device_type)

    def hook(*arguments: Any, **options: Any) -> Any:
        # Small calls are most calls, and pay for every step here.
        if state.passes_small and too_small(*arguments) and not (history.in_use and nodes.running_node()):
            try:
                return slot.original(*arguments, **options)
            except RuntimeError as error:
                if not is_gone(error):
                    raise
        if this_thread.wants_torch:
            return original(*arguments, **options)
        if not regions.in_use or (region := regions.in_force()) is None:
            choice = choices.for_call(operator.name, unnamed_setting, spare)
            if choice.covers(operator.name):
                return serve(choice.precision, arguments, options)
            if choice.on and state.watcher is not None:
                pytorch_kernel = Original(original, arguments, options)
                call = on_our_own(partial(taken.parse, *arguments, **options))
                return state.watcher.left(call, KEPT_OUT, pytorch_kernel)
            return original(*arguments, **options)
        result = serve(region.precision, arguments, options)
        regions.note(result, region)
        return result

    def is_left_at_once(precision: str | None, arguments: tuple) -> bool:
        if precision in SCHEMES or not too_small(*arguments):
            return False
        return will_do(
            precision, "tf32" if taken.allows_tf32(*arguments) else setting(device_type, precision)
        )

    def serve(precision: str | None, arguments: tuple, options: dict[str, Any]) -> Any:
        watcher = state.watcher
        if watcher is not None:
            pytorch_kernel = Original(original, arguments, options)
            call = on_our_own(partial(taken.parse, *arguments, **options))
            route = on_our_own(route_of, operator, call, precision, device_type)
            return (
                watcher.left(call, route, pytorch_kernel)
                if isinstance(route, str)
                else watcher.routed(call, route, pytorch_kernel)
            )
        if not state.passes_small and is_left_at_once(precision, arguments):
            return original(*arguments, **options)
        with flags.without_torch_function():
            if read_flags is None:
                memo = _Memo()
            else:
                named = (*options, *signature(options.values())) if options else None
                memo = _memo_for(taken.parse, precision, read_flags(), named, *signature(arguments))
            result = None
            if memo.shortcut is not None:
                try:
                    result = memo.shortcut(*arguments, **options)
                except RETRIED_ERRORS:
                    memo.shortcut = None
            if result is None and not memo.is_left:
                call = taken.parse(*arguments, **options)
                result = past_the_drop_in(_take, memo, operator, call, precision, device_type)
        return original(*arguments, **options) if result is None else result

    return hook


def _offering(function: Any, operator: Operator, composite: Composite, device_type: str, _: Slot) -> Kernel:
    """Make the hook of a composite operator such as attention. It runs above autograd."""
    name = dispatcher.aten_name(function)
    steps = dispatcher.steps_of(function)
    too_small = composite.too_small

    def hook(*arguments: Any, **options: Any) -> Any:
        if state.interceptor is not None:
            return state.interceptor(name, partial(serve, arguments, options), arguments, options)
        if state.passes_small and too_small(*arguments):
            return steps(*arguments, **options)
        return serve(arguments, options)

    def serve(arguments: tuple, options: dict[str, Any]) -> Any:
        pytorch_kernel, watcher = partial(steps, *arguments, **options), state.watcher
        assigned, choice = regions.precision_in_force(), choices.in_force().choice
        if this_thread.wants_torch or device_type == "meta" or not (assigned or choice.covers(operator.name)):
            return pytorch_kernel()
        precision = assigned or choice.precision
        with flags.without_torch_function():
            small = watcher is None and not state.passes_small and too_small(*arguments)
            if small and will_do(precision, operator.setting(device_type, precision)):
                return pytorch_kernel()
            note = None if watcher is None else partial(_note, watcher, arguments, options)
            offer = Offer(*precision_for(precision, device_type, operator), pytorch_kernel, note, _run)
            return composite.take(offer, *arguments, **options)

    return hook


def _run(call: Call, route: Route, operand: torch.Tensor) -> Any:
    """Run a composite operator's call by its route, through the watcher if there is one."""
    if state.watcher is None:
        return on_our_own(follow_route, route, call.run)[1]
    return state.watcher.routed(call, route, Original(lambda _: None, (operand,), {}))


def _note(watcher: Watcher, arguments: tuple, options: dict[str, Any], row: Counted) -> None:
    """Give the report a row for a composite call that is left to PyTorch."""
    watcher.counted(lambda _: row, Original(lambda *_, **__: None, arguments, options))


def route_of(operator: Operator, call: Call, precision: str | None, device_type: str) -> Route | str:
    """Return the route, or the reason to leave the call to PyTorch."""
    if (reason := call.why_declined()) is None:
        precision, reason = precision_for(call.precision or precision, device_type, operator)
    return reason or call.route(precision)


@dataclass(slots=True)
class _Memo:
    """What the first calls of one signature have found out, for those that follow."""

    is_left: bool = False
    route: Route | None = None
    shortcut: Callable[..., Any] | None = None
    has_asked: bool = False
    """Whether a call has been asked for its shortcut. The first is not, since its shape may never return."""


@fallback.cache_routes
def _memo_for(*_: Any) -> _Memo:
    """Return the memo of a call's operator, precision, flags and signature. It is empty at first."""
    return _Memo()


def _take(memo: _Memo, operator: Operator, call: Call, precision: str | None, device_type: str) -> Any:
    """Return the call's finished result, or None if it is PyTorch's."""
    is_new = memo.route is None
    route = memo.route or route_of(operator, call, precision, device_type)
    if isinstance(route, str) or route.engine == "torch":
        memo.is_left = True
        return None
    memo.route, (followed, result) = route, follow_route(route, call.run)
    if not (is_new or memo.has_asked) and followed is route:
        memo.shortcut, memo.has_asked = call.shortcut(route), True
    return None if result is None else call.finish(result)


def _counting(count: Callable[..., Counted], slot: Slot) -> Kernel:
    """Make the hook of an operator that the report only counts."""

    def hook(*arguments: Any, **options: Any) -> Any:
        pytorch_kernel = Original(slot.call_original, arguments, options)
        if state.watcher is None or this_thread.wants_torch:
            return pytorch_kernel()
        return state.watcher.counted(lambda result: count(result, *arguments), pytorch_kernel)

    return hook
