"""Read and write `# noqa` comments."""

import io
import re
import tokenize
from collections.abc import Iterable
from functools import cached_property

_NOQA = r"noqa(?!\w)(?:\s*:\s*(?P<codes>[A-Z]+[0-9]+(?:[\s,]+[A-Z]+[0-9]+)*))?"
_ON_A_LINE = re.compile(rf"#\s*{_NOQA}", re.IGNORECASE)
_FOR_THE_FILE = re.compile(rf"#[ \t]*dotwise:[ \t]*{_NOQA}", re.IGNORECASE)
_ALL = "*"


class Comments:
    """The noqa comments of a module that parses."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._any = "noqa" in text.lower()

    def silence(self, line: int, codes: Iterable[str]) -> bool:
        """Whether one of the codes is silenced for what starts on that line."""
        if not self._any:
            return False
        named = (self._named.get(each, ()) for each in (0, self._holder(line)))
        return any(code in each for each in named for code in (_ALL, *codes))

    def adding(self, code: bytes, wanted: Iterable[tuple[int, str]]) -> bytes:
        """Return the module's bytes, with each of those lines silenced for its code."""
        missing: dict[int, set[str]] = {}
        for line, name in wanted:
            missing.setdefault(self._holder(line), set()).add(name)
        encoding = tokenize.detect_encoding(io.BytesIO(code).readline)[0]
        lines = list(io.StringIO(code.decode(encoding), newline=""))
        for line, names in missing.items():
            text, codes = lines[line - 1], ", ".join(sorted(names))
            comment = self._comments.get(line)
            mark = comment and _ON_A_LINE.search(text, comment.start[1])
            before = text[: mark.end()] if mark else text.rstrip()
            after = text[mark.end() :] if mark else text[len(text.rstrip("\r\n")) :]
            lines[line - 1] = f"{before}{', ' if mark else '  # noqa: '}{codes}{after}"
        return "".join(lines).encode(encoding)

    def _holder(self, line: int) -> int:
        """Return the first line from here on that can hold a comment: not one that ends in a backslash or a
        string."""
        while line not in self._ends:
            line += 1
        return line

    @cached_property
    def _tokens(self) -> list[tokenize.TokenInfo]:
        tokens = tokenize.generate_tokens(io.StringIO(f"{self._text}\n").readline)
        return [each for each in tokens if each.type in (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE)]

    @cached_property
    def _ends(self) -> set[int]:
        return {each.start[0] for each in self._tokens}

    @cached_property
    def _comments(self) -> dict[int, tokenize.TokenInfo]:
        return {each.start[0]: each for each in self._tokens if each.type == tokenize.COMMENT}

    @cached_property
    def _named(self) -> dict[int, set[str]]:
        """Return the silenced codes by line, and under 0 those for the whole file."""
        named: dict[int, set[str]] = {}
        for line, comment in self._comments.items():
            whole = comment.line.lstrip().startswith("#") and _FOR_THE_FILE.match(comment.string)
            for mark in [whole] if whole else _ON_A_LINE.finditer(comment.string):
                codes = re.split(r"[\s,]+", (mark["codes"] or _ALL).upper())
                named.setdefault(0 if whole else line, set()).update(codes)
        return named
