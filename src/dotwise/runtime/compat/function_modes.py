"""This thread's stack of `__torch_function__` modes.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dotwise.runtime.compat.feature import Feature

_LISTING = Feature("assign() is slower in a 16-bit model, and may fail there under a checkpoint")

entered = _LISTING.bind("torch.overrides._get_current_function_mode_stack", lambda: [])
"""A function that returns the modes, the innermost last."""


def innermost() -> Any:
    return next(reversed(entered()), None)


def remove(mode: Any) -> None:
    """Take a mode off the stack, wherever it is."""
    modes = entered()
    if mode not in modes and _LISTING.is_whole():
        return
    later = modes[modes.index(mode) + 1 :] if modes else []
    # A mode's own `__enter__` and `__exit__` may do more than push and pop it.
    for _ in range(len(later) + 1):
        TorchFunctionMode.__exit__(mode, None, None, None)
    for each in later:
        TorchFunctionMode.__enter__(each)


def push_while_tracing(mode: TorchFunctionMode) -> None:
    """Enter a mode in compiled code, also inside a checkpoint. The same function must leave it again."""
    _as_harmless(mode.__enter__)


def pop_while_tracing(mode: TorchFunctionMode) -> None:
    _as_harmless(mode.__exit__, None, None, None)


@Feature("an assigned 16-bit module inside a checkpoint breaks a compiled graph").or_else(
    lambda function, *arguments: function(*arguments)
)
def _as_harmless(function: Callable[..., Any], *arguments: Any) -> None:
    """Call a function past Dynamo's check that a checkpoint's body has no side effects."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)
