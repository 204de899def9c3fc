"""Another process fills Triton's cache with the kernels that a program will need later."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.hardware import devices
from dotwise.runtime import compiling_ahead


def run_program(cache, *arguments):
    variables = {x: y for x, y in os.environ.items() if x not in ("TRITON_INTERPRET", "DOTWISE_STRICT")}
    command = [sys.executable, "-m", "tests.runtime.ahead", *arguments]
    return subprocess.run(command, env=variables | {"TRITON_CACHE_DIR": str(cache)}, capture_output=True)


@pytest.mark.compiles
@pytest.mark.oldest_triton
def test_the_program_finds_a_later_kernel_in_the_cache_and_prints_nothing(tmp_path):
    done = run_program(tmp_path)
    assert (done.stdout, done.stderr, done.returncode) == (b"dotwise_reduce\n", b"", 0)


@pytest.mark.compiles
def test_if_the_helper_fails_the_program_compiles_the_kernel_and_warns_once_with_the_cause(tmp_path):
    done = run_program(tmp_path, "broken")
    assert (done.stdout, done.returncode) == (b"compiled here\ndotwise_reduce\n", 0)
    assert (done.stderr.count(b"its helper failed"), b"null.missing" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("cores", "expected"),
    [(3, []), (4, [(1, "later")]), (16, [(13, "later", "likely", "too", "rare")])],
    ids=["no idle core", "few cores", "many cores"],
)
def test_only_idle_cores_work_ahead_and_only_many_take_the_common_kernels(monkeypatch, cores, expected):
    def launches(*names):
        return [SimpleNamespace(binary_key=name, programs_per_sm=1) for name in names]

    def hand_over(workers, _, launches):
        handed.append((workers, *(each.binary_key for each in launches)))

    handed, groups = [], [launches("likely", "later"), launches("rare")]
    monkeypatch.setattr(compiling_ahead, "_spawn", lambda _, workers: workers)
    monkeypatch.setattr(compiling_ahead, "_hand_over", hand_over)
    monkeypatch.setattr(compiling_ahead, "_common", {"a": lambda _: groups, "b": lambda _: [launches("too")]})
    monkeypatch.setattr(compiling_ahead, "_offered", set())
    monkeypatch.setattr(compiling_ahead, "count_cores", lambda: cores)
    compiling_ahead.start(devices.usual_card("sm_90"), lambda: launches("later", "own"), {"own"}, busy=3)
    assert handed == expected


def test_the_processes_of_torchrun_share_the_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert compiling_ahead.count_cores() == 8
