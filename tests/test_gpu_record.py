"""`scripts/test-gpu`, on a copy of the tree."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dotwise.hardware import TARGETS

ROOT = Path(__file__).parents[1]
ALL = {"core", "conv", "linalg"}


@pytest.fixture
def tree(tmp_path):
    """With a record that is current."""
    for folder in ("scripts", "src"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    digest = runpy.run_path(str(tmp_path / "scripts" / "test-gpu"))["digest"]
    run = {"target": "sm_90", "card": "a card", "torch": "2.11", "date": "a day"}
    runs = [
        run | part | {"triton": "{}.{}.0".format(*version), "digest": digest(part.get("part", "core"))}
        for version in TARGETS["sm_90"].run_on
        for part in ({}, {"part": "conv"}, {"part": "linalg"})
    ]
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "gpu-runs.json").write_text(json.dumps({"version": 1, "runs": runs}))
    return tmp_path


def check(tree):
    """With none of the installed packages."""
    done = subprocess.run(
        [sys.executable, "-S", tree / "scripts" / "test-gpu", "--check"], capture_output=True
    )
    assert (b"STALE" in done.stdout) == (done.returncode == 1), done.stderr
    lines = done.stdout.decode().splitlines()
    return {part for part in ALL for line in lines if "STALE" in line and part in line}


@pytest.mark.parametrize(
    ("name", "stale"),
    [
        ("ops/gemm/kernels/presplit_specialised.py", ALL),
        ("split/hopper/rings.py", ALL),
        ("runtime/driver.py", ALL),
        ("ops/conv/kernels/new.py", {"conv"}),
        ("ops/conv/grid.py", {"conv"}),
        ("ops/linalg/update.py", {"linalg"}),
        ("tools/lint/rules.py", set()),
    ],
)
def test_a_change_to_a_kernel_makes_the_record_stale_and_no_other_does(tree, name, stale):
    assert not check(tree)
    path = tree / "src" / "dotwise" / name
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write("SEVEN = 7\n")
    assert check(tree) == stale


def test_nor_do_windows_line_ends(tree):
    path = tree / "src" / "dotwise" / "split" / "kernel.py"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert not check(tree)


def test_with_no_gpu_nothing_is_recorded(tree):
    (record := tree / "tests" / "gpu-runs.json").unlink()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, tree / "scripts" / "test-gpu"], capture_output=True, env=environment
    )
    assert (done.returncode, b"finds no GPU" in done.stderr, record.exists(), check(tree)) == (
        2,
        True,
        False,
        ALL,
    )


def test_every_file_that_defines_a_kernel_of_the_products_is_in_the_digest():
    package, script = ROOT / "src" / "dotwise", runpy.run_path(str(ROOT / "scripts" / "test-gpu"))
    kernels = {
        path
        for path in package.rglob("*.py")
        if b"\n@triton.jit" in path.read_bytes().replace(b"gluon", b"triton")
    }
    covered = {path for each in script["SOURCES"] for path in package.glob(each)}
    assert [path.name for path in kernels - covered] == ["triton_peer.py"]
