"""The plugin, in runs of pytest as users start them."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

INSTALLED = bool(entry_points(group="pytest11", name="dotwise"))


TUNED = """
import pytest, torch, triton, triton.language as tl
from triton.language.extra.libdevice import log1p
from dotwise.testing import assert_matmul_close

@triton.autotune([triton.Config({"N": 16}, num_warps=warps) for warps in (4, 8)], [])
@triton.jit
def kernel(a, c, P: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    for i in range(1):
        x = tl.load(a + at) + log1p(i.to(tl.float32))
        tl.store(c + at, tl.load(c + at) + tl.dot(x, x, input_precision=P))

def test_it():
    assert torch.cuda.is_available() or triton.runtime.driver.active.get_current_target().arch == "gfx942"
    a, exact, rough = torch.randn(16, 16, device="cuda"), *torch.zeros(2, 16, 16, device="cuda")
    kernel[1,](a, exact, "ieee")
    kernel[1,](a, rough, None)
    assert_matmul_close(exact, a, a, precision="ieee")
    with pytest.raises(AssertionError, match="TF32's error"):
        assert_matmul_close(rough, a, a, precision="ieee")
"""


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
    (tmp_path / "test_tuned.py").write_text(TUNED)
    status, output = run(tmp_path, "-p", "xdist", "-n", "1")
    assert status == 0, output
    assert "computes dots as gfx942 does" in output
    assert "13 passed" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--dotwise-target=h100"], "unknown target 'h100'"),
        (["--dotwise-target", "sm_90", "-p", "triton"], "Triton was imported before its interpreter"),
    ],
)
def test_what_cannot_work_is_a_usage_error(kernels, tmp_path, arguments, words):
    status, output = run(tmp_path, *arguments)
    assert status == pytest.ExitCode.USAGE_ERROR
    assert words in output


@pytest.mark.parametrize("target", ["gfx1151", "pvc"])
def test_the_example_runs_for_a_target_whose_bits_are_unknown(kernels, tmp_path, target):
    (tmp_path / "test_it.py").write_bytes(
        (Path(__file__).parents[1] / "examples" / "test_kernel.py").read_bytes()
    )
    status, output = run(tmp_path, f"--dotwise-target={target}")
    assert (status, "the order of the sums, which is unknown" in output) == (0, True), output
