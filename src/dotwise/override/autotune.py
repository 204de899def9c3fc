"""Keep `max-autotune` from trying kernels of its own on a call that the drop-in takes.

It would compile and time some twenty for each shape, and one that won would pass the drop-in by.
Inductor calls each candidate a choice. Our own `choices` module holds the drop-in's precision and operators.
"""

from functools import cache
from typing import Any

from dotwise.ops.registry import find_taken
from dotwise.override import hooks
from dotwise.runtime import choices
from dotwise.runtime.compat import inductor


@cache
def narrow() -> None:
    """Install the filter of Inductor's candidates, once."""
    inductor.filter_tuned_choices(_keep_ours)


def _keep_ours(kernels: list[Any]) -> list[Any]:
    """Return only the candidate that calls an operator which the drop-in takes, if there is one."""
    ours = next(filter(_is_taken, kernels), None) if len(kernels) > 1 else None
    return kernels if ours is None else [ours]


def _is_taken(choice: Any) -> bool:
    """Return whether a candidate calls one of PyTorch's operators, and our kernels would take that call."""
    asked, found = choices.in_force().choice, find_taken(inductor.operator_of_choice(choice))
    if (
        found is None
        or not asked.covers(found[0].name)
        or not (given := inductor.arguments_of_choice(choice))
    ):
        return False
    (operator, taken), (arguments, options) = found, given
    call = taken.parse(*arguments, **options)
    route = hooks.route_of(operator, call, asked.precision, arguments[0].device.type)
    return not isinstance(route, str) and route.engine != "torch"
