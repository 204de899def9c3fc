"""Kernels in Python that stand in for PyTorch's, and hand back what they do not take."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from dotwise.numerics.schemes import LEVELS, SCHEMES, level_of
from dotwise.ops.base import Call, Counted, Operator, Route, Taken, follow
from dotwise.ops.registry import OPERATORS
from dotwise.runtime import compat, fallback
from dotwise.runtime.bypass import past_the_drop_in, this_thread

Kernel = Callable[..., Any]

ON_CPU = "the tensors are on the CPU"
UNSEEN = "cannot tell where this build of PyTorch switches TF32 off, and leaves reduced precision to it"


class Watcher(Protocol):
    def left(self, call: Call, reason: str) -> None:
        """The call goes to PyTorch."""

    def routed(self, call: Call, route: Route) -> Any:
        """Must `follow` the route, and return the result."""

    def counted(self, call: Counted) -> None:
        """PyTorch has run a call that dotwise never takes."""


@dataclass
class State:
    """What the hooks read at every call."""

    precision: str | None = None
    watcher: Watcher | None = None
    passes_small: bool = False
    """Whether a call that is too small for any level may go back without a closer look."""

    def update(self, precision: str | None, watcher: Watcher | None) -> None:
        self.passes_small = precision not in SCHEMES and watcher is None
        self.precision, self.watcher = precision, watcher


state = State()


def install(library: torch.library.Library, key: str, counting: bool) -> None:
    """Replace the kernels of a dispatch key. For `counting`, also those of calls that are only counted."""
    for operator in OPERATORS:
        for name, taken in operator.taken.items():
            _replace(library, name, key, _taking, operator, taken, key.lower())
        for name, count in operator.counted.items() if counting else ():
            _replace(library, name, key, _counting, count)


def precision_for(
    precision: str | None, device_type: str, operator: Operator
) -> tuple[str | None, str | None]:
    """The precision that the drop-in gives to a call now, and any reason to leave the call to PyTorch."""
    if precision in SCHEMES:
        return precision, None
    if device_type == "cpu":
        return precision, ON_CPU
    # PyTorch needs float32's accuracy wherever it switches TF32 off, whatever the program has allowed.
    if compat.tf32_is_suspended():
        return "highest", None
    if (
        not compat.SEES_TF32_SUSPENDED
        and (precision or level_of(operator.setting(device_type, None)).name) != "highest"
    ):
        fallback.warn_once(UNSEEN)
        return precision, f"dotwise {UNSEEN}"
    return precision, None


def _replace(
    library: torch.library.Library, name: str, key: str, make: Callable[..., Kernel], *rest: Any
) -> None:
    """Put `make(original, keys, *rest)` in place of a kernel, if there is one. `original` takes `keys`."""
    if not compat.has_kernel(name, key):
        return
    original = torch.library.get_kernel(f"aten::{name}", key).call_boxed
    hook = make(original, torch.DispatchKeySet(getattr(torch.DispatchKey, key)), *rest)
    compat.never_compile_alone(hook)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, hook, key, allow_override=True)


def _taking(original: Kernel, keys: Any, operator: Operator, taken: Taken, device_type: str) -> Kernel:
    too_small, setting = taken.too_small, operator.setting

    def hook(*arguments: Any, **options: Any) -> Any:
        # Small calls are most calls, and pay for every step here.
        if state.passes_small and too_small(*arguments):
            level = state.precision
            if level is None or setting(device_type, level) in LEVELS[level].settings:
                return original(keys, *arguments, **options)
        result = None
        if not this_thread.wants_torch:
            with compat.without_torch_function():
                result = past_the_drop_in(_take, operator, taken.parse(*arguments, **options), device_type)
        return original(keys, *arguments, **options) if result is None else result

    return hook


def _take(operator: Operator, call: Call, device_type: str) -> Any:
    """None if the call is PyTorch's."""
    watcher, reason, result = state.watcher, call.obstacle(), None
    if reason is None:
        precision, reason = precision_for(state.precision, device_type, operator)
    if reason is not None:
        if watcher is not None:
            watcher.left(call, reason)
    elif watcher is None:
        result = follow(call.route(precision), call.run)[1]
    else:
        result = watcher.routed(call, call.route(precision))
    return None if result is None else call.finish(result)


def _counting(original: Kernel, keys: Any, count: Callable[..., Counted]) -> Kernel:
    def hook(*arguments: Any, **options: Any) -> Any:
        result = original(keys, *arguments, **options)
        if state.watcher is not None and not this_thread.wants_torch:
            state.watcher.counted(count(result, *arguments))
        return result

    return hook
