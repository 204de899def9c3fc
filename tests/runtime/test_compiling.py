"""A call's kernels compile side by side, against a stand-in for Triton."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.runtime import compiling, fallback
from tests.machines import nvidia


@pytest.fixture(autouse=True)
def _fresh(machine, monkeypatch):
    machine(cuda=[nvidia(9, 0)])
    monkeypatch.setattr(compiling, "_jobs", {})
    monkeypatch.setattr(compiling, "_waiting", compiling._Waiting())
    monkeypatch.setattr("os.cpu_count", lambda: 4)


def launch(name, work=bool, front_end=bool):
    """It compiles to its name and the target's."""

    def compile(target, parsed):
        with fallback.building(name):
            front_end()
            parsed()
            work()
        return name, target.arch

    return SimpleNamespace(name=name, binary=name, compile=compile)


def test_they_and_those_that_come_later_compile_at_the_same_time_and_only_once():
    meeting = threading.Barrier(3, timeout=20)
    first, second, later = (launch(name, meeting.wait) for name in "abc")
    assert compiling.compile_all([first, second, first], 0, lambda: [later]) == [(x, 90) for x in "aba"]
    meeting.abort()
    assert compiling.compile_all([later, first], 0, pytest.fail) == [("c", 90), ("a", 90)]


def test_so_do_those_of_two_threads():
    meeting = threading.Barrier(2, timeout=20)
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda name: compiling.compile_all([launch(name, meeting.wait)], 0), "ab")
        assert list(found) == [[("a", 90)], [("b", 90)]]


def test_the_program_goes_on_beside_later_kernels_but_never_beside_a_front_end():
    order, release = [], threading.Event()

    def front_end():
        order.append("begun")
        time.sleep(0.05)
        order.append("ended")

    later = launch("later", lambda: order.append(release.wait(20)), front_end)
    compiling.compile_all([launch("a", front_end=front_end)], 0, lambda: [later])
    assert order == ["begun", "ended"] * 2
    release.set()
    assert (compiling.compile_all([later], 0), order[4:]) == ([("later", 90)], [True])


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
    monkeypatch.setattr(compiling, "PATIENCE", 0.35)
    for name in "bc":
        compiling.compile_all([launch(name, lambda: time.sleep(0.1))], 0)
    assert capsys.readouterr().err == f"{compiling.NOTICE}\n" * terminal
