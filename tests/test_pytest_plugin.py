"""The plugin, in runs of pytest as users start them."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

INSTALLED = bool(entry_points(group="pytest11", name="dotwise"))


def run(folder, *arguments):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("TRITON_I", "PYTEST"))
    }
    plugin = ["-p", "dotwise" if INSTALLED else "dotwise.pytest_plugin"]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *plugin, *arguments]
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_unused_it_loads_nothing_and_its_fixture_gives_each_precision(tmp_path):
    (tmp_path / "test_it.py").write_text("""
import os, sys
def test_it(dot_precision):
    assert not {"torch", "triton", "numpy"} & set(sys.modules) and "TRITON_INTERPRET" not in os.environ
""")
    status, output = run(tmp_path, "-v")
    assert status == 0, output
    assert "6 passed" in output
    assert "test_it[tf32rn] PASSED" in output


def test_the_example_passes_with_no_gpu_in_workers_and_from_a_conftest_that_imports_kernels(
    kernels, tmp_path
):
    (tmp_path / "conftest.py").write_text("import dotwise.language")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --dotwise-target=gfx942")
    (tmp_path / "test_it.py").write_bytes(
        (Path(__file__).parents[1] / "examples" / "test_kernel.py").read_bytes()
    )
    status, output = run(tmp_path, "-p", "xdist", "-n", "1")
    assert status == 0, output
    assert "computes dots as gfx942 does" in output
    assert "12 passed" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--dotwise-target=pvc"], "cannot emulate pvc"),
        (["--dotwise-target", "sm_90", "-p", "triton"], "Triton was imported before its interpreter"),
    ],
)
def test_what_cannot_work_is_a_usage_error(kernels, tmp_path, arguments, words):
    status, output = run(tmp_path, *arguments)
    assert status == pytest.ExitCode.USAGE_ERROR
    assert words in output
