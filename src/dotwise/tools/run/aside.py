"""Run the report's own work inside a user's program, unseen by the hooks and unable to end the program.

`on_our_own` runs a function unseen by the drop-in and by any `__torch_function__`.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from dotwise.override.hooks import on_our_own
from dotwise.runtime import fallback

_Result = TypeVar("_Result")
_said: set[type] = set()


def call_or_none(function: Callable[..., _Result], *arguments: Any) -> _Result | None:
    """Call a function, and return None if it fails, as when the GPU is full.

    Each kind of cause is printed once.
    """
    try:
        return on_our_own(function, *arguments)
    except Exception as error:
        if fallback.is_strict():
            raise
        if type(error) not in _said:
            _said.add(type(error))
            # Not a warning, which the program may have made an error.
            print(f"dotwise: the report is incomplete for some calls: {error!r}", file=sys.stderr)
        return None
