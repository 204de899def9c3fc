"""The ledgers of all of a program's processes as one report. Nothing here imports torch.

Three kinds of row are no calls of ours: `OTHER_WORK` holds other operators, `TRITON_KERNEL` a Triton kernel's
coarse dots, and `BLIND_SPOT` what the report could not see, such as a kernel whose dots could not be read. A
call is coarse if it errs more than float32. A tally's `share` is its worst error over the bound.

A tally's `plain_seconds` are its time without dotwise.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from dotwise.ops.names import TF32_BY_DEFAULT
from dotwise.tools.run.cures import advice_for
from dotwise.tools.run.ledger import (
    BLIND_SPOT,
    DOTS_UNREAD,
    OTHER_WORK,
    OUT_OF_REACH,
    PYTORCH,
    TRITON_KERNEL,
    Kind,
    Tally,
    read_ledgers,
    total,
)
from dotwise.tools.run.request import Request
from dotwise.tools.run.steps import Rows, mark_setup, with_waiting

JSON_VERSION = 1
ROUTED = "routed"

_Key = TypeVar("_Key", bound=Hashable)


class Report:
    """A program's calls by kind, with the gain and the outcome of the check.

    Each process leaves a ledger, which has a `Tally` of calls, FLOPs and seconds for each `Kind` of call: its
    module, shape, pass and route. The program's set-up is told apart from its repeated steps.
    """

    def __init__(
        self, program: list[str], request: Request, ledgers: list[Rows], complete: bool = True
    ) -> None:
        """Merge the ledgers of a program's processes. `complete` is False if counts may be lost."""
        self.program = program
        """The program's name without its arguments, which may hold a secret."""
        self.request, self.complete = request, complete
        self.processes = sum(any(tally.calls for _, tally in each) for each in ledgers)
        """The number of processes that multiplied."""
        entries = _merged(row for each in ledgers for row in with_waiting(mark_setup(each)))
        self.rows = {
            kind: x
            for kind, x in entries.items()
            if kind.route not in (OTHER_WORK, TRITON_KERNEL, BLIND_SPOT)
        }
        """The calls of the whole program, its set-up included."""
        self.steady = {kind: tally for kind, tally in self.rows.items() if not kind.setup}
        self.others = _merged(
            (kind.why, x) for kind, x in entries.items() if kind.route == OTHER_WORK and not kind.setup
        )
        """The other work of the steps, by operator. What a measurement has not told apart has no name."""
        self.steps = total([*self.steady.values(), *self.others.values()])
        self.setup = total(tally for kind, tally in entries.items() if kind.setup)
        self.whole = total(self.rows.values())
        self.coarse = {kind: tally for kind, tally in entries.items() if kind.coarse}
        self.unseen = [kind.why for kind in entries if kind.route == BLIND_SPOT]
        self.gpus = sorted({kind.gpu for kind in self.rows if kind.gpu})
        self.unasked = self.grouped(lambda kind: kind.why.endswith(TF32_BY_DEFAULT)).get(True)
        """The calls that had TF32's error, though the program had not asked for that."""
        self.failures = [kind for kind, tally in self.rows.items() if tally.share > 1]

    @classmethod
    def read(cls, program: list[str], request: Request, complete: bool = True) -> "Report":
        """Make the report from the ledgers in the request's folder."""
        return cls(program, request, read_ledgers(Path(request.folder or "")), complete)

    @property
    def setup_seconds(self) -> float:
        """The time that is left out of the gain: that of the set-up, and what first calls took extra."""
        return self.setup.seconds + self.steps.warm_up_seconds

    @property
    def is_audit(self) -> bool:
        """Whether a check also asks that nothing is coarser than float32."""
        return self.request.precision == "highest"

    @property
    def check(self) -> str | None:
        """Return "passed" only if something was checked, all of it held, and no check was lost."""
        if not self.request.check:
            return None
        if self.failures or self.whole.unchecked or not self.complete:
            return "failed"
        if self.is_audit and (self.coarse or DOTS_UNREAD in self.unseen):
            return "failed"
        # That nothing on a GPU is coarse is a finding too, but a CPU has no TF32 to find.
        return "passed" if self.whole.checked or (self.is_audit and self.gpus) else "failed"

    @property
    def gain(self) -> float | None:
        """Return the steps' gain over the program's own settings, or None with neither a GPU nor a target."""
        return self._ratio(self.steps.plain_seconds, self.steps.seconds)

    @property
    def gain_over_float32(self) -> float | None:
        """Return the steps' gain over PyTorch with TF32 switched off."""
        return self._ratio(self.steps.float32_seconds, self.steps.seconds)

    @property
    def tf32_gain(self) -> float | None:
        """Return what TF32 mode, without dotwise, gains over plain float32."""
        return self._ratio(self.steps.float32_seconds, self.steps.tf32_seconds)

    @property
    def slow_host_gain(self) -> float | None:
        """Return the predicted `gain` on a slow host, or None if this is no prediction."""
        return self._ratio(self.steps.slow_plain_seconds, self.steps.slow_seconds)

    def _ratio(self, before: float, after: float) -> float | None:
        return before / after if self.gpus and after else None

    def grouped(
        self, key: Callable[[Kind], _Key], rows: Mapping[Kind, Tally] | None = None
    ) -> dict[_Key, Tally]:
        """Merge the given rows, or else all calls, by their key. The longest time comes first."""
        return _merged((key(kind), tally) for kind, tally in (self.rows if rows is None else rows).items())

    def of_flops(self, tally: Tally) -> float:
        """Return a tally's share of the steps' FLOPs."""
        return tally.flops / (self.steps.flops or 1)

    def of_time(self, tally: Tally) -> float:
        """Return a tally's share of the steps' time."""
        return tally.seconds / (self.steps.seconds or 1)

    def row_namer(self, short: bool) -> Callable[[Kind], str]:
        """Return a function that names a row by its module, or else its line.

        `short` names join like layers.
        """
        several = len({kind.model for kind in self.steady} - {None}) > 1

        def where(kind: Kind) -> str:
            if not kind.module:
                return kind.model or short_path(kind.source or "?")
            name = re.sub(r"(?<![^.])\d+(?![^.])", "*", kind.module) if short else kind.module
            return f"{kind.model}.{name}" if several else name

        return where

    def as_json(self) -> dict[str, Any]:
        """Return the report under the keys that `dotwise run --help` lists."""
        return {
            "version": JSON_VERSION,
            "program": self.program,
            "processes": self.processes,
            "precision": self.request.precision,
            "target": self.request.target,
            "gpus": self.gpus,
            "seconds": self.steps.seconds,
            "other_seconds": total(self.others.values()).seconds,
            "other_work": {name: tally.seconds for name, tally in self.others.items() if name},
            "setup_seconds": self.setup_seconds,
            "gain": self.gain,
            "gain_over_float32": self.gain_over_float32,
            "tf32_gain": self.tf32_gain,
            "slow_host_gain": self.slow_host_gain,
            "check": self.check,
            "coarse": [
                {"what": what, "source": source, "cure": advice_for(self.request, what)}
                for what, source in self.grouped(lambda kind: (kind.coarse or "", kind.source), self.coarse)
            ],
            "unseen": self.unseen,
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
            "share_of_flops": 0 if kind.setup else self.of_flops(tally),
            "share_of_time": 0 if kind.setup else self.of_time(tally),
            # JSON has no Inf.
            **{
                name: min(value, sys.float_info.max) if tally.checked else None
                for name, value in errors.items()
            },
        }


def reach(kind: Kind) -> str:
    """Return how far dotwise has reached a row's calls: routed, left to PyTorch, or out of reach."""
    return kind.route if kind.route in (PYTORCH, OUT_OF_REACH) else ROUTED


def _merged(rows: Iterable[tuple[_Key, Tally]]) -> dict[_Key, Tally]:
    """Add up the tallies that share a key, and put the longest time first."""
    found = defaultdict[_Key, Tally](Tally)
    for key, tally in rows:
        found[key].add(tally)
    return dict(sorted(found.items(), key=lambda row: (-row[1].seconds, -row[1].flops)))


def short_path(source: str) -> str:
    """Return a library's path from its package, any other from this folder, or else with its own folder."""
    path, here = Path(source), os.getcwd()
    if "site-packages" in path.parts:
        return str(Path(*path.parts[path.parts.index("site-packages") + 1 :]))
    return str(path.relative_to(here) if path.is_relative_to(here) else Path(*path.parts[-2:]))
