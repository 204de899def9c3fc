"""Put fixed files in place, or show the change."""

import difflib
import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from dotwise.tools.files import drafts_beside, writable_target, write_draft


class Change(NamedTuple):
    """A file's bytes before and after a fix."""

    path: str
    old: bytes
    new: bytes


class Unwritten(Exception):
    """The error of a file that could not be replaced."""

    def __init__(self, path: str, reason: str) -> None:
        self.path, self.reason = path, reason


def replace_files(changes: list[Change]) -> None:
    """Replace all the files or none, each in one step. A link stays a link."""
    with ExitStack() as folders, ExitStack() as undo:
        try:
            drafts = {}
            for path, old, new in changes:
                real = writable_target(Path(path))
                folder = Path(folders.enter_context(drafts_beside(real)))
                drafts[path] = (
                    real,
                    write_draft(folder / "old", old, real),
                    write_draft(folder / "new", new, real),
                )
            for path in drafts:
                real, before, after = drafts[path]
                os.replace(after, real)
                undo.callback(os.replace, before, real)
        except OSError as error:
            raise Unwritten(path, str(error.strerror)) from None
        undo.pop_all()


def diff(change: Change) -> bytes:
    """Return a change as a unified diff."""
    name = _quoted(change.path)
    old, new = change.old.splitlines(keepends=True), change.new.splitlines(keepends=True)
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _quoted(path: str) -> bytes:
    """Quote a file's name as git does, so that it stays text, and both `git apply` and `patch` find the
    file."""
    name = os.fsencode(path)
    if path.isprintable() and not {*path} & {'"', "\\"}:
        return name + b"\t" * (" " in path)
    escaped = (b"%c" % byte if 32 <= byte < 127 and byte not in b'"\\' else b"\\%03o" % byte for byte in name)
    return b'"%s"' % b"".join(escaped)
