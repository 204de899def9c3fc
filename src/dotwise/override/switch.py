"""`enable` and `disable`: the state that is in force, and the hooks that it needs."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch

from dotwise.hardware import devices, toolchain
from dotwise.numerics.schemes import SCHEMES, lookup
from dotwise.ops.base import Operator
from dotwise.ops.names import check_names
from dotwise.ops.registry import OPERATORS
from dotwise.override import autotune, caches, checkpoints, hooks
from dotwise.override.hooks import OFF, Choice
from dotwise.runtime import compat, regions

OLDEST_TORCH = "2.9"
"""The first with `torch.library.get_kernel`."""

HAS_DROP_IN = hasattr(torch.library, "get_kernel")


@dataclass(eq=False)
class Scope:
    choice: Choice


_scopes = [Scope(OFF)]
"""The process's own, and one for each `enabled` that has been entered. The last is in force."""
_regions = WeakSet[regions.Region]()
"""Of the modules that have a precision of their own, for which the hooks are needed in any scope."""
_libraries: dict[tuple[str, str, hooks.Part], torch.library.Library] = {}
"""By operator, dispatch key and part."""
_watcher: hooks.Watcher | None = None
_interceptor: hooks.Interceptor | None = None
_waiting_for_cuda = False
_lock = threading.RLock()


def enable(precision: str | None = None, *, ops: Iterable[str] | None = None) -> None:
    """Send PyTorch's float32 products, attention, convolutions and solvers through dotwise, in every thread.

    Args:
        precision: A level or a scheme, as for `matmul`. None follows PyTorch's setting at each call. A
            scheme takes every float32 product, on the CPU too.
        ops: The operators to take, from "matmul", "attention", "convolution" and "linalg". None is all.
    """
    check(precision)
    choice = Choice(True, precision, check_names(ops))
    with _lock:
        _scopes[-1].choice = choice
    _apply()


def disable() -> None:
    """Give PyTorch its own kernels back."""
    with _lock:
        _scopes[-1].choice = OFF
    _apply()


def watch(watcher: hooks.Watcher | None) -> hooks.Watcher | None:
    """Show it every operator's calls where the drop-in is on, on any device. Returns the one before."""
    global _watcher
    before, _watcher = _watcher, watcher
    _apply()
    return before


def intercept(interceptor: hooks.Interceptor | None) -> None:
    """Hand it every call of a composite operator, on any device."""
    global _interceptor
    _interceptor = interceptor
    _apply()


def claim(new: Iterable[regions.Region]) -> None:
    """Serve these too, and no longer those that are inactive."""
    with _lock:
        _regions.update(new)
        _regions.difference_update([each for each in _regions if not each.active])
    _apply()


def push(scopes: list[Scope]) -> None:
    with _lock:
        _scopes.extend(scopes)
    try:
        _apply()
    except BaseException:
        pop(scopes)
        raise


def pop(scopes: list[Scope]) -> None:
    """They need not be the last."""
    with _lock:
        _scopes[:] = [each for each in _scopes if each not in scopes]
    _apply()


def _visit(choice: Choice, function: Callable[[], Any]) -> Any:
    push(scopes := [Scope(choice)])
    try:
        return function()
    finally:
        pop(scopes)


def from_here_on(scope: Scope) -> list[Scope]:
    """That scope, and those that were entered after it."""
    return _scopes[_scopes.index(scope) :]


def check(precision: str | None, function: str = "enable") -> None:
    """Raises if the drop-in cannot be switched on with it."""
    if precision is not None:
        lookup(precision)
    if not HAS_DROP_IN:
        raise RuntimeError(
            f"dotwise.{function}() needs PyTorch {OLDEST_TORCH} or newer, not {torch.__version__}; "
            "upgrade, or call dotwise.matmul and dotwise.linear"
        )


def _apply() -> None:
    global _waiting_for_cuda
    # To look at a GPU now would fix CUDA_VISIBLE_DEVICES and break fork, and no tensor is on one yet.
    if (_scopes[-1].choice.on or _regions) and not (_waiting_for_cuda or torch.cuda.is_initialized()):
        _waiting_for_cuda = True
        compat.when_cuda_starts(_install)
    _install()


def _install() -> None:
    with _lock:
        choice, assigned = _scopes[-1].choice, {each.precision for each in _regions}
        regions.in_use = bool(assigned)
        hooks.state.update(choice, _watcher, _interceptor)
        for operator in OPERATORS:
            seen = choice.covers(operator) or (choice.on and _watcher is not None)
            _install_for(
                operator, {key for each in (*assigned, *[choice.precision] * seen) for key in _keys(each)}
            )


def _install_for(operator: Operator, keys: set[str]) -> None:
    parts: tuple[hooks.Part, ...] = ("taken", "composites", *(("counted", "watched") if _watcher else ()))
    wanted = {(operator.name, key, part) for key in keys for part in parts}
    wanted |= {(operator.name, key, parts[1]) for key in ("CPU", "CUDA", "Meta") if _interceptor}
    present = {each for each in _libraries if each[0] == operator.name}
    for each in present - wanted:
        compat.unregister(_libraries.pop(each))
    for each in wanted - present:
        _libraries[each] = hooks.install(operator, *each[1:])
    if wanted == present:
        return
    caches.mark(operator.name, bool(keys))
    autotune.narrow()
    for name in operator.composites:
        checkpoints.follow(_visit)
        compat.forget_dispatch(getattr(torch.ops.aten, name).default)


def _keys(precision: str | None) -> set[str]:
    if precision in SCHEMES or _watcher is not None:
        return {"CPU", "CUDA"} if torch.backends.cuda.is_built() else {"CPU"}
    if not compat.cuda_has_started():
        return set()
    cards = [devices.describe_gpu(torch.device("cuda", each)) for each in range(torch.cuda.device_count())]
    pays = any(card.target.rates for card in cards)
    # A level that is named must hold on any GPU, if PyTorch is set too coarse for it.
    return {"CUDA"} if (pays or precision is not None) and not toolchain.triton_shortfall() else set()
