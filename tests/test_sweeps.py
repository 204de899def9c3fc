"""The command that draws random calls, as the docs give it."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.gpu
def test_a_sweep_checks_its_calls_in_other_processes():
    command = [sys.executable, "-m", "scripts.sweep", "products", "--count=2", "--workers=1", "--routed"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "The worst element of 2 calls" in done.stdout, done.stderr
