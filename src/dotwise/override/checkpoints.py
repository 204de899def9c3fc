"""A checkpoint runs its function again under the drop-in's state of its first run.

Otherwise attention would drop other weights, and save other tensors, when the backward pass runs in another.
A `Choice` is such a state. `history` records those of earlier forward passes, for their backward passes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from dotwise.runtime import choices, history
from dotwise.runtime.compat import checkpointing

Visit = Callable[[choices.Choice, Callable[[], Any]], Any]
"""A function that calls another with a state of the drop-in in force."""


@cache
def follow(visit: Visit) -> None:
    """Wrap both kinds of checkpoint, once, so that their second run goes through `visit`."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        first = choices.in_force().choice

        def again(*arguments: Any) -> Any:
            # Outside a block of its own, it would get the precision of whichever node first needs it.
            if choices.in_force().choice == first and not history.in_use:
                return function(*arguments)
            return visit(first, lambda: function(*arguments))

        return again

    checkpointing.wrap_recomputations(wrap)
    checkpointing.wrap_reentrant_checkpoints(wrap)
