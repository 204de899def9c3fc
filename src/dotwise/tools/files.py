"""Replace a user's file all at once, and keep its mode, its owner and any link to it."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def writable_target(path: Path) -> Path:
    """Return the file that a path leads to, or raise `PermissionError` if that is read-only."""
    real = Path(os.path.realpath(path))
    if real.exists() and not (os.access(real, os.W_OK) and real.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "it is read-only", str(path))
    return real


def drafts_beside(target: Path) -> tempfile.TemporaryDirectory:
    """Make a folder from which a file can be moved over the target in one step."""
    return tempfile.TemporaryDirectory(dir=target.parent, prefix=".dotwise")


def write_draft(draft: Path, data: bytes, target: Path) -> Path:
    """Write the data to `draft`, with the mode and the owner of `target`, and return `draft`."""
    draft.write_bytes(data)
    if target.exists():
        shutil.copymode(target, draft)
        with suppress(AttributeError, PermissionError):
            os.chown(draft, target.stat().st_uid, target.stat().st_gid)
    return draft


def replace_file(path: Path, data: bytes) -> None:
    """Give a file new contents in one step, or in place if it is a device or has a hard link."""
    target = writable_target(path)
    # A new file would take the place of a device, and leave a hard link with the old contents.
    if path.exists() and (not path.is_file() or path.stat().st_nlink > 1):
        path.write_bytes(data)
        return
    with drafts_beside(target) as folder:
        os.replace(write_draft(Path(folder, "new"), data, target), target)
