"""`enable`, `disable` and `enabled`."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from dotwise.hardware import devices, toolchain
from dotwise.numerics.schemes import SCHEMES, lookup
from dotwise.override import hooks

OLDEST_TORCH = "2.9"
"""The first with `torch.library.get_kernel`."""


@dataclass(eq=False)
class _Scope:
    on: bool
    precision: str | None = None


_scopes = [_Scope(False)]
"""The process's own, and one for each `enabled` that has been entered. The last is in force."""
_libraries: dict[str, torch.library.Library] = {}
_watcher: hooks.Watcher | None = None
_waiting_for_cuda = False
_lock = threading.RLock()


def enable(precision: str | None = None) -> None:
    """Make PyTorch's float32 matrix products go through dotwise, forward and backward, in every thread.

    Args:
        precision: A level or a scheme, as for `matmul`. None follows PyTorch's setting at each call. A
            scheme takes every float32 product, on the CPU too.
    """
    _check(precision)
    with _lock:
        _scopes[-1].on, _scopes[-1].precision = True, precision
    _apply()


def disable() -> None:
    """Give PyTorch its own kernels back."""
    with _lock:
        _scopes[-1].on = False
    _apply()


def enabled(precision: str | None = None) -> AbstractContextManager[None]:
    """`enable` for the length of a `with` block or of a decorated function, and then as it was before."""
    _check(precision)
    return _entered(precision)


def watch(watcher: hooks.Watcher | None) -> None:
    """Show it every product while the drop-in is on, on any device."""
    global _watcher
    _watcher = watcher
    _apply()


@contextmanager
def _entered(precision: str | None) -> Iterator[None]:
    scope = _Scope(True, precision)
    with _lock:
        _scopes.append(scope)
    try:
        _apply()
        yield
    finally:
        with _lock:
            _scopes.remove(scope)
        _apply()


def _check(precision: str | None) -> None:
    if precision is not None:
        lookup(precision)
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(
            f"dotwise.enable() needs PyTorch {OLDEST_TORCH} or newer, not {torch.__version__}; "
            "upgrade, or call dotwise.matmul and dotwise.linear"
        )


def _apply() -> None:
    global _waiting_for_cuda
    # To look at a GPU now would fix CUDA_VISIBLE_DEVICES and break fork, and no tensor is on one yet.
    if _scopes[-1].on and not (_waiting_for_cuda or torch.cuda.is_initialized()):
        _waiting_for_cuda = True
        torch.cuda._lazy_call(_install)
    _install()


def _install() -> None:
    with _lock:
        scope = _scopes[-1]
        hooks.settings.update(scope.precision if scope.on else None, _watcher)
        wanted = _keys(scope.precision) if scope.on else set()
        for key in _libraries.keys() - wanted:
            _libraries.pop(key)._destroy()
        for key in wanted - _libraries.keys():
            _libraries[key] = torch.library.Library("aten", "IMPL")
            hooks.install(_libraries[key], key)


def _keys(precision: str | None) -> set[str]:
    if precision in SCHEMES or _watcher is not None:
        return {"CPU", "CUDA"} if torch.backends.cuda.is_built() else {"CPU"}
    # PyTorch calls back from inside its start-up, where it counts as started for this thread alone.
    if not (torch.cuda.is_initialized() or getattr(torch.cuda._tls, "is_initializing", False)):
        return set()
    cards = [devices.describe_gpu(torch.device("cuda", each)) for each in range(torch.cuda.device_count())]
    pays = any(card.target.rates for card in cards)
    # A level that is named must hold on any GPU, if PyTorch is set too coarse for it.
    return {"CUDA"} if (pays or precision is not None) and not toolchain.triton_shortfall() else set()
