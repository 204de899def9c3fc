"""Put a fixed file in place, or show the change."""

import difflib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from dotwise.tools.lint.source import SourceError


def replace_file(path: Path, data: bytes) -> None:
    """All at once, so that a failure leaves the file as it was. A link stays a link."""
    real = path.resolve()
    if not os.access(real, os.W_OK) or not real.stat().st_mode & 0o222:
        raise SourceError("is not fixed: it is read-only")
    try:
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".dotwise") as folder:
            draft = Path(folder, real.name)
            draft.write_bytes(data)
            shutil.copymode(real, draft)
            with suppress(AttributeError, PermissionError):
                os.chown(draft, real.stat().st_uid, real.stat().st_gid)
            os.replace(draft, real)
    except OSError as error:
        raise SourceError(f"is not fixed: {error.strerror}") from None


def diff(path: str, old: bytes, new: bytes) -> bytes:
    name = os.fsencode(path)
    lines = difflib.diff_bytes(difflib.unified_diff, old.splitlines(True), new.splitlines(True), name, name)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )
