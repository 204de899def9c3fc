"""A call's kernels compile side by side, against a stand-in for Triton."""

import threading
import time
from types import SimpleNamespace

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.runtime import compiling, fallback
from tests.machines import nvidia


@pytest.fixture(autouse=True)
def _fresh(machine, monkeypatch):
    machine(cuda=[nvidia(9, 0)])
    monkeypatch.setattr(compiling, "_compiled", {})
    monkeypatch.setattr(compiling, "_waiting", compiling._Waiting())
    monkeypatch.setattr("os.cpu_count", lambda: 4)


def launch(name, work=bool):
    """It compiles to its name and the target's."""

    def compile(target):
        with fallback.building(name):
            work()
        return name, target.arch

    return SimpleNamespace(name=name, binary=name, kernel=SimpleNamespace(cache_key=""), compile=compile)


def test_they_and_those_that_come_later_compile_at_the_same_time_and_only_once():
    meeting = threading.Barrier(3, timeout=20)
    first, second, later = (launch(name, meeting.wait) for name in "abc")
    assert compiling.compile_all([first, second, first], 0, lambda: [later]) == [(x, 90) for x in "aba"]
    meeting.abort()
    assert compiling.compile_all([later, first], 0, pytest.fail) == [("c", 90), ("a", 90)]


def test_a_failure_is_raised_for_the_call_that_needs_that_kernel_and_for_no_other():
    broken = launch("broken", lambda: 1 / 0)
    assert compiling.compile_all([launch("a")], 0, lambda: [broken]) == [("a", 90)]
    with pytest.raises(fallback.KernelError, match=r"broken could not be built \(ZeroDivisionError"):
        compiling.compile_all([launch("b"), broken], 0)
    assert compiling.compile_all([launch("b", pytest.fail)], 0) == [("b", 90)]


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_is_told_once_when_the_waits_add_up(monkeypatch, capsys, terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setattr(compiling, "PATIENCE", 60)
    compiling.compile_all([launch("a", lambda: time.sleep(0.3))], 0)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(compiling, "PATIENCE", 0.3)
    for name in "bc":
        compiling.compile_all([launch(name, lambda: time.sleep(0.1))], 0)
    assert capsys.readouterr().err == f"{compiling.NOTICE}\n" * terminal
