"""Kernels in Python that stand in for PyTorch's, and hand back what they do not take."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch

from dotwise.numerics.schemes import LEVELS, SCHEMES, level_of
from dotwise.ops.base import Call, Composite, Counted, Offer, Operator, Route, Taken, follow
from dotwise.runtime import compat, fallback, regions
from dotwise.runtime.bypass import past_the_drop_in, this_thread
from dotwise.runtime.settings import must_be_highest, will_do

Kernel = Callable[..., Any]
Part = Literal["taken", "composites", "counted", "watched"]
"""Of an `Operator`. The last two are for a watcher alone."""
_Result = TypeVar("_Result")

ON_CPU = "the tensors are on the CPU"
KEPT_OUT = "ops leaves this operator out"
UNSEEN = "cannot tell where this build of PyTorch switches TF32 off, and leaves reduced precision to it"


@dataclass(slots=True)
class Original:
    """PyTorch's kernel, ready to run on a call's arguments."""

    kernel: Kernel
    keys: Any
    arguments: tuple
    options: dict[str, Any]

    def __call__(self) -> Any:
        return self.kernel(self.keys, *self.arguments, **self.options)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in self.arguments if isinstance(x, torch.Tensor)]


class Watcher(Protocol):
    """Each method must run the call, and return its result."""

    def left(self, call: Call, reason: str, theirs: Original) -> Any:
        """The call goes to PyTorch."""

    def routed(self, call: Call, route: Route, theirs: Original) -> Any:
        """The call must `follow` the route, `on_our_own`. That may end at PyTorch's kernel."""

    def counted(self, count: Callable[[Any], Counted], theirs: Original) -> Any:
        """The call is one that dotwise never takes. `count` describes it, given its result."""


class Choice(NamedTuple):
    """What `enable`, `enabled` or `disable` has asked for."""

    on: bool
    precision: str | None = None
    ops: tuple[str, ...] | None = None
    """None for all."""

    def covers(self, operator: Operator) -> bool:
        return self.on and (self.ops is None or operator.name in self.ops)


OFF = Choice(False)

Interceptor = Callable[[str, Callable[[], Any], tuple, dict[str, Any]], Any]
"""Gets a composite operator's name, what runs the call, and its arguments, even while the drop-in is off."""


@dataclass
class State:
    """What the hooks read at every call."""

    choice: Choice = OFF
    precision: str | None = None
    """The choice's."""
    watcher: Watcher | None = None
    interceptor: Interceptor | None = None
    passes_small: bool = False
    """Whether a call that is too small for any level may go back without a closer look."""

    def update(self, choice: Choice, watcher: Watcher | None, interceptor: Interceptor | None) -> None:
        self.passes_small = choice.precision not in SCHEMES and watcher is None and not regions.in_use
        self.choice, self.precision = choice, choice.precision
        self.watcher, self.interceptor = watcher, interceptor


state = State()


def install(operator: Operator, key: str, part: Part) -> torch.library.Library:
    """Replace those kernels of an operator for a dispatch key, for as long as the library lasts."""
    library, device_type = (
        torch.library.Library("dotwise" if part == "watched" else "aten", "IMPL"),
        key.lower(),
    )
    for name, record in getattr(operator, part).items():
        if part == "composites":
            function = getattr(torch.ops.aten, name).default
            compat.never_compile_alone(hook := _offering(function, operator, record, device_type))
            library.impl(function, hook, f"Autograd{key}")
            # Inference mode skips that key. PyTorch allows a composite operator no kernel for "Meta".
            if key != "Meta":
                library.impl(function, hook, key)
        elif part == "counted":
            replace_kernel(library, name, key, _counting, record)
        else:
            replace_kernel(library, name, key, _taking, operator, record, device_type)
    return library


def precision_for(
    precision: str | None, device_type: str, operator: Operator
) -> tuple[str | None, str | None]:
    """The precision that the drop-in gives to a call now, and any reason to leave the call to PyTorch."""
    if precision in SCHEMES:
        return precision, None
    if device_type == "cpu":
        return precision, ON_CPU
    if must_be_highest(precision):
        return "highest", None
    if (
        not compat.SEES_TF32_SUSPENDED
        and (precision or level_of(operator.setting(device_type, None)).name) != "highest"
    ):
        fallback.warn_once(UNSEEN)
        return precision, f"dotwise {UNSEEN}"
    return precision, None


def replace_kernel(
    library: torch.library.Library, name: str, key: str, make: Callable[..., Kernel], *rest: Any
) -> None:
    """Put `make(original, keys, *rest)` in place of a kernel, if there is one. `original` takes `keys`."""
    if not compat.has_kernel(library.ns, name, key):
        return
    original = torch.library.get_kernel(f"{library.ns}::{name}", key).call_boxed
    hook = make(original, torch.DispatchKeySet(getattr(torch.DispatchKey, key)), *rest)
    compat.never_compile_alone(hook)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, hook, key, allow_override=True)


