"""The edits that `dotwise lint --fix` makes in one file, as data."""

from dataclasses import dataclass, field
from typing import NamedTuple

End = tuple[int, int]
"""The end of a call: its last line, and the column after its bracket."""


class DotEdit(NamedTuple):
    """The change to one call of `tl.dot`."""

    name: str | None
    """The name of `tl_dot` at that place, or None if the call stays a `tl.dot`."""
    precision: str | None
    """The precision as source text, or None if the call has one that stays."""
    condition: bool = False
    """Whether the call's `allow_tf32` becomes a condition, which chooses between `precision` and "ieee"."""


@dataclass
class Edits:
    """The changes that a fix will make in one file, by their place in it."""

    dots: dict[End, DotEdit] = field(default_factory=dict)
    keywords: dict[End, tuple[str, str]] = field(default_factory=dict)
    """The name and the value of a further argument."""
    parameters: dict[int, tuple[str, str, str]] = field(default_factory=dict)
    """The name, the annotation and the default of a further parameter, by the line of its `def`."""
    statements: dict[int, set[str]] = field(default_factory=dict)
    """New imports, by the line of the statement that they follow."""

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))
