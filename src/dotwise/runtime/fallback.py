"""Kernels that failed: which are barred, how the user is told, and the strict mode in which they raise."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch

STRICT = "DOTWISE_STRICT"
"""While this environment variable is 1, whatever would fall back raises its error."""

ROUTES_KEPT = 8192
"""The entries that each cache of routes keeps."""
_Function = TypeVar("_Function", bound=Callable)


class Failure(NamedTuple):
    """Kernels that are barred, with the cause."""

    kernels: frozenset[str]
    """The one kernel that did not build, or those that gave a wrong result together."""
    cause: str

    def __str__(self) -> str:
        return f"{' + '.join(sorted(self.kernels))} {self.cause}"


class KernelError(RuntimeError):
    """A kernel did not build, or failed its self-check. Nothing of the caller's has been written."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class CannotCheckNow(RuntimeError):
    """A kernel's self-check cannot run at this moment. The kernel is not barred for that."""


_failures: dict[str, list[Failure]] = defaultdict(list)
_route_caches: list[Callable[[], None]] = []
_warned: set[str] = set()


@contextmanager
def as_kernel_error(kernel: str) -> Iterator[None]:
    """Turn an error into a `KernelError`.

    Wrap only calls into Triton, so that our own faults are raised as they are.
    """
    try:
        yield
    except Exception as error:
        # Triton's errors, ptxas's and those of a missing C compiler have no class in common.
        words = last_words(error)
        if "out of memory" in words:
            # Loading a kernel takes some of the GPU's. That says nothing against the kernel.
            raise torch.OutOfMemoryError(f"{kernel} could not be loaded: {words}") from error
        raise KernelError(Failure(frozenset([kernel]), f"could not be built ({words})")) from error


def last_words(error: BaseException) -> str:
    """Return the class and the last line of the error that began a chain."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).strip().splitlines()[-1:])}"


def is_strict() -> bool:
    return os.environ.get(STRICT) == "1"


def failures_on(target: str) -> tuple[Failure, ...]:
    return tuple(_failures[target])


def bar(target: str, failure: Failure) -> None:
    """Keep these kernels out of every route on that architecture, for the rest of the process."""
    _failures[target].append(failure)
    forget_routes()


def cache_routes(function: _Function) -> _Function:
    """Remember its latest results until a kernel is barred."""
    cached = lru_cache(ROUTES_KEPT)(function)
    forget_with_routes(cached.cache_clear)
    return cached  # type: ignore[return-value]


def forget_with_routes(clear: Callable[[], None]) -> None:
    """Have this function called whenever the routes are forgotten, as when a kernel is barred."""
    _route_caches.append(clear)


def forget_routes() -> None:
    for clear in _route_caches:
        clear()


def warn_of(failures: Iterable[Failure]) -> None:
    """Warn of failed kernels.

    Those that fail for one cause, such as a missing C compiler, share a warning.
    """
    by_cause: dict[str, set[str]] = defaultdict(set)
    for kernels, cause in failures:
        by_cause[cause] |= kernels
    for cause, names in by_cause.items():
        warn_once(f"does without a kernel, at the same precision: {Failure(frozenset(names), cause)}")


def warn_once(message: str) -> None:
    """Warn with this message the first time that it comes, or raise it in the strict mode."""
    if is_strict():
        raise RuntimeError(f"dotwise {message}")
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"dotwise {message}", RuntimeWarning, stacklevel=1)
