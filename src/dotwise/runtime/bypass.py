"""Let dotwise's own calls of PyTorch bypass the drop-in.

An operator that wants a fast product inside its own work therefore calls `ops.gemm`, not `torch.mm`.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


class _Thread(threading.local):
    wants_torch = False
    """Whether the thread is inside a call of ours, so that the drop-in must leave PyTorch's kernels be."""


this_thread = _Thread()


def past_the_drop_in(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call it with PyTorch's own kernels, whatever `enable` was given."""
    before, this_thread.wants_torch = this_thread.wants_torch, True
    try:
        return function(*arguments)
    finally:
        this_thread.wants_torch = before
