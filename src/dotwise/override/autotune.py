"""Keep `max-autotune` from trying kernels of its own on a call that the drop-in takes.

It would compile and time some twenty for each shape, and one that won would pass the drop-in by.
"""

from functools import cache
from typing import Any

from dotwise.ops.registry import find_taken
from dotwise.override import hooks
from dotwise.runtime import compat


@cache
def narrow() -> None:
    compat.filter_tuned_choices(_keep_ours)


def _keep_ours(choices: list[Any]) -> list[Any]:
    ours = next(filter(_is_taken, choices), None) if len(choices) > 1 else None
    return choices if ours is None else [ours]


def _is_taken(choice: Any) -> bool:
    name, state = compat.operator_of_choice(choice), hooks.state
    if (found := find_taken(name)) is None or not state.choice.covers(found[0]):
        return False
    (operator, taken), (arguments, options) = found, compat.arguments_of_choice(choice)
    call = taken.parse(*arguments, **options)
    route = hooks.route_of(operator, call, state.precision, arguments[0].device.type)
    return not isinstance(route, str) and route.engine != "torch"
