"""Read a Jupyter notebook as one Python module, and write a fixed module back into its cells.

Each cell follows a marked line. What is not Python, such as a magic, gives its place to a marked line too. A
mark is a comment with a character from Unicode's private range.
"""

import ast
import json
import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

_CELL, _HIDDEN = "  # \ue000", "pass  # \ue001"
_PYTHON_MAGICS = ("time", "timeit", "capture", "prun", "debug", "writefile", "file", "python", "python3")
_MAGIC = re.compile(
    r"\s*([\w.,\s]+=\s*)?[%!]|\s*\?|.*\?\s*$|\s*(pip|conda|cd|ls|cat|env|mkdir|rm|cp|mv|run)\s+[^\s=(]"
)


@dataclass
class Notebook:
    """A parsed notebook. Data that is no notebook raises ValueError."""

    data: bytes
    lines: list[str] = field(default_factory=list)
    errors: list[tuple[int, SyntaxError]] = field(default_factory=list)
    """The errors of the cells that do not parse, each with the line of its mark."""
    foreign: list[tuple[int, str]] = field(default_factory=list)
    """The number and the text of each line that a magic hands to another program."""

    def __post_init__(self) -> None:
        self._hidden: list[str] = []
        self._cells: list[tuple[int, Any]] = []
        self._marks: list[int] = []
        try:
            whole = json.loads(self.data.decode("utf-8-sig"))
            language = whole.get("metadata", {}).get("kernelspec", {}).get("language") or "python"
            for number, cell in enumerate(whole["cells"], 1):
                if cell["cell_type"] == "code" and language.lower().startswith("python"):
                    self._cells.append((number, cell["source"]))
                    self._add(re.split(r"\r\n?|\n", "".join(cell["source"])))
        except (AttributeError, KeyError, TypeError):
            raise ValueError("it has no list of cells with a type and a source, as format 4 has") from None

    def locate(self, line: int) -> tuple[int, int]:
        """Return the cell, counted from 1 with those of text, and the line in it."""
        place = bisect_right(self._marks, line) - 1
        return self._cells[place][0], line - self._marks[place]

    def with_text(self, text: str) -> bytes:
        """Return the file with the cells of that module. Every other byte stays."""
        raw, parts, done = self.data.decode(), list[str](), 0
        keys = re.finditer(r'(?<!\\)"source"\s*:\s*', raw)
        for (_, old), code in zip(
            self._cells, re.split(f"\n?(?:pass|if 1:){_CELL}\n", text)[1:], strict=True
        ):
            values = ((key.end(), *json.JSONDecoder().raw_decode(raw, key.end())) for key in keys)
            start, end = next((start, end) for start, value, end in values if value == old)
            code = re.sub(rf"(?m)^[^\S\n]*{_HIDDEN}([0-9]+)", lambda found: self._hidden[int(found[1])], code)
            code = code.replace("\n", "\r\n") if "\r\n" in "".join(old) else code
            if code != "".join(old):
                parts += raw[done:start], _like(raw[start:end], code)
                done = end
        return "".join([*parts, raw[done:]]).encode()

    def _add(self, cell: list[str]) -> None:
        """Append a cell's lines to the module, with what is not Python hidden."""
        first = next((each for each in cell if each.strip()[:1] not in "#"), "")
        # IPython runs a cell that is indented as a whole.
        lines = [("if 1:" if first[:1].isspace() else "pass") + _CELL, *cell]
        self._marks.append(mark := len(self.lines) + 1)
        whole = first.startswith("%%") and first[2:].partition(" ")[0].strip() not in _PYTHON_MAGICS
        if whole:
            self.foreign += enumerate(cell, mark + 1)
        elif error := self._hide_magics(lines):
            self.errors.append((mark, error))
            whole = True
        self.lines += ["pass" + _CELL, *map(self._hide, cell)] if whole else lines

    def _hide_magics(self, lines: list[str]) -> SyntaxError | None:
        """Hide the magics where Python's parser fails, so that a % which continues the line before is
        left."""
        while True:
            try:
                ast.parse("\n".join(lines))
            except SyntaxError as error:
                place = min(error.lineno or 1, len(lines)) - 1
                if not _MAGIC.match(line := lines[place]):
                    return error
                indent = line[: len(line) - len(line.lstrip())]
                while place < len(lines):
                    line, lines[place] = lines[place], indent + self._hide(lines[place])
                    place = place + 1 if line.endswith("\\") else len(lines)
            else:
                return None

    def _hide(self, line: str) -> str:
        """Replace a line by a mark, and keep its noqa comment in sight."""
        code, *comment = line.partition("  # noqa")
        self._hidden.append(code)
        return f"{_HIDDEN}{len(self._hidden) - 1}{''.join(comment)}"


def _like(old: str, code: str) -> str:
    """Return the JSON of a cell's source, laid out as it was."""
    if old.startswith('"'):
        return json.dumps(code, ensure_ascii=old.isascii())
    opening, closing = old[1 : old.index('"')], old[old.rindex('"') + 1 :]
    items = (json.dumps(each, ensure_ascii=old.isascii()) for each in re.findall(r".*\n|.+", code))
    return f"[{opening}{(',' + (opening or ' ')).join(items)}{closing}"
