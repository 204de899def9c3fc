"""Run a program, and report on it however it ends. Nothing here imports torch.

Each process of the program keeps its counts in a file, its ledger.

A `Request` holds the options of one run.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from zlib import crc32

from rich.console import Console

from dotwise.tools import processes
from dotwise.tools.run.ledger import COMPLETE_MARKER
from dotwise.tools.run.report import Report
from dotwise.tools.run.request import Request
from dotwise.tools.run.saving import save
from dotwise.tools.run.summary import PIPE_WIDTH, print_summary
from dotwise.tools.text import printable


def run_and_report(
    command: list[str], name: list[str], request: Request, outputs: list[Path]
) -> tuple[int, bool]:
    """Return the status as `processes.supervise` does, and whether a check or an output has failed."""
    with _folder(command) as folder:
        _count_in(folder / "started")
        (folder / COMPLETE_MARKER).touch()
        request = request._replace(folder=str(folder))

        def save_all() -> tuple[Report, bool]:
            report = Report.read(name, request, (folder / COMPLETE_MARKER).exists())
            written = [_write(path, report) for path in outputs]
            return report, all(written)

        # The program may take its time over SIGTERM, and be killed with this process.
        status = processes.supervise(command, request.as_variables(), save_all)
        if _others_are_running(folder):
            return status, False
        report, saved = save_all()
    print_summary(report, Console(stderr=True, width=None if sys.stderr.isatty() else PIPE_WIDTH))
    return status, report.check == "failed" or not saved


def _others_are_running(folder: Path) -> bool:
    """Count this rank as ended, and return whether a rank that shares its folder has not."""
    try:
        return _count_in(folder / "ended") < (folder / "started").stat().st_size
    except OSError:
        # The folder has been cleaned, as the report then says.
        (folder / COMPLETE_MARKER).unlink(missing_ok=True)
        return False


@contextmanager
def _folder(command: list[str]) -> Iterator[Path]:
    """Provide the folder for the ledgers.

    The ranks that torchrun started share one, and the last to end reports.
    """
    log = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if log.parent.name == os.environ.get("LOCAL_RANK"):
        (shared := log.parents[1] / f"dotwise-{crc32(ascii(command).encode()):x}").mkdir(exist_ok=True)
        yield shared
    else:
        with TemporaryDirectory(prefix="dotwise-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def _count_in(path: Path) -> int:
    """Count this command in a file, and return how many have been counted. Appending is atomic."""
    with path.open("ab", buffering=0) as file:
        file.write(b".")
        return file.tell()


def _write(path: Path, report: Report) -> bool:
    """Write the report atomically, as several ranks may on SIGTERM, and return whether that succeeded."""
    try:
        save(report, path)
    except OSError as error:
        print(f"dotwise: cannot write {printable(str(path))}: {error.strerror}", file=sys.stderr)
        return False
    return True
