"""Check each file for `dotwise lint`. Nothing is printed here, so files can go to several processes."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dotwise.tools.lint.rules import Finding, check_lines
from dotwise.tools.lint.source import SourceError, read_source

Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    """The change that the command line asks for, if any."""

    change: str | None = None
    """The flag's name: "fix", "fix-findings" or "add-noqa"."""
    diff: bool = False
    precision: str | None = None


@dataclass
class Outcome:
    """The outcome of checking or fixing one file."""

    path: str
    strict: bool = False
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    """Remarks on the dots that a fix has left or changed."""
    errors: list[Finding] = field(default_factory=list)
    checked: bool = False
    dots: int = 0
    unlisted: int = 0
    """The dots that are float32 if the caller's tensors are, which only a strict check lists."""
    changed: int = 0
    """The number of places that a fix has changed."""
    unfinished: bool = False
    """Whether a fix had to leave a call that should change, so that the command exits with 1."""
    diff: bytes = b""

    def fail(self, error: SourceError) -> "Outcome":
        self.errors.append(Finding(self.path, error.position, "error:", str(error)))
        return self


def check_files(files: list[tuple[str, bool]]) -> list[Outcome]:
    """Check each path, strictly if its flag says so."""
    return map_over_cores(_check_file, files)


def map_over_cores(work: Callable[[Any], Result], items: Sequence[Any], least: int = 16) -> list[Result]:
    """Do the work for each item, spread over the cores if each then has at least `least` items."""
    if (count := min(os.cpu_count() or 1, len(items) // least)) < 2:
        return list(map(work, items))
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(count) as pool:
        return list(pool.map(work, items, chunksize=max(least // 4, 1)))


def _check_file(file: tuple[str, bool]) -> Outcome:
    """Check a file, given as its path and whether it is strict. One that cannot be read fails."""
    path, strict = file
    outcome = Outcome(path, strict)
    try:
        with without_collecting():
            source = read_source(path)
            findings, outcome.unlisted = check_lines(path, source, strict)
            outcome.findings = [finding for _, finding in findings]
            outcome.dots, outcome.checked = len(source.sites), True
            for error in source.errors:
                outcome.fail(error)
            del source
    except SourceError as error:
        outcome.fail(error)
    return outcome


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector, whose search for cycles in a large syntax tree would double the time."""
    before = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if before:
            gc.enable()
