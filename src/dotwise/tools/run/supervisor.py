"""Run a program, and report on it however it ends. Nothing here imports torch."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from zlib import crc32

from rich.console import Console

from dotwise.tools import processes
from dotwise.tools.run.page import page
from dotwise.tools.run.report import Report
from dotwise.tools.run.request import Request
from dotwise.tools.run.summary import print_summary
from dotwise.tools.text import printable

PIPE_WIDTH = 200

WRITERS: dict[str, Callable[[Report], str]] = {
    ".json": lambda report: json.dumps(report.as_json(), indent=2) + "\n",
    ".html": page,
}


def run_and_report(
    command: list[str], shown: list[str], request: Request, outputs: list[Path]
) -> tuple[int, bool]:
    """Returns the status as `processes.supervise` does, and whether a check failed."""
    with _folder(shown) as folder:
        _count_in(folder / "started")
        request = request._replace(folder=str(folder))

        def save() -> Report:
            report = Report.read(shown, request)
            for path in outputs:
                _write(path, report)
            return report

        # The program may take its time over SIGTERM, and be killed with this process.
        status = processes.supervise(command, request.as_variables(), save)
        if _count_in(folder / "ended") < (folder / "started").stat().st_size:
            return status, False
        report = save()
    print_summary(report, Console(stderr=True, width=None if sys.stderr.isatty() else PIPE_WIDTH))
    return status, bool(report.failures)


@contextmanager
def _folder(shown: list[str]) -> Iterator[Path]:
    """For the ledgers. The ranks that torchrun has started here share one, and the last to end reports."""
    log = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if log.parent.name == os.environ.get("LOCAL_RANK"):
        (shared := log.parents[1] / f"dotwise-{crc32(ascii(shown).encode()):x}").mkdir(exist_ok=True)
        yield shared
    else:
        with TemporaryDirectory(prefix="dotwise-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def _count_in(path: Path) -> int:
    """How many commands have done so, this one included. Appending is atomic."""
    with path.open("ab", buffering=0) as file:
        file.write(b".")
        return file.tell()


def _write(path: Path, report: Report) -> None:
    """All at once, since several ranks may write it on SIGTERM."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(WRITERS[path.suffix.lower()](report), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        print(f"dotwise: cannot write {printable(str(path))}: {error.strerror}", file=sys.stderr)
