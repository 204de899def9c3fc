"""Compile the kernels of a call side by side, each once in a process.

Triton's front end holds Python's lock, and that of 3.6 changes the filters of warnings. So kernels go through
it one by one while the caller waits. The rest of the work overlaps, and may go on behind the program.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dotwise.hardware import devices, toolchain
from dotwise.runtime.fallback import building
from dotwise.runtime.launch import Launch

PATIENCE = 2.0
"""Seconds of waiting, over all calls, after which a terminal is told why the program stands still."""
NOTICE = "dotwise: compiling kernels for this GPU; later runs find them in Triton's cache"


@dataclass
class _Waiting:
    seconds: float = 0.0
    told: bool = False


_jobs: dict[tuple, Future] = {}
"""By architecture and binary."""
_loaded: dict[tuple, Any] = {}
"""Those that Triton's launcher runs, by device and binary."""
_waiting, _lock = _Waiting(), threading.RLock()


def compile_all(
    launches: Sequence[Launch], device: int, later: Callable[[], Iterable[Launch]] = tuple
) -> list[Any]:
    """Their kernels. If any must be compiled, idle cores meanwhile take those that will come `later`.

    Where one of those fails, the call that needs it gets the error.
    """
    name = devices.describe_gpu(torch.device("cuda", device)).target.name
    with _lock:
        if any((name, each.binary) not in _jobs for each in launches):
            cores = os.cpu_count() or 1
            # A guard comes last, and takes longest.
            _start([*launches[::-1], *(later() if cores > len(launches) else ())], name, cores)
        jobs = [_jobs[name, each.binary] for each in launches]
    # Other threads may start theirs meanwhile.
    return [_finish((name, each.binary), job) for each, job in zip(launches, jobs, strict=True)]


def load(launch: Launch, device: int) -> Any:
    """For Triton's launcher, on the current device."""
    with _lock:
        if (device, launch.binary) not in _loaded:
            # Triton's object holds the handles of one device. This one comes from its cache on disk.
            kernel = launch.compile()
            with building(launch.name):
                kernel._init_handles()
            _loaded[device, launch.binary] = kernel
        return _loaded[device, launch.binary]


def _start(launches: list[Launch], name: str, cores: int) -> None:
    idle = threading.Semaphore(cores)
    for each in launches:
        if (name, each.binary) not in _jobs:
            parsed, job = Future[None](), Future[Any]()
            work = partial(each.compile, toolchain.gpu_target(name), partial(parsed.set_result, None))
            idle.acquire()
            _run_aside(work, job, idle.release)
            _jobs[name, each.binary] = job
            _wait_for_any(parsed, job)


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
    """A kernel that has failed is compiled anew if it is asked for again."""
    _wait_for_any(job)
    if job.exception():
        with _lock:
            _jobs.pop(key, None)
    return job.result()


def _wait_for_any(*futures: Future) -> None:
    start = time.monotonic()
    if not wait(futures, max(PATIENCE - _waiting.seconds, 0), FIRST_COMPLETED).done:
        if not _waiting.told and sys.stderr and sys.stderr.isatty():
            print(NOTICE, file=sys.stderr, flush=True)
        _waiting.told = True
        wait(futures, None, FIRST_COMPLETED)
    _waiting.seconds += time.monotonic() - start
