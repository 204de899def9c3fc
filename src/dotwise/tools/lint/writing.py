"""Put fixed files in place, or show the change."""

import difflib
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple


class Change(NamedTuple):
    path: str
    old: bytes
    new: bytes


class Unwritten(Exception):
    def __init__(self, path: str, reason: str) -> None:
        self.path, self.reason = path, reason


def replace_files(changes: list[Change]) -> None:
    """All of them or none, and each at once. A link stays a link."""
    with ExitStack() as folders, ExitStack() as undo:
        try:
            drafts = {}
            for path, old, new in changes:
                real = Path(path).resolve()
                if not os.access(real, os.W_OK) or not real.stat().st_mode & 0o222:
                    raise Unwritten(path, "it is read-only")
                folder = folders.enter_context(
                    tempfile.TemporaryDirectory(dir=real.parent, prefix=".dotwise")
                )
                drafts[path] = (
                    real,
                    _draft(Path(folder, "old"), old, real),
                    _draft(Path(folder, "new"), new, real),
                )
            for path in drafts:
                real, before, after = drafts[path]
                os.replace(after, real)
                undo.callback(os.replace, before, real)
        except OSError as error:
            raise Unwritten(path, str(error.strerror)) from None
        undo.pop_all()


def _draft(draft: Path, data: bytes, model: Path) -> Path:
    draft.write_bytes(data)
    shutil.copymode(model, draft)
    with suppress(AttributeError, PermissionError):
        os.chown(draft, model.stat().st_uid, model.stat().st_gid)
    return draft


def diff(change: Change) -> bytes:
    name, old, new = _quoted(change.path), change.old.splitlines(True), change.new.splitlines(True)
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _quoted(path: str) -> bytes:
    """As git writes a name, so that it stays text, and both `git apply` and `patch` find the file."""
    name = os.fsencode(path)
    if path.isprintable() and not {*path} & {'"', "\\"}:
        return name + b"\t" * (" " in path)
    escaped = (b"%c" % byte if 32 <= byte < 127 and byte not in b'"\\' else b"\\%03o" % byte for byte in name)
    return b'"%s"' % b"".join(escaped)
