"""Read one Python file."""

import ast
import re
import sys
import tokenize
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

from dotwise.tools.lint.tracer import MOST_NESTING, NestingError, Site, find_dots

MOST_BYTES = 32 * 2**20
FRAMES_FOR_A_LEVEL = 6

_NOQA = r"noqa(?!\w)(?:\s*:\s*(?P<codes>[A-Z]+[0-9]+(?:[\s,]+[A-Z]+[0-9]+)*))?"
_ON_A_LINE = re.compile(rf"#\s*{_NOQA}", re.IGNORECASE)
_FOR_THE_FILE = re.compile(rf"^[ \t]*#[ \t]*dotwise:[ \t]*{_NOQA}", re.IGNORECASE | re.MULTILINE)


class SourceError(Exception):
    """Why a file cannot be checked or fixed."""

    def __init__(self, reason: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(" ".join(reason.split()))
        self.line, self.column = line or 1, column or 1

    @classmethod
    def unreadable(cls, error: OSError) -> "SourceError":
        return cls(f"cannot be read: {error.strerror}")


@dataclass(frozen=True)
class Source:
    data: bytes
    text: str
    sites: list[Site]

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def column(self, line: int, offset: int) -> int:
        """In characters from 0, for one of the parser's offsets, which count bytes of UTF-8."""
        text = self.lines[line - 1]
        return offset if text.isascii() else len(text.encode()[:offset].decode())

    def start(self, node: ast.expr) -> tuple[int, int]:
        """The line and the column, both from 1."""
        return node.lineno, self.column(node.lineno, node.col_offset) + 1

    def silenced(self, line: int) -> set[str] | None:
        """The codes that a noqa comment names, or None if it silences all."""
        marks, text = list(self._marks_for_the_file), self.lines[line - 1]
        if _ON_A_LINE.search(text):
            # The line may open a bracket, but its comment comes before the tokenizer misses the rest.
            with suppress(tokenize.TokenError, SyntaxError):
                for token in tokenize.generate_tokens(iter([f"{'(' * text.count(')')}{text}\n"]).__next__):
                    if token.type == tokenize.COMMENT:
                        marks += _ON_A_LINE.finditer(token.string)
        if any(mark["codes"] is None for mark in marks):
            return None
        return {code.upper() for mark in marks for code in re.split(r"[\s,]+", mark["codes"])}

    @cached_property
    def _marks_for_the_file(self) -> list[re.Match]:
        return list(_FOR_THE_FILE.finditer(self.text)) if "dotwise:" in self.text else []


def read_source(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise SourceError.unreadable(error) from None
    if len(data) > MOST_BYTES:
        raise SourceError(f"is larger than the limit of {MOST_BYTES // 2**20} MiB")
    return parse_source(data)


def parse_source(data: bytes) -> Source:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + FRAMES_FOR_A_LEVEL * MOST_NESTING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            text = decode_source(data)
            module = ast.parse(text)
        return Source(data, text, find_dots(module) if "dot" in text else [])
    except SyntaxError as error:
        raise SourceError(f"syntax error: {error.msg}", error.lineno, error.offset) from None
    except (ValueError, LookupError) as error:
        raise SourceError(f"is not Python source: {error}") from None
    except (NestingError, RecursionError, MemoryError):
        raise SourceError(f"is nested deeper than the limit of {MOST_NESTING} levels") from None
