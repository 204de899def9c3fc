"""The files that a report can be saved as."""

import json
from collections.abc import Callable
from pathlib import Path

from dotwise.tools.files import replace_file
from dotwise.tools.run.page import page
from dotwise.tools.run.report import Report

WRITERS: dict[str, Callable[[Report], str]] = {
    ".json": lambda report: json.dumps(report.as_json(), indent=2) + "\n",
    ".html": page,
}


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in WRITERS:
        raise ValueError(f"cannot tell the format of {str(path)!r}; end its name in {' or '.join(WRITERS)}")


def save(report: Report, path: Path) -> None:
    """Write a report in the format that its suffix names, and replace any old file in one step."""
    check_suffix(path)
    replace_file(path, WRITERS[path.suffix.lower()](report).encode())
