"""A checkpoint runs its function again under the drop-in's state of its first run.

Otherwise attention would drop other weights, and save other tensors, when the backward pass runs in another.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from dotwise.override import hooks
from dotwise.runtime import compat

Visit = Callable[[hooks.Choice, Callable[[], Any]], Any]
"""Calls a function with that state in force."""


@cache
def follow(visit: Visit) -> None:
    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        first = hooks.state.choice

        def again(*arguments: Any) -> Any:
            if hooks.state.choice == first:
                return function(*arguments)
            return visit(first, lambda: function(*arguments))

        return again

    compat.wrap_recomputations(wrap)
    compat.wrap_reentrant_checkpoints(wrap)
