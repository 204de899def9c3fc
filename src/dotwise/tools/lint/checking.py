"""Check, and perhaps fix, each file. Nothing is printed here, so files can go to several processes."""

import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from dotwise.tools.lint.rules import Finding, check
from dotwise.tools.lint.source import Source, SourceError, parse_source, read_source

FILES_FOR_A_PROCESS = 16


@dataclass(frozen=True)
class Options:
    strict: bool = False
    fix: bool = False
    diff: bool = False
    precision: str | None = None


@dataclass
class Outcome:
    """Of one file."""

    path: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    error: Finding | None = None
    checked: bool = False
    fixed: int = 0
    diff: bytes = b""

    def fail(self, error: SourceError) -> "Outcome":
        self.error = Finding(self.path, error.line, error.column, "error:", str(error))
        return self


def check_files(paths: list[str], options: Options) -> Iterator[Outcome]:
    work = partial(check_file, options=options)
    if (count := min(os.cpu_count() or 1, len(paths) // FILES_FOR_A_PROCESS)) < 2:
        yield from map(work, paths)
        return
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(count) as pool:
        yield from pool.map(work, paths, chunksize=4)


def check_file(path: str, options: Options) -> Outcome:
    outcome = Outcome(path)
    # A syntax tree may be millions of objects, and looking for cycles in it would double the time.
    gc.disable()
    try:
        source = read_source(Path(path))
        try:
            source = (
                _fix(outcome, source, options) if source.sites and (options.fix or options.diff) else source
            )
        except SourceError as error:
            outcome.fail(error)
        outcome.findings, outcome.checked = list(check(path, source, options.strict)), True
        del source
    except SourceError as error:
        outcome.fail(error)
    finally:
        gc.enable()
    return outcome


def _fix(outcome: Outcome, source: Source, options: Options) -> Source:
    from dotwise.tools.lint import writing
    from dotwise.tools.lint.fixes import plan_fixes

    fixes, notes = plan_fixes(source, options.precision)
    outcome.notes = [Finding(outcome.path, *source.start(site.call), "note:", text) for site, text in notes]
    if not fixes:
        return source
    from dotwise.tools.lint.rewrite import rewrite

    try:
        fixed = parse_source(rewrite(source, fixes))
    except SourceError as error:
        raise SourceError(f"is not fixed: {error}") from None
    if len(fixed.sites) != len(source.sites) - len(fixes):
        raise SourceError("is not fixed: LibCST and Python disagree on where its calls are")
    if options.diff:
        outcome.diff = writing.diff(outcome.path, source.data, fixed.data)
    else:
        writing.replace_file(Path(outcome.path), fixed.data)
    outcome.fixed = len(fixes)
    return fixed
