"""`enable` and `disable`: the state that is in force, and the hooks that it needs."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakSet

import torch

from dotwise.hardware import devices, toolchain
from dotwise.numerics.schemes import SCHEMES, lookup
from dotwise.override import hooks
from dotwise.runtime import compat, regions

OLDEST_TORCH = "2.9"
"""The first with `torch.library.get_kernel`."""

HAS_DROP_IN = hasattr(torch.library, "get_kernel")


@dataclass(eq=False)
class Scope:
    on: bool
    precision: str | None = None


_scopes = [Scope(False)]
"""The process's own, and one for each `enabled` that has been entered. The last is in force."""
_regions = WeakSet[regions.Region]()
"""Of the modules that have a precision of their own, for which the hooks are needed in any scope."""
_libraries: dict[tuple[str, bool], torch.library.Library] = {}
"""By dispatch key, and by whether a watcher counts calls."""
_watcher: hooks.Watcher | None = None
_waiting_for_cuda = False
_lock = threading.RLock()


def enable(precision: str | None = None) -> None:
    """Make PyTorch's float32 matrix products go through dotwise, forward and backward, in every thread.

    Args:
        precision: A level or a scheme, as for `matmul`. None follows PyTorch's setting at each call. A
            scheme takes every float32 product, on the CPU too.
    """
    check(precision)
    with _lock:
        _scopes[-1].on, _scopes[-1].precision = True, precision
    _apply()


def disable() -> None:
    """Give PyTorch its own kernels back."""
    with _lock:
        _scopes[-1].on = False
    _apply()


def watch(watcher: hooks.Watcher | None) -> hooks.Watcher | None:
    """Show it every operator's calls where the drop-in is on, on any device. Returns the one before."""
    global _watcher
    before, _watcher = _watcher, watcher
    _apply()
    return before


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
    if (_scopes[-1].on or _regions) and not (_waiting_for_cuda or torch.cuda.is_initialized()):
        _waiting_for_cuda = True
        compat.when_cuda_starts(_install)
    _install()


def _install() -> None:
    with _lock:
        scope = _scopes[-1]
        precisions: set[str | None] = {each.precision for each in _regions}
        regions.in_use = bool(precisions)
        hooks.state.update(scope.on, scope.precision if scope.on else None, _watcher)
        precisions |= {scope.precision} if scope.on else set()
        wanted = {(key, _watcher is not None) for each in precisions for key in _keys(each)}
        for each in _libraries.keys() - wanted:
            compat.unregister(_libraries.pop(each))
        for each in wanted - _libraries.keys():
            _libraries[each] = torch.library.Library("aten", "IMPL")
            hooks.install(_libraries[each], *each)


def _keys(precision: str | None) -> set[str]:
    if precision in SCHEMES or _watcher is not None:
        return {"CPU", "CUDA"} if torch.backends.cuda.is_built() else {"CPU"}
    if not compat.cuda_has_started():
        return set()
    cards = [devices.describe_gpu(torch.device("cuda", each)) for each in range(torch.cuda.device_count())]
    pays = any(card.target.rates for card in cards)
    # A level that is named must hold on any GPU, if PyTorch is set too coarse for it.
    return {"CUDA"} if (pays or precision is not None) and not toolchain.triton_shortfall() else set()