def run_by(route: Route, call: Call, theirs: Original) -> Any:
    """For a watcher that changes nothing."""
    result = on_our_own(follow, route, call.run)[1]
    return theirs() if result is None else on_our_own(call.finish, result)


def on_our_own(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call it unseen by the drop-in, and by any `__torch_function__` of the program's."""
    with compat.without_torch_function():
        return past_the_drop_in(function, *arguments)


def _taking(original: Kernel, keys: Any, operator: Operator, taken: Taken, device_type: str) -> Kernel:
    too_small, setting = taken.too_small, operator.setting
    hand_back = taken.hand_back or partial(original, keys)

    def hook(*arguments: Any, **options: Any) -> Any:
        # Small calls are most calls, and pay for every step here.
        if state.passes_small and too_small(*arguments):
            level = state.precision
            if level is None or setting(device_type, level) in LEVELS[level].settings:
                return hand_back(*arguments, **options)
        if this_thread.wants_torch:
            return hand_back(*arguments, **options)
        if not regions.in_use or (region := regions.in_force()) is None:
            if state.choice.covers(operator):
                return serve(state.precision, arguments, options)
            if state.choice.on and state.watcher is not None:
                call = on_our_own(partial(taken.parse, *arguments, **options))
                return state.watcher.left(call, KEPT_OUT, Original(original, keys, arguments, options))
            return hand_back(*arguments, **options)
        result = serve(region.precision, arguments, options)
        regions.note(result, region)
        return result

    def serve(precision: str | None, arguments: tuple, options: dict[str, Any]) -> Any:
        watcher = state.watcher
        if watcher is not None:
            theirs = Original(original, keys, arguments, options)
            call = on_our_own(partial(taken.parse, *arguments, **options))
            route = on_our_own(route_of, operator, call, precision, device_type)
            return (
                watcher.left(call, route, theirs)
                if isinstance(route, str)
                else watcher.routed(call, route, theirs)
            )
        result = None
        if not (
            regions.in_use and will_do(precision, setting(device_type, precision)) and too_small(*arguments)
        ):
            with compat.without_torch_function():
                result = past_the_drop_in(
                    _take, operator, taken.parse(*arguments, **options), precision, device_type
                )
        return hand_back(*arguments, **options) if result is None else result

    return hook


def _offering(function: Any, operator: Operator, composite: Composite, device_type: str) -> Kernel:
    name, steps, too_small = compat.aten_name(function), compat.steps_of(function), composite.too_small

    def hook(*arguments: Any, **options: Any) -> Any:
        if state.interceptor is not None:
            return state.interceptor(name, partial(serve, arguments, options), arguments, options)
        if state.passes_small and state.precision is None and too_small(*arguments):
            return steps(*arguments, **options)
        return serve(arguments, options)

    def serve(arguments: tuple, options: dict[str, Any]) -> Any:
        theirs, watcher = partial(steps, *arguments, **options), state.watcher
        assigned = regions.precision_in_force()
        if (
            this_thread.wants_torch
            or device_type == "meta"
            or not (assigned or state.choice.covers(operator))
        ):
            return theirs()
        precision = assigned or state.precision

        def note(row: Counted) -> None:
            if watcher is not None:
                watcher.counted(lambda _: row, Original(lambda *_, **__: None, None, arguments, options))

        with compat.without_torch_function():
            setting = operator.setting(device_type, precision)
            if watcher is None and will_do(precision, setting) and too_small(*arguments):
                return theirs()
            offer = Offer(*precision_for(precision, device_type, operator), theirs, watcher is not None, note)
            return composite.take(offer, *arguments, **options)

    return hook


def route_of(operator: Operator, call: Call, precision: str | None, device_type: str) -> Route | str:
    """Or why the call is PyTorch's."""
    if (reason := call.obstacle()) is None:
        precision, reason = precision_for(call.precision or precision, device_type, operator)
    return reason or call.route(precision)


def _take(operator: Operator, call: Call, precision: str | None, device_type: str) -> Any:
    """None if the call is PyTorch's."""
    route = route_of(operator, call, precision, device_type)
    result = None if isinstance(route, str) else follow(route, call.run)[1]
    return None if result is None else call.finish(result)


def _counting(original: Kernel, keys: Any, count: Callable[..., Counted]) -> Kernel:
    def hook(*arguments: Any, **options: Any) -> Any:
        theirs = Original(original, keys, arguments, options)
        if state.watcher is None or this_thread.wants_torch:
            return theirs()
        return state.watcher.counted(lambda result: count(result, *arguments), theirs)

    return hook
