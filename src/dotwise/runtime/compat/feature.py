"""Bind private names of PyTorch's so that a missing one disables a single feature, with a single warning."""

from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from types import FunctionType
from typing import Any, TypeVar

import torch

from dotwise.runtime.fallback import warn_once

_Function = TypeVar("_Function", bound=Callable)


class Feature:
    """A feature that rests on private names. `loss` tells the user what happens without them."""

    def __init__(self, loss: str) -> None:
        self._loss, self._missing = loss, ""

    def bind(self, name: str, otherwise: Any) -> Any:
        """Return the object of that dotted name, at no cost to a call of it, or else `otherwise`.

        A function that stands in warns when it is called. For any other stand-in, `is_whole` warns.
        """
        try:
            return resolve_name(name)
        except (AttributeError, ImportError):
            self._missing = self._missing or name
        if not isinstance(otherwise, FunctionType):
            return otherwise

        def stand_in(*arguments: Any, **options: Any) -> Any:
            self.is_whole()
            return otherwise(*arguments, **options)

        return stand_in

    def or_else(self, otherwise: Callable[..., Any]) -> Callable[[_Function], _Function]:
        """Decorate a function that looks names up as it runs. Where one is missing, `otherwise` runs."""

        def decorate(function: Any) -> Any:
            @wraps(function)
            def guarded(*arguments: Any, **options: Any) -> Any:
                try:
                    return function(*arguments, **options)
                except (AttributeError, ImportError) as error:
                    # An error about a name that the function does not spell is someone else's.
                    if error.name not in function.__code__.co_names:
                        raise
                    self._missing = self._missing or getattr(error, "name_from", None) or str(error.name)
                self.is_whole()
                return otherwise(*arguments, **options)

            return guarded

        return decorate

    def is_whole(self) -> bool:
        """Return whether no name has been found missing, and warn if one has."""
        if self._missing:
            warn_once(f"cannot find {self._missing} in PyTorch {torch.__version__}, so {self._loss}")
        return not self._missing


PRIVATE_FAST_PATHS = Feature("each call takes a few microseconds longer")
"""Private names that only stand in for a public function, which would take longer than a small product
does."""


def do_nothing(*_: Any, **__: Any) -> Any:
    return None
