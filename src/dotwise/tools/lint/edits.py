"""What a fix changes in one file. `fixes` and `parameters` decide it, and `rewrite` carries it out."""

from dataclasses import dataclass, field
from typing import NamedTuple

End = tuple[int, int]
"""Of a call: its last line, and the column after its bracket."""


class DotEdit(NamedTuple):
    name: str | None
    """Of `tl_dot` at that place. None if the call stays a `tl.dot`."""
    precision: str | None
    """Source text. None if the call has one that stays."""
    condition: bool = False
    """Whether `allow_tf32` chooses between that and "ieee"."""


@dataclass
class Edits:
    dots: dict[End, DotEdit] = field(default_factory=dict)
    keywords: dict[End, tuple[str, str]] = field(default_factory=dict)
    """The name and the value of a further argument."""
    parameters: dict[int, tuple[str, str, str]] = field(default_factory=dict)
    """The name, the annotation and the default of a further parameter, by the line of its `def`."""
    statements: dict[int, set[str]] = field(default_factory=dict)
    """Imports, by the line of the statement that they follow."""

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))
