"""Read one Python file or notebook."""

import ast
import sys
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import decode_source
from itertools import accumulate
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

from dotwise.tools.lint.noqa import Comments
from dotwise.tools.lint.notebook import Notebook
from dotwise.tools.lint.tracer import MOST_NESTING, NestingError, Site, find_dots

MOST_BYTES = 32 * 2**20
FRAMES_FOR_A_LEVEL = 6
"""The most frames of Python's stack that reading one level of nesting takes."""
NOTEBOOK_SUFFIX = ".ipynb"


class Position(NamedTuple):
    """A place in a file as a user counts it, from 1."""

    line: int = 1
    column: int = 1
    cell: int | None = None
    """The cell, in a notebook. The line then counts within that cell."""


class SourceError(Exception):
    """The reason why a file cannot be checked or fixed."""

    def __init__(self, reason: str, position: Position | None = None) -> None:
        super().__init__(" ".join(reason.split()))
        self.position = position or Position()

    @classmethod
    def unreadable(cls, error: OSError) -> "SourceError":
        return cls(f"cannot be read: {error.strerror}")

    @classmethod
    def unparsed(cls, error: SyntaxError, line: int, cell: int | None = None) -> "SourceError":
        """Return the error for source that does not parse, which may be a mistake or the syntax of a later
        Python."""
        version = "{}.{}".format(*sys.version_info)
        reason = f"syntax error: {error.msg} (not checked; newer syntax needs a Python newer than {version})"
        return cls(reason, Position(max(line, 1), error.offset or 1, cell))


@dataclass(frozen=True, eq=False)
class Source:
    """A parsed file, with its bytes as they are stored and its calls of `tl.dot` as `sites`."""

    data: bytes
    text: str
    tree: ast.Module
    sites: list[Site]
    notebook: Notebook | None = None
    _offsets: dict[int, list[int]] = field(default_factory=dict)

    @property
    def code(self) -> bytes:
        """Return the Python that a fix edits."""
        return self.text.encode() if self.notebook else self.data

    def with_code(self, code: bytes) -> bytes:
        """Return the file's data after such an edit."""
        return self.notebook.with_text(code.decode()) if self.notebook else code

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def comments(self) -> Comments:
        return Comments(self.text)

    @property
    def errors(self) -> Iterator[SourceError]:
        """Yield the errors of the notebook cells that are left out."""
        for mark, error in self.notebook.errors if self.notebook else ():
            yield SourceError.unparsed(error, (error.lineno or 1) - 1, self.position(mark).cell)

    def column(self, line: int, offset: int) -> int:
        """Convert one of the parser's offsets, which count bytes of UTF-8, to characters from 0."""
        if (text := self.lines[line - 1]).isascii():
            return offset
        if line not in self._offsets:
            self._offsets[line] = [0, *accumulate(len(each.encode()) for each in text)]
        return bisect_left(self._offsets[line], offset)

    def position(self, line: int, offset: int = 0) -> Position:
        cell, inner = self.notebook.locate(line) if self.notebook else (None, line)
        return Position(inner, self.column(line, offset) + 1, cell)

    def start(self, node: ast.expr) -> Position:
        return self.position(node.lineno, node.col_offset)

    def end(self, node: ast.expr) -> tuple[int, int]:
        """Return the line and the column as LibCST has them.

        Calls may start at one place, but no two end at one.
        """
        return node.end_lineno or 0, self.column(node.end_lineno or 0, node.end_col_offset or 0)


def read_data(path: str | Path) -> bytes:
    """Return a file's bytes, or raise `SourceError` if it is unreadable or over the limit."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise SourceError.unreadable(error) from None
    if len(data) > MOST_BYTES:
        raise SourceError(f"is larger than the limit of {MOST_BYTES // 2**20} MiB")
    return data


def read_source(path: str | Path) -> Source:
    return parse_source(read_data(path), path)


def parse_source(data: bytes, path: str | Path = "") -> Source:
    """Parse a file's bytes and find its dots, or raise `SourceError`.

    The path tells whether it is a notebook.
    """
    is_notebook = str(path).lower().endswith(NOTEBOOK_SUFFIX)
    try:
        with as_source_errors(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            notebook = Notebook(data) if is_notebook else None
            text = "\n".join(notebook.lines) if notebook else decode_source(data)
            tree = ast.parse(text)
            return Source(data, text, tree, find_dots(tree) if "dot" in text else [], notebook)
    except (ValueError, LookupError) as error:
        raise SourceError(f"is not {'a notebook' if is_notebook else 'Python source'}: {error}") from None


@contextmanager
def as_source_errors() -> Iterator[None]:
    """Turn the failures of parsing, tokenizing and deep nesting into a `SourceError`."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + FRAMES_FOR_A_LEVEL * MOST_NESTING))
    try:
        yield
    except SyntaxError as error:
        raise SourceError.unparsed(error, error.lineno or 1) from None
    except TokenError as error:
        raise SourceError(f"has comments that cannot be found: {error.args[0]}") from None
    except (NestingError, RecursionError, MemoryError):
        raise SourceError(f"is nested deeper than the limit of {MOST_NESTING} levels") from None
