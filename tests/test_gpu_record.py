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
from scripts import digests

ROOT = Path(__file__).parents[1]
ALL = set(digests.PARTS)


@pytest.fixture(scope="module")
def current():
    return {part: digests.digest(part) for part in digests.PARTS}


@pytest.fixture
def tree(tmp_path, current):
    """With a record that is current."""
    for folder in ("scripts", "src"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    run = {"target": "sm_90", "card": "a card", "torch": "2.11", "date": "a day"}
    runs = [
        run | {"part": part, "triton": "{}.{}.0".format(*version), "digest": digest}
        for version in TARGETS["sm_90"].run_on
        for part, digest in current.items()
    ]
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "gpu-runs.json").write_text(json.dumps({"version": 2, "runs": runs}))
    return tmp_path


def check(tree):
    """With none of the installed packages."""
    done = subprocess.run(
        [sys.executable, "-S", tree / "scripts" / "test-gpu", "--check"], capture_output=True
    )
    assert (b"STALE" in done.stdout) == (done.returncode == 1), done.stderr
    lines = done.stdout.decode().splitlines()
    return {part for part in ALL for line in lines if "STALE" in line and part in line}


@pytest.fixture
def changed(tree, current, monkeypatch):
    """A function that returns the parts whose digests in the copy differ from those in the project."""
    monkeypatch.setattr(digests, "SOURCE", tree / "src")
    return lambda: {part for part, digest in current.items() if digests.digest(part) != digest}


def change(tree, name, old, new):
    path = tree / "src" / "dotwise" / name
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "old", "new", "stale"),
    [
        ("ops/linalg/pipeline.py", "side.wait_stream(main)", "pass", {"linalg"}),
        ("numerics/bounds.py", "3 / 8 * U", "3000 * U", ALL),
        ("ops/attention/kernels/redo.py", "tl.debug_barrier()", "pass", {"attention"}),
        ("ops/conv/kernels/new.py", "", "SEVEN = 7\n", {"convolution"}),
        ("override/hooks.py", "precision in SCHEMES", "False", {"drop-in"}),
    ],
)
def test_a_change_to_what_runs_on_the_card_makes_only_those_parts_stale(tree, changed, name, old, new, stale):
    change(tree, name, old, new)
    assert changed() == stale


def test_comments_docstrings_local_names_line_ends_and_tools_do_not(tree, changed):
    change(tree, "ops/attention/kernels/redo.py", "Recompute what", "Compute again what")
    change(tree, "ops/attention/kernels/redo.py", "# After this", "#\n\n            # Past this")
    change(tree, "ops/attention/kernels/redo.py", "specials", "not_finite")
    change(tree, "runtime/launch.py", "may assume to divide", "takes to divide")
    change(tree, "tools/lint/rules.py", "DW001", "DW009")
    path = tree / "src" / "dotwise" / "split" / "kernel.py"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert not changed()


def test_two_local_variables_that_trade_places_do(tree):
    change(tree, "ops/linalg/pipeline.py", "main.wait_stream(side)", "side.wait_stream(main)")
    assert check(tree) == {"linalg"}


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


def test_every_module_under_the_operators_belongs_to_a_part():
    covered = {each for part in digests.PARTS for each in digests.modules_of(part)}
    package = ROOT / "src" / "dotwise"
    paths = (
        x
        for folder in ("numerics", "hardware", "language", "runtime", "split", "ops")
        for x in (package / folder).rglob("*.py")
    )
    names = {
        ".".join(x.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__") for x in paths
    }
    # One serves the interpreter alone. The other only fills Triton's cache, by code that is covered.
    apart = {"dotwise.runtime.untimed", "dotwise.runtime.helper.compile"}
    for_the_report = {"dotwise.runtime.compat.compilations"}
    assert names - covered == apart | for_the_report


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return runpy.run_path(str(ROOT / "scripts" / "test-gpu"))


def test_a_failure_counts_against_its_part_and_a_broken_file_against_all(tmp_path, script):
    def read(more):
        (results := tmp_path / "results.xml").write_text(f"""<testsuites><testsuite>
            <testcase classname="tests.ops.conv.test_gpu" name="a"><failure/></testcase>
            <testcase classname="tests.override.test_attention.TestALevel" name="b"/>
            {more}</testsuite></testsuites>""")
        return script["read_outcomes"](results)

    assert read("") == {
        "convolution": {"tests/ops/conv/test_gpu::a": "failed"},
        "attention": {"tests/override/test_attention/TestALevel::b": "passed"},
    }
    assert not read('<testcase classname=""><error/></testcase>')


def test_a_part_passes_only_once_each_of_its_failed_tests_has_passed(tree, script):
    first = script["merge"]({"a": "passed", "b": "failed", "c": "failed", "d": "failed"}, {})
    second = script["merge"]({"b": "passed", "c": "skipped"}, first)
    assert second["failed"] == ["c", "d"]
    assert script["merge"]({"c": "passed", "d": "passed"}, second) == {"passed": 4, "skipped": 1}
    record = json.loads((path := tree / "tests" / "gpu-runs.json").read_text())
    next(each for each in record["runs"] if each["part"] == "linalg").update(second)
    path.write_text(json.dumps(record))
    assert check(tree) == {"linalg"}
