import subprocess
import sys
from contextlib import contextmanager

import pytest

import dotwise
from dotwise.override import switch
from dotwise.tools.run.ledger import Ledger
from dotwise.tools.run.measuring import Measurer
from dotwise.tools.run.predicting import Predictor
from dotwise.tools.run.report import Report
from dotwise.tools.run.request import Request
from tests.support import HAS_DROP_IN

collect_ignore_glob = [] if HAS_DROP_IN else ["test_*.py"]


@pytest.fixture
def python(cpu, tmp_path):
    """Runs Python in a folder that holds `source` as job.py."""

    def run(*arguments, source=None):
        if source is not None:
            (tmp_path / "job.py").write_bytes(source if isinstance(source, bytes) else source.encode())
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, input=b"typed", timeout=300)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


@pytest.fixture
def reporting(tmp_path_factory):
    """Records a block in this process. Gives a function that returns the report, once the block has ended."""

    @contextmanager
    def record(precision=None, check=False, target=None):
        folder = tmp_path_factory.mktemp("ledgers")
        recorder = Predictor(Ledger(folder), target, check) if target else Measurer(Ledger(folder), check)
        with dotwise.enabled(precision):
            recorder.begin()
            try:
                yield lambda: Report.read(["job.py"], Request(precision, check, target, str(folder)))
            finally:
                recorder.end()
                switch.watch(None)

    return record
