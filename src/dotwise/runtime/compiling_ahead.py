"""Have other processes fill Triton's cache with the kernels that a program will soon need.

They never hand over a kernel. The program waits for one that is on its way, and finds it in the cache, or
else compiles it itself. This module does not import Triton.

A launch's `binary_key` is equal for launches which compile to the same code.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any

from dotwise.hardware import Gpu
from dotwise.runtime import fallback

MANY_CORES = 8
"""With this many idle cores, the kernels that most networks need are compiled too."""
MOST_WORKERS = 16
HELPER = os.path.join(os.path.dirname(__file__), "helper", "compile.py")

Common = Callable[[Gpu], Iterable[Iterable[Any]]]
"""A function that lists the launches that most networks need, in groups, the likeliest group first."""

_common: dict[str, Common] = {}
_offered: set[tuple[str, str]] = set()
"""The architectures and operators whose common kernels have been started."""
_jobs: dict[tuple, Future] = {}
"""The helper's job for each architecture and binary."""
_failures: list[str] = []


def expect(operator: str, launches: Common | None) -> None:
    """Name an operator's common launches while the drop-in takes its calls, and None once it does not."""
    if launches is None:
        _common.pop(operator, None)
    else:
        _common[operator] = launches


def count_cores() -> int:
    """Return this process's share of the cores. `torchrun` starts one process for each GPU."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def job_of(target: str, launch: Any) -> Future | None:
    """Return the helper's job for this launch, or None if it has not been given that kernel."""
    return _jobs.get((target, launch.binary_key))


def start(gpu: Gpu, later: Callable[[], Iterable[Any]], taken: set[tuple], busy: int) -> None:
    """Start on the launches that come `later`, but for the binaries that are `taken`, beside `busy` cores."""
    target, idle = gpu.target.name, min(count_cores() - busy, MOST_WORKERS)
    if idle < 1 or sys.platform != "linux" or getattr(sys, "frozen", False) or _failures:
        return

    def new(launches: Iterable[Any]) -> dict[tuple, Any]:
        # Persistent kernels and those in Gluon take longest, so they go first.
        order = sorted(launches, key=lambda each: not (each.programs_per_sm or each.kernel.is_gluon()))
        return {x.binary_key: x for x in order if x.binary_key not in taken and not job_of(target, x)}

    many = idle >= MANY_CORES and gpu.target.rates
    common = {name: x for name, x in [*_common.items()] if many and (target, name) not in _offered}
    if not ((launches := new(later())) or common):
        return
    _offered.update((target, name) for name in common)
    try:
        helper = _spawn(target, idle)
    except OSError as error:
        _failures.append(str(error))
        return report_failure()
    # The helper loads Triton meanwhile.
    for groups in zip_longest(*(each(gpu) for each in common.values()), fillvalue=()):
        launches |= new(chain(*groups))
    _hand_over(helper, target, list(launches.values()))


def report_failure() -> None:
    if _failures:
        fallback.warn_once(f"compiles its kernels one call at a time, as its helper failed: {_failures[0]}")


def _spawn(target: str, workers: int) -> subprocess.Popen:
    """Start the helper process, which is stopped when this one exits."""
    # The helper must find the same modules, and must not report to `dotwise run` or `dotwise inspect`.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("DOTWISE_")}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    helper = subprocess.Popen(
        [sys.executable, HELPER, target, str(workers)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=variables,
        start_new_session=True,
    )
    atexit.register(_stop, helper, os.getpid())
    return helper


def _hand_over(helper: subprocess.Popen, target: str, launches: list[Any]) -> None:
    """Give the helper these launches, from a thread that then listens for its answers."""
    jobs = {(target, each.binary_key): Future[None]() for each in launches}
    given = helper, pickle.dumps([each.source for each in launches]), list(jobs.values())
    # Python starts no thread while it shuts down, and then nothing is needed later.
    with suppress(RuntimeError):
        threading.Thread(target=_listen, args=given, name="dotwise", daemon=True).start()
        _jobs.update(jobs)


def _listen(helper: subprocess.Popen, sources: bytes, jobs: list[Future]) -> None:
    """Send the helper its work, and end each job when the helper prints its number."""
    assert helper.stdin is not None
    assert helper.stdout is not None
    words = b""
    try:
        # A helper that has ended early says why below.
        with suppress(BrokenPipeError), helper.stdin:
            helper.stdin.write(sources)
        with helper.stdout:
            for words in helper.stdout:
                if words.startswith(b"compiled "):
                    jobs[int(words.split()[1])].set_result(None)
        if not all(each.done() for each in jobs):
            _failures.append(words.decode(errors="replace").strip() or f"it ended with {helper.wait()}")
    finally:
        for each in jobs:
            if not each.done():
                each.set_result(None)
        helper.wait()


def _stop(helper: subprocess.Popen, owner: int) -> None:
    if os.getpid() == owner and helper.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(helper.pid, signal.SIGTERM)


def _forget() -> None:
    """Forget the jobs in a forked child, which has no thread that would end them."""
    _jobs.clear()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget)
