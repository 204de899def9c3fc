"""Hold a routed call against float64, beside PyTorch's kernel."""

from typing import Any

from dotwise.ops.base import Call, Route
from dotwise.tools.run.ledger import Sample


def is_sampled(number: int) -> bool:
    """The first call of each row, and ever more rarely later ones, whose data may have changed."""
    return number.bit_count() == 1


class Check:
    """Made before the call, which may overwrite its own arguments."""

    def __init__(self, call: Call) -> None:
        self._call, self._judge = call, call.judge(quick=True)
        self._theirs = self._judge.errors(call.theirs(), 0)

    def sample(self, route: Route, result: Any) -> Sample | None:
        """None if no element is finite."""
        ours = self._judge.errors(result, self._call.bound(route) or 0)
        return Sample(ours.normwise, self._theirs.normwise, ours.share) if ours and self._theirs else None
