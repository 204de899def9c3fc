"""PyTorch's switches for precision, autocast and `__torch_function__`.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
`PRIVATE_FAST_PATHS` is the feature of the private names that only stand in for a slower public function.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from dotwise.runtime.compat.feature import PRIVATE_FAST_PATHS, Feature

_UNSEEN = Feature("a program's __torch_function__ also sees the calls that dotwise makes")


def _public_precision(backend: str, operation: str) -> str:
    owner = "cudnn" if backend == "cuda" and operation != "matmul" else backend
    return getattr(getattr(torch.backends, owner), operation).fp32_precision


@contextmanager
def _public_without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


fp32_precision: Callable[[str, str], str] = PRIVATE_FAST_PATHS.bind(
    "torch._C._get_fp32_precision_getter", _public_precision
)
"""Reads `torch.backends.<backend>.<operation>.fp32_precision`."""


def was_set_to_medium() -> bool:
    """Return whether `set_float32_matmul_precision("medium")` holds."""
    try:
        return torch.get_float32_matmul_precision() == "medium"
    except RuntimeError:
        # PyTorch refuses to answer once the program has set one backend's flag apart from the others.
        return False


any_autocast = PRIVATE_FAST_PATHS.bind(
    "torch._C._is_any_autocast_enabled", lambda: any(map(torch.is_autocast_enabled, ("cuda", "cpu", "xpu")))
)
without_autocast = PRIVATE_FAST_PATHS.bind("torch._C._DisableAutocast", _public_without_autocast)
without_torch_function = _UNSEEN.bind("torch._C.DisableTorchFunction", lambda: nullcontext())

# The state of `at::NoTF32Guard` has no binding for Python. Newer releases have renamed its getter.
_GETTERS = (
    "_ZN2at11NoTF32Guard37should_disable_fp32_reduced_precisionEv",
    "_ZN2at11NoTF32Guard19should_disable_tf32Ev",
)
_library = ctypes.PyDLL(torch._C.__file__)
_getter: Any = next((getattr(_library, name) for name in _GETTERS if hasattr(_library, name)), None)
SEES_TF32_SUSPENDED = _getter is not None
if SEES_TF32_SUSPENDED:
    _getter.restype = ctypes.c_bool

tf32_is_suspended: Callable[[], bool] = _getter or bool
"""Tells whether this thread is inside an operator, such as `matrix_power`, that switches TF32 off."""
