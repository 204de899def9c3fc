"""Tell a program's steps from its set-up, by how often each place in it multiplies.

A `Kind` is a row of the report: a module, pass, shape and route. Its `Tally` holds its counts, times and
errors. Times named `plain` are without dotwise, and those named `host` are the host's and not the GPU's.

The rows `OTHER_WORK` are those of operators that are none of ours.
"""

from collections import Counter
from typing import Any

from dotwise.tools.run.ledger import IS_KERNEL, OTHER_WORK, WAITING_FOR_HOST, Kind, Tally, total

Rows = list[tuple[Kind, Tally]]


def mark_setup(rows: Rows) -> Rows:
    """Mark the rows of one process that happen once, if most of its calls repeat.

    Constructors and imports come marked. Where nothing else multiplies, they are the program.
    """
    calls = Counter[tuple]()
    for kind, tally in rows:
        if kind.direction == "forward" and not kind.setup:
            calls[_place(kind)] += tally.calls
    if not any(tally.calls and not kind.setup for kind, tally in rows):
        return [(kind._replace(setup=False), tally) for kind, tally in rows]
    repeated = {place: count for place, count in calls.items() if count > 1}
    if 2 * sum(repeated.values()) <= calls.total():
        return rows
    # A model that calls one layer many times in a single pass has not taken several steps.
    models = {model for model, *_ in repeated if model}
    once = {place for place, count in calls.items() if count == 1 and place[0] not in models}
    return [(kind._replace(setup=True) if _place(kind) in once else kind, tally) for kind, tally in rows]


def with_waiting(rows: Rows) -> Rows:
    """Add the time by which the host of one process outlasts its GPU in the steps, in each mode."""
    steps = total(tally for kind, tally in rows if not kind.setup)
    modes = ("plain_seconds", "float32_seconds", "tf32_seconds")
    waits: dict[str, Any] = {x: max(steps.plain_host_seconds - getattr(steps, x), 0) for x in modes}
    waiting = Tally(seconds=max(steps.host_seconds - steps.seconds, 0), **waits)
    kind = Kind("", OTHER_WORK, WAITING_FOR_HOST, "forward", model=None, module=None, source=None, gpu=None)
    return rows + [(kind, waiting)] * (waiting != Tally())


def _place(kind: Kind) -> tuple:
    # A library launches all its kernels for one line of the program.
    return kind.model, kind.module, kind.source, kind.shape if kind.why == IS_KERNEL else None
