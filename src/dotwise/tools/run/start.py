"""The start of the drop-in and the report in a program's process, once it has imported torch.

A recorder enters the process's calls in its ledger, from which the report is made. A measurer times them
here, and a predictor estimates their times on a named GPU.
"""

import atexit
import os
from pathlib import Path
from typing import TYPE_CHECKING

from dotwise.override import switch
from dotwise.tools.run.ledger import Ledger
from dotwise.tools.run.request import Request, read_request

if TYPE_CHECKING:
    from dotwise.tools.run.measuring import Measurer
    from dotwise.tools.run.predicting import Predictor


def start(variables: dict[str, str]) -> None:
    """Switch the drop-in on as these variables of the environment ask, and start to record for a report."""
    request = read_request(variables)
    switch.enable(request.precision, ops=request.ops)
    if request.folder:
        recorder = make_recorder(request, Ledger(Path(request.folder)))
        recorder.begin()
        atexit.register(recorder.end)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=recorder.forget)


def make_recorder(request: Request, ledger: Ledger) -> "Measurer | Predictor":
    """Return a predictor if the request names a target, and otherwise a measurer."""
    from dotwise.tools.run.measuring import Measurer
    from dotwise.tools.run.predicting import Predictor

    return (
        Predictor(ledger, request.target, request.check)
        if request.target
        else Measurer(ledger, request.check)
    )
