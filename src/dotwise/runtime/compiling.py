"""Compile the kernels of a call side by side, each once in a process.

Triton's front end holds Python's lock, and that of 3.6 changes the filters of warnings. So kernels go through
it one by one while the caller waits, and the rest of the work overlaps. Kernels that will be needed later are
left to other processes, by `compiling_ahead`.

A launch's `binary_key` is equal for launches which compile to the same code.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dotwise.hardware import devices, toolchain
from dotwise.runtime import compiling_ahead
from dotwise.runtime.fallback import as_kernel_error
from dotwise.runtime.launch import Launch

PATIENCE = 2.0
"""Seconds of waiting, over all calls, after which a terminal is told why the program stands still."""
NOTICE = "dotwise: compiling kernels for this GPU; later runs find them in Triton's cache"


@dataclass
class _Waiting:
    """The time that this process has waited for compiles, and whether the user has been told of it."""

    seconds: float = 0.0
    told: bool = False


_jobs: dict[tuple, Future] = {}
"""The compile job of each architecture and binary."""
_loaded: dict[tuple, Any] = {}
"""The kernels that Triton's launcher runs, by device and binary."""
_waiting, _lock = _Waiting(), threading.RLock()


def compile_all(
    launches: Sequence[Launch], device: int, later: Callable[[], Iterable[Launch]] = tuple
) -> list[Any]:
    """Compile the launches' kernels, and return them.

    If any is not in Triton's cache, idle cores meanwhile compile those that will come `later`. Where one of
    those fails, the call that needs it gets the error.
    """
    gpu = devices.describe_gpu(torch.device("cuda", device))
    name, told = gpu.target.name, list[bool]()

    def on_a_miss() -> None:
        if not told:
            told.append(True)
            taken = {binary for target, binary in [*_jobs] if target == name}
            compiling_ahead.start(
                gpu, later, taken.union(each.binary_key for each in launches), len(launches)
            )

    with _lock:
        if any((name, each.binary_key) not in _jobs for each in launches):
            # A guard comes last, and takes longest.
            _start([*launches[::-1]], name, on_a_miss)
        jobs = [_jobs[name, each.binary_key] for each in launches]
    # Other threads may start theirs meanwhile.
    return [_finish((name, each.binary_key), job) for each, job in zip(launches, jobs, strict=True)]


def load(launch: Launch, device: int) -> Any:
    """Return a kernel that is loaded on the current device, for Triton's launcher."""
    with _lock:
        if (device, launch.binary_key) not in _loaded:
            # Triton's object holds the handles of one device. This one comes from its cache on disk.
            kernel = launch.compile()
            with as_kernel_error(launch.name):
                kernel._init_handles()
            _loaded[device, launch.binary_key] = kernel
        return _loaded[device, launch.binary_key]


def _start(launches: list[Launch], name: str, on_a_miss: Callable[[], None]) -> None:
    """Start a thread for each kernel, and wait for its front end. `on_a_miss` runs in this thread."""
    idle, target = threading.Semaphore(compiling_ahead.count_cores()), toolchain.gpu_target(name)
    for each in sorted(launches, key=lambda each: compiling_ahead.job_of(name, each) is not None):
        if (name, each.binary_key) not in _jobs:
            if (elsewhere := compiling_ahead.job_of(name, each)) is not None:
                _wait_for_any(elsewhere)
                compiling_ahead.report_failure()
            missed, parsed, job = Future[None](), Future[None](), Future[Any]()
            idle.acquire()
            # `compile` runs Triton's front end inside the given block, which it enters only on a cache miss.
            _run_aside(partial(each.compile, target, partial(_between, missed, parsed)), job, idle.release)
            _jobs[name, each.binary_key] = job
            _wait_for_any(missed, job)
            if missed.done():
                on_a_miss()
            _wait_for_any(parsed, job)


@contextmanager
def _between(before: Future, after: Future) -> Iterator[None]:
    """Resolve one future as the block begins, and the other as it ends."""
    before.set_result(None)
    yield
    after.set_result(None)


def _run_aside(work: Callable[[], Any], job: Future, done: Callable[[], None]) -> None:
    """Run a compile job in a plain thread, since an executor takes no work once the main thread has ended."""

    def run() -> None:
        try:
            job.set_result(work())
        except Exception as error:
            job.set_exception(error)
        finally:
            done()

    try:
        threading.Thread(target=run, name="dotwise").start()
    except RuntimeError:
        # Python starts no thread while it shuts down.
        run()


def _finish(key: tuple, job: Future) -> Any:
    """Wait for a job's kernel. One that has failed is compiled anew if it is asked for again."""
    _wait_for_any(job)
    if job.exception():
        with _lock:
            _jobs.pop(key, None)
    return job.result()


def _wait_for_any(*futures: Future) -> None:
    """Wait until one of these is done, and tell a terminal why once `PATIENCE` has run out."""
    start = time.monotonic()
    if not wait(futures, max(PATIENCE - _waiting.seconds, 0), FIRST_COMPLETED).done:
        if not _waiting.told and sys.stderr and sys.stderr.isatty():
            print(NOTICE, file=sys.stderr, flush=True)
        _waiting.told = True
        wait(futures, None, FIRST_COMPLETED)
    _waiting.seconds += time.monotonic() - start
