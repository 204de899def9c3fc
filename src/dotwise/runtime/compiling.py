"""Compile the kernels of a call side by side, each once in a process. `Launch.load` finds them on disk."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from dotwise.hardware import devices, toolchain
from dotwise.runtime.fallback import building
from dotwise.runtime.launch import Launch

PATIENCE = 2.0
"""Seconds of compiling, over all calls, after which a terminal is told why the program stands still."""
NOTICE = "dotwise: compiling kernels for this GPU; later runs find them in Triton's cache"


@dataclass
class _Waiting:
    seconds: float = 0.0
    told: bool = False


_compiled: dict[tuple, Any] = {}
"""By architecture and binary."""
_waiting, _lock = _Waiting(), threading.Lock()


def compile_all(
    launches: Sequence[Launch], device: int, later: Callable[[], Iterable[Launch]] = tuple
) -> list[Any]:
    """Their kernels. If any must be compiled, idle cores meanwhile take those that will come `later`.

    Where one of those fails, it does so again for the call that needs it.
    """
    name = devices.describe_gpu(torch.device("cuda", device)).target.name
    with _lock:
        if any((name, each.binary) not in _compiled for each in launches):
            cores = os.cpu_count() or 1
            wanted = (*launches, *(later() if cores > len(launches) else ()))
            new = {(name, x.binary): x for x in wanted if (name, x.binary) not in _compiled}
            jobs = dict(zip(new, _side_by_side(list(new.values()), name, cores), strict=True))
            _compiled.update({key: job.result() for key, job in jobs.items() if not job.exception()})
            for each in launches:
                if (name, each.binary) not in _compiled:
                    jobs[name, each.binary].result()
        return [_compiled[name, each.binary] for each in launches]


def _side_by_side(launches: list[Launch], name: str, cores: int) -> list[Future]:
    """Triton releases Python's lock for all but its front end."""
    start = time.monotonic()
    for each in launches:
        # A kernel's key in Triton's cache depends on which others were hashed before it.
        with building(each.name):
            each.kernel.cache_key  # noqa: B018
    # The front end of Triton 3.6 sets these filters at each step, and threads would undo each other's.
    with warnings.catch_warnings(), ThreadPoolExecutor(cores, "dotwise") as pool:
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        jobs = [pool.submit(each.compile, toolchain.gpu_target(name)) for each in launches]
        if wait(jobs, max(PATIENCE - _waiting.seconds, 0)).not_done and not _waiting.told:
            _waiting.told = True
            if sys.stderr and sys.stderr.isatty():
                print(NOTICE, file=sys.stderr, flush=True)
    _waiting.seconds += time.monotonic() - start
    return jobs
