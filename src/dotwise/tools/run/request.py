"""The request that `dotwise run` passes to each process of the program. Nothing here imports torch.

A process's ledger has a row for each kind of call, with its counts and times.
"""

import json
from typing import NamedTuple

VARIABLE = "DOTWISE_RUN"


class Request(NamedTuple):
    """The options of one run."""

    precision: str | None
    check: bool = False
    target: str | None = None
    folder: str | None = None
    """The folder for each process's ledger, or None if there is to be no report."""
    ops: tuple[str, ...] | None = None

    def as_variables(self) -> dict[str, str]:
        """Return the variables of the environment that carry the request to a process."""
        # A prediction must see each operator, and cannot look into a compiled kernel.
        uncompiled = {"TORCHDYNAMO_DISABLE": "1"} if self.target else {}
        return {VARIABLE: json.dumps(self), **uncompiled}


def read_request(variables: dict[str, str]) -> Request:
    return Request(*json.loads(variables[VARIABLE]))
