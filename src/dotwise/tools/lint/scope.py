"""The names that are bound at one place in a module.

A name's `Value` is the set of things that it may be there, and `join` unites two such sets.
"""

from typing import Optional

from dotwise.tools.lint.values import NO_VALUE, Value, join


class Scope:
    """The names of a function, or of one arm of a branch.

    It holds only what is bound there, so a branch is cheap.
    """

    def __init__(self, outer: Optional["Scope"] = None) -> None:
        self.names: dict[str, Value] = {}
        self.outer = outer

    def find(self, name: str) -> Value | None:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            scope = scope.outer
        return None

    def merge(self, arms: list["Scope"]) -> bool:
        """Take in what any one of the arms has bound. Returns whether a name that was bound has changed."""
        changed = False
        for name in {name for arm in arms for name in arm.names}:
            before, value = self.find(name), NO_VALUE
            for arm in arms:
                value = join(value, arm.names.get(name) or before or value)
            changed |= before is not None and value != before
            self.names[name] = value
        # A function that is defined in an arm must see the names as they are in the end.
        for arm in arms:
            arm.names.clear()
        return changed
