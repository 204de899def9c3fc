"""The record of a dot, and its way from a watched process to the command."""

import json
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE, TARGET_VARIABLE = "DOTWISE_INSPECT_FOLDER", "DOTWISE_INSPECT_TARGET"
"""Variables in the environment of a watched process."""

WRONG_CALL = "wrong-call.txt"
"""The file in that folder which says why a kernel could not be tried at all."""

FMA = "FMA"
NOT_COMPILED = "not compiled"
"""The evidence for a target that no compiler here can build for."""


class Record(NamedTuple):
    """One dot on one target, or a whole kernel that was refused. Its fields are the keys of the JSON."""

    path: str
    line: int
    function: str
    target: str
    call: str | None = None
    """The function, tl.dot or tl_dot, or None where a kernel was refused and no one dot is to blame."""
    operands: str | None = None
    shape: str | None = None
    precision: str | None = None
    """The precision that the call states, or gets by default. It is None unless the operands are float32."""
    asked: bool | None = None
    runs_as: str | None = None
    """The precision that the dot runs at, which the target may have changed."""
    instruction: str | None = None
    """The instruction, or None if the dot was refused, or removed as unused or as a repeat of another."""
    evidence: str = "compiled"
    """The source of the record: "compiled", "table" for the interpreter's dots, or `NOT_COMPILED`."""
    refusal: str | None = None
    kernel: str | None = None
    """The kernel that holds the dot. If it was compiled, its resources are recorded too."""
    shared_memory: int | None = None
    registers: int | None = None
    spills: int | None = None
    """The bytes that each thread keeps in local memory, for want of registers."""


@cache
def write(folder: Path, record: Record) -> None:
    """Append a record to the process's file at once, since the process may end in any way."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with (folder / f"{os.getpid()}.jsonl").open("a", encoding="ascii") as file:
        file.write(json.dumps(record) + "\n")


def read(folder: Path) -> list[Record]:
    """Return the distinct records that all processes have written into the folder, in the source's order."""
    texts = (file.read_text(encoding="ascii") for file in folder.glob("*.jsonl"))
    found = {Record(*json.loads(line)) for text in texts for line in text.split("\n")[:-1]}
    return sorted(found, key=lambda each: (each.path, each.line, str(each)))
