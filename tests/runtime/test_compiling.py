"""A call's kernels compile side by side, against a stand-in for Triton."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.runtime import compiling, compiling_ahead, fallback
from tests.machines import nvidia


@pytest.fixture(autouse=True)
def _fresh(machine, monkeypatch):
    machine(cuda=[nvidia(9, 0)])
    monkeypatch.setattr(compiling, "_jobs", {})
    monkeypatch.setattr(compiling, "_waiting", compiling._Waiting())
    monkeypatch.setattr(compiling_ahead, "count_cores", lambda: 4)
    monkeypatch.setattr(compiling_ahead, "start", lambda _, later, *__: later())


def launch(name, work=bool, front_end=bool):
    """It compiles to its name and the target's. Without a `front_end`, it is found in Triton's cache."""

    def compile(target, around):
        with fallback.as_kernel_error(name):
            if front_end:
                with around():
                    front_end()
            work()
        return name, target.arch

    return SimpleNamespace(name=name, binary_key=name, compile=compile)


def test_the_kernels_of_a_call_compile_at_the_same_time_and_only_once():
    meeting = threading.Barrier(2, timeout=20)
    first, second = (launch(name, meeting.wait) for name in "ab")
    assert compiling.compile_all([first, second, first], 0) == [(x, 90) for x in "aba"]
    meeting.abort()
    assert compiling.compile_all([second, first], 0, pytest.fail) == [("b", 90), ("a", 90)]


def test_the_kernels_of_two_threads_compile_at_the_same_time():
    meeting = threading.Barrier(2, timeout=20)
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda name: compiling.compile_all([launch(name, meeting.wait)], 0), "ab")
        assert list(found) == [[("a", 90)], [("b", 90)]]


def test_front_ends_run_one_at_a_time():
    order = []

    def front_end():
        order.append("begun")
        time.sleep(0.05)
        order.append("ended")

    compiling.compile_all([launch(name, front_end=front_end) for name in "ab"], 0)
    assert order == ["begun", "ended"] * 2


@pytest.mark.parametrize("cached", [False, True])
def test_later_kernels_are_started_once_and_only_if_tritons_cache_lacks_a_kernel(cached):
    asked, launches = [], [launch(name, front_end=None if cached else bool) for name in "ab"]
    compiling.compile_all(launches, 0, lambda: asked.append(True))
    assert asked == [True] * (not cached)


def test_a_kernel_that_another_process_compiles_is_waited_for_after_the_others(monkeypatch):
    elsewhere, order = Future(), []
    monkeypatch.setattr(compiling_ahead, "_jobs", {("sm_90", "b"): elsewhere})
    own = launch("a", lambda: threading.Timer(0.05, elsewhere.set_result, [None]).start())
    compiling.compile_all([own, launch("b", lambda: order.append(elsewhere.done()), None)], 0)
    assert order == [True]


def test_a_failure_is_raised_for_the_call_that_needs_that_kernel_and_for_no_other():
    broken = launch("broken", lambda: 1 / 0)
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
