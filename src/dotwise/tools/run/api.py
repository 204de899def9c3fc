"""`dotwise.report`: the report of `dotwise run`, for one block of this process.

The ledger has a row for each kind of call, with its counts and times.

A `Request` holds the options of one run.
"""

import io
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from dotwise.hardware.table import check_predictable
from dotwise.override.scopes import Enabled, enabled
from dotwise.tools.run import saving
from dotwise.tools.run.ledger import Ledger
from dotwise.tools.run.page import fragment
from dotwise.tools.run.report import Report
from dotwise.tools.run.request import Request
from dotwise.tools.run.start import make_recorder
from dotwise.tools.run.summary import PIPE_WIDTH, print_summary


class Findings:
    """The report of a block, or of the part that has run. Print it, show it in a notebook, or save it."""

    def __init__(self, request: Request, ledger: Ledger) -> None:
        self._request, self._ledger = request, ledger

    def read(self) -> Report:
        """Return the report of the calls so far."""
        return Report(["dotwise.report"], self._request, [self._ledger.copy_rows()])

    @property
    def gain(self) -> float | None:
        """The steps' gain over the program's own settings, or None with neither a GPU nor a target."""
        return self.read().gain

    @property
    def check(self) -> str | None:
        """The outcome of `check=True`: "passed" or "failed". It is None without that option."""
        return self.read().check

    def as_dict(self) -> dict[str, Any]:
        """Return all that the JSON file would hold."""
        return self.read().as_json()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a page or as JSON, by the suffix: .html or .json."""
        saving.save(self.read(), Path(path))

    def __repr__(self) -> str:
        console = Console(
            file=(text := io.StringIO()), width=PIPE_WIDTH, force_jupyter=False, color_system=None
        )
        print_summary(self.read(), console)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return fragment(self.read())


def report(
    precision: str | None = None, *, target: str | None = None, check: bool = False
) -> AbstractContextManager[Findings]:
    """Run a block under the drop-in, and find what it gains and what in it is coarser than float32.

    Args:
        precision: A level or a scheme, as for `enable`.
        target: A GPU such as "sm_90" to predict for, from any machine. Without one, the gain is measured.
        check: Whether to hold a sample of the routed calls against float64. Under "highest", the check also
            fails if anything is coarser than float32.
    """
    request = Request(precision, bool(check), None if target is None else check_predictable(target))
    return _recording(request, enabled(precision))


@contextmanager
def _recording(request: Request, drop_in: Enabled) -> Iterator[Findings]:
    """Record the calls of a block under the drop-in, and yield the findings that they fill."""
    recorder = make_recorder(request, ledger := Ledger(folder=None))
    with drop_in, ExitStack() as stack:
        if request.target:
            # A prediction must see each operator, and cannot look into a compiled kernel.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        recorder.begin()
        stack.callback(recorder.end)
        yield Findings(request, ledger)
