"""A process's calls, counted by kind in a file that is right at every moment, since it may end in any way.

Each line is a kind and its tally as JSON, with room to be written again in place. Nothing here imports torch.

A kind is a row of the report, and its tally holds its counts, times and errors. A call is out of reach if
dotwise has no operator for it, and coarse if it errs more than float32.
"""

import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

OUT_OF_REACH = "out of reach"
PYTORCH = "PyTorch"
OTHER_WORK, TRITON_KERNEL, BLIND_SPOT = "other work", "Triton kernel", "unseen"
"""The routes of the rows that are no calls of ours: other operators, coarse dots, and blind spots."""
IS_KERNEL = "it is a Triton kernel"
"""Why a launch is out of reach. Its row has the kernel's name in place of a shape."""
DOTS_UNREAD = "The dots of a Triton kernel could not be read."
"""The blind spot that keeps the list of what is coarse from being whole."""
WAITING_FOR_HOST = "waiting for the host"
"""The other work of a GPU that is done before the host has queued more."""
UPCAST_DTYPE = "upcast"
"""The dtype of a float32 product whose operands hold 16-bit values."""

COMPLETE_MARKER = "complete"
"""An empty file beside the ledgers, which is gone if any calls may be missing from them."""

_ROOM = 512
"""The number of characters that holds any tally."""


class Kind(NamedTuple):
    """A row of the report."""

    shape: str
    route: str
    """A scheme, PYTORCH or OUT_OF_REACH for a call. Otherwise `why` says what the row holds."""
    why: str
    direction: Literal["forward", "backward"]
    model: str | None
    """The class of the outermost module."""
    module: str | None
    """The name of the innermost module within the model."""
    source: str | None
    """A file and a line."""
    gpu: str | None
    """The card that ran it, or the target that it is predicted for."""
    dtype: str = "float32"
    coarse: str | None = None
    """The library or scheme that ran the calls with more than float32's error, or None."""
    setup: bool = False
    """Whether the row belongs to the program's set-up, and not to its steps."""


@dataclass
class Tally:
    """The counts, times and errors of one row. `seconds` is the time with dotwise."""

    calls: int = 0
    flops: float = 0
    seconds: float = 0
    plain_seconds: float = 0
    """The time that the same calls would take without dotwise."""
    float32_seconds: float = 0
    """The time that the calls would take without dotwise in plain float32."""
    tf32_seconds: float = 0
    """The time that the calls would take without dotwise in TF32 mode."""
    narrow_seconds: float = 0
    """The time of an upcast product, were it left in 16 bits."""
    slow_seconds: float = 0
    """The predicted time on a slow host, with dotwise."""
    slow_plain_seconds: float = 0
    """The predicted time on a slow host, without dotwise."""
    host_seconds: float = 0
    """The measured time that the host needs beside a GPU, with dotwise."""
    plain_host_seconds: float = 0
    """The measured time that the host needs beside a GPU, without dotwise."""
    warm_up_seconds: float = 0
    """The time that first calls took beyond that of later ones, as for compiling."""
    checked: int = 0
    error: float = 0
    """The worst normwise error of the calls that were checked. The next two fields are the worst too."""
    their_error: float = 0
    share: float = 0
    """An error in units of what it is allowed. Over 1 is a fault."""
    unchecked: int = 0
    """The calls whose check has itself failed, as for lack of memory."""

    def add(self, other: "Tally") -> None:
        for name, value in vars(other).items():
            own = getattr(self, name)
            setattr(self, name, max(own, value) if name in ("error", "their_error", "share") else own + value)


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for each in tallies:
        result.add(each)
    return result


class Ledger:
    """One process's tally of calls, FLOPs and seconds for each kind of call."""

    def __init__(self, folder: Path | None) -> None:
        """Start a ledger in that folder, or with None in memory alone."""
        self._folder = folder
        self.forget()

    def forget(self) -> None:
        """Begin a new file with no rows, as a forked process must."""
        self.rows, self._lock = dict[Kind, Tally](), threading.RLock()
        self._places: dict[Kind, int] = {}
        self._name = f"{os.getpid()}-{os.urandom(4).hex()}.jsonl"
        self._broken = False

    def calls(self, kind: Kind) -> int:
        return self.rows[kind].calls if kind in self.rows else 0

    def add(self, kind: Kind, more: Tally) -> None:
        with self.changing(kind) as tally:
            tally.add(more)

    def copy_rows(self) -> list[tuple[Kind, Tally]]:
        with self._lock:
            return [(kind, replace(tally)) for kind, tally in self.rows.items()]

    @contextmanager
    def changing(self, kind: Kind) -> Iterator[Tally]:
        """Lend a row's tally to a block, and then write the row to the file."""
        with self._lock:
            yield self.rows.setdefault(kind, Tally())
            if self._folder is None or self._broken:
                return
            try:
                self._write(self._folder / self._name, kind)
            except OSError as error:
                # Not a warning, which the program may have made an error.
                self._broken = True
                print(f"dotwise: process {os.getpid()} is left out from here on: {error}", file=sys.stderr)
                with suppress(OSError):
                    (self._folder / COMPLETE_MARKER).unlink()

    def _write(self, path: Path, kind: Kind) -> None:
        """Open the file anew each time, since the program may close a descriptor and get its number again."""
        try:
            file, kinds = path.open("r+b", buffering=0), [kind]
        except FileNotFoundError:
            # This is the first row, or the temporary folder has been cleaned.
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            file, kinds, self._places = path.open("xb", buffering=0), list(self.rows), {}
        with file:
            for each in kinds:
                line = json.dumps(list(vars(self.rows[each]).values())).ljust(_ROOM)
                if each in self._places:
                    file.seek(self._places[each])
                    file.write(line.encode())
                else:
                    self._places[each] = file.seek(0, os.SEEK_END) + 1
                    file.write(f"[{line},{json.dumps(each)}]\n".encode())


def read_ledgers(folder: Path) -> list[list[tuple[Kind, Tally]]]:
    """Return the rows of each process that has any."""
    files = (file.read_text(encoding="ascii").split("\n")[:-1] for file in sorted(folder.glob("*.jsonl")))
    return [[(Kind(*kind), Tally(*tally)) for tally, kind in map(json.loads, lines)] for lines in files]
