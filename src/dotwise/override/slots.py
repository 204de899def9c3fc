"""Put a Python kernel in place of one of PyTorch's, beside other threads and other libraries that do so.

`past_the_drop_in` runs a function on PyTorch's own kernels.
"""

import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.compat import dispatcher, dynamo

Kernel = Callable[..., Any]

_NO_BACKEND = "PrivateUse3"
"""A key with no kernels of its own, for which PyTorch gives an operator's kernel for any device."""

WAITS = {
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("selectors", "select"),
    ("concurrent.futures.thread", "_worker"),
    ("dotwise.runtime.compiling_ahead", "_listen"),
    ("torch._inductor.compile_worker.subproc_pool", "_recv_msg"),
    ("torch._inductor.compile_worker.timer", "check"),
}
"""A thread whose innermost frame is of one of these modules and functions is running no operator."""

_latest: dict[tuple[str, str], Any] = {}
"""The newest kernel of each slot. Holding it keeps PyTorch from freeing it under a call that is inside it."""
_lock = threading.RLock()


class Slot:
    """One operator's kernel for one dispatch key. `make` gives the slot's hook."""

    original: Kernel
    """The kernel that the hook has replaced. Unlike `call_original`, it fails once that kernel `is_gone`."""

    def __init__(self, name: str, key: str, make: Callable[["Slot"], Kernel]) -> None:
        self._name, self._key = name, key
        self._keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
        self._hook = make(self)
        self._library: torch.library.Library | None = None
        dynamo.never_compile_alone(self._hook)

    def call_original(self, *arguments: Any, **options: Any) -> Any:
        """Run the kernel that the hook has replaced, or the next one if its library has since left."""
        original = self.original
        try:
            return original(*arguments, **options)
        except RuntimeError as error:
            if not is_gone(error):
                raise
        with _lock:
            if self.original is original and not self._reinstall():
                self.original = self._for_any_device()
        return self.original(*arguments, **options)

    def is_on_top(self) -> bool:
        """Return False if another library has registered over the hook, and may be calling it."""
        return repr(torch.library.get_kernel(self._name, self._key)) == self._signature

    def remove(self) -> bool:
        """Give the operator its earlier kernel back, and return whether that was possible."""
        return self._library is None or dispatcher.unregister(self._library)

    def install(self) -> None:
        """Register the hook as the operator's kernel, and keep the kernel that it replaces."""
        namespace, _, name = self._name.partition("::")
        self.original = self._find_kernel(self._key)
        self._library = torch.library.Library(namespace, "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(name, self._hook, self._key, allow_override=True)
        dispatcher.allow_replacing(self._library)
        self._kernel = _latest[self._name, self._key] = torch.library.get_kernel(self._name, self._key)
        self._signature = repr(self._kernel)

    def _find_kernel(self, key: str) -> Kernel:
        """Return a function that calls the operator's present kernel for that dispatch key."""
        return partial(torch.library.get_kernel(self._name, key).call_boxed, self._keys)

    def _reinstall(self) -> bool:
        """Register the hook again to find the kernel beneath it, since PyTorch returns only the topmost."""
        if not (self.is_on_top() and self.remove()):
            return False
        # The call that has led here is still inside the old kernel.
        self._retired = self._kernel
        self.install()
        return True

    def _for_any_device(self) -> Kernel:
        """Return the operator's generic kernel. Its inner calls, such as `mm.out`, bypass the drop-in."""
        kernel = self._find_kernel(_NO_BACKEND)
        return lambda *arguments, **options: past_the_drop_in(lambda: kernel(*arguments, **options))


def is_gone(error: RuntimeError) -> bool:
    """Return whether a kernel has raised this because its library has removed it."""
    return "SafeKernelFunction has been invalidated" in str(error)


def others_are_idle() -> bool:
    """Return whether no other thread can be calling an operator, which must hold to remove a kernel."""
    frames = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return all((frame.f_globals.get("__name__"), frame.f_code.co_name) in WAITS for frame in frames)
