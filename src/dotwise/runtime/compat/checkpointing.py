"""Reach the function that an activation checkpoint runs again in the backward pass.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

from collections.abc import Callable
from typing import Any

from dotwise.runtime.compat.dynamo import never_compile_alone
from dotwise.runtime.compat.feature import Feature, do_nothing

_FOLLOWING = Feature("a checkpoint's second run does not get the precision of its first")


@_FOLLOWING.or_else(do_nothing)
def wrap_recomputations(wrap: Callable[[Callable], Callable]) -> None:
    """As each checkpoint with `use_reentrant=False` begins, put `wrap(f)` for the `f` that runs it again."""
    from torch.utils.checkpoint import _CheckpointFrame

    start = _CheckpointFrame.__init__

    def start_wrapped(frame: Any, function: Callable, *rest: Any, **options: Any) -> None:
        start(frame, wrap(function), *rest, **options)

    never_compile_alone(start_wrapped)
    _CheckpointFrame.__init__ = start_wrapped  # type: ignore[method-assign, assignment]


@_FOLLOWING.or_else(do_nothing)
def wrap_reentrant_checkpoints(wrap: Callable[[Callable], Callable]) -> None:
    """As each checkpoint with `use_reentrant=True` begins, put `wrap(f)` for the `f` of both its runs."""
    from torch.utils.checkpoint import CheckpointFunction

    forward = CheckpointFunction.forward

    def forward_wrapped(ctx: Any, function: Callable, *rest: Any) -> Any:
        return forward(ctx, wrap(function), *rest)

    never_compile_alone(forward_wrapped)
    CheckpointFunction.forward = staticmethod(forward_wrapped)  # type: ignore[method-assign]
