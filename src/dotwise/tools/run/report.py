"""The ledgers of all of a program's processes as one report. Nothing here imports torch."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dotwise.ops.names import UNASKED
from dotwise.tools.run.ledger import OUT_OF_REACH, PYTORCH, Kind, Tally, read_ledgers, total
from dotwise.tools.run.request import Request

JSON_VERSION = 1
ROUTED = "routed"

_Key = TypeVar("_Key", bound=Hashable)


@dataclass
class Report:
    program: list[str]
    """The program's name without its arguments, which may hold a secret."""
    request: Request
    processes: int
    """The number of processes that multiplied."""
    rows: dict[Kind, Tally]
    complete: bool = True
    """Whether every process's counts are here. It is False if some may have been lost."""

    @classmethod
    def read(cls, program: list[str], request: Request, complete: bool = True) -> "Report":
        ledgers = read_ledgers(Path(request.folder or ""))
        return cls(program, request, len(ledgers), _merged(row for each in ledgers for row in each), complete)

    def __post_init__(self) -> None:
        self.whole = total(self.rows.values())
        self.seconds = self.whole.seconds + self.whole.other_seconds
        self.plain_seconds = self.whole.plain_seconds + self.whole.other_seconds
        self.gpus = sorted({kind.gpu for kind in self.rows if kind.gpu})
        self.unasked = self.grouped(lambda kind: kind.why.endswith(UNASKED)).get(True)
        """The calls that had TF32's error, though the program had not asked for that."""
        self.failures = [kind for kind, tally in self.rows.items() if tally.share > 1]

    @property
    def check(self) -> str | None:
        """Return "passed" only if some calls were checked, all of them held, and no check was lost."""
        if not self.request.check:
            return None
        sound = self.complete and self.whole.checked and not (self.failures or self.whole.unchecked)
        return "passed" if sound else "failed"

    @property
    def gain(self) -> float | None:
        """Return the gain over the same program without dotwise, or None with neither a GPU nor a target."""
        return self.plain_seconds / self.seconds if self.gpus and self.seconds else None

    def grouped(self, key: Callable[[Kind], _Key]) -> dict[_Key, Tally]:
        """Merge the rows that have the same key, with the longest time first."""
        return _merged((key(kind), tally) for kind, tally in self.rows.items())

    def of_flops(self, tally: Tally) -> float:
        return tally.flops / (self.whole.flops or 1)

    def of_time(self, tally: Tally) -> float:
        return tally.seconds / (self.seconds or 1)

    def namer(self, short: bool) -> Callable[[Kind], str]:
        """Return a function that names a row by its module, or else its line.

        `short` names join like layers.
        """
        several = len({kind.model for kind in self.rows} - {None}) > 1

        def where(kind: Kind) -> str:
            if not kind.module:
                return kind.model or _nearby(kind.source or "?")
            name = re.sub(r"(?<![^.])\d+(?![^.])", "*", kind.module) if short else kind.module
            return f"{kind.model}.{name}" if several else name

        return where

    def as_json(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "program": self.program,
            "processes": self.processes,
            "precision": self.request.precision,
            "target": self.request.target,
            "gpus": self.gpus,
            "seconds": self.seconds,
            "other_seconds": self.whole.other_seconds,
            "gain": self.gain,
            "check": self.check,
            "rows": [self._row(kind, tally) for kind, tally in self.rows.items()],
        }

    def _row(self, kind: Kind, tally: Tally) -> dict[str, Any]:
        errors = {"error": tally.error, "torch_error": tally.their_error, "share_of_bound": tally.share}
        return {
            **kind._asdict(),
            **{
                name: getattr(tally, name)
                for name in ("calls", "flops", "seconds", "plain_seconds", "checked")
            },
            "share_of_flops": self.of_flops(tally),
            "share_of_time": self.of_time(tally),
            # JSON has no Inf.
            **{
                name: min(value, sys.float_info.max) if tally.checked else None
                for name, value in errors.items()
            },
        }


def reach(kind: Kind) -> str:
    return kind.route if kind.route in (PYTORCH, OUT_OF_REACH) else ROUTED


def _merged(rows: Iterable[tuple[_Key, Tally]]) -> dict[_Key, Tally]:
    found = defaultdict[_Key, Tally](Tally)
    for key, tally in rows:
        found[key].add(tally)
    return dict(sorted(found.items(), key=lambda row: (-row[1].seconds, -row[1].flops)))


def _nearby(source: str) -> str:
    """Return a path relative to this folder, or else a file's name with that of its own folder."""
    path, here = Path(source), os.getcwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else Path(*path.parts[-2:]))
