import subprocess
import sys

import pytest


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
