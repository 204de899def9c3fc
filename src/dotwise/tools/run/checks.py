"""Hold a routed call against float64, beside PyTorch's kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dotwise.ops.base import Call, Route
from dotwise.override.hooks import on_our_own
from dotwise.runtime import fallback
from dotwise.tools.run.ledger import Sample

_Result = TypeVar("_Result")


def is_sampled(number: int) -> bool:
    """The first call of each row, and ever more rarely later ones, whose data may have changed."""
    return number.bit_count() == 1


def if_it_fits(function: Callable[..., _Result], *arguments: Any) -> _Result | None:
    """For the report's own work, which must not end a program that has the GPU full."""
    try:
        return on_our_own(function, *arguments)
    except torch.OutOfMemoryError:
        fallback.warn_once("has no GPU memory to check or to time some calls, and leaves them out")
        return None


class Check:
    """Made before the call, which may overwrite its own arguments."""

    def __init__(self, call: Call) -> None:
        self._call, self._judge = call, call.judge(quick=True)
        self._theirs = self._judge.errors(call.theirs(), 0)

    def sample(self, route: Route, result: Any) -> Sample | None:
        """None if no element is finite."""
        ours = self._judge.errors(result, self._call.bound(route) or 0)
        return Sample(ours.normwise, self._theirs.normwise, ours.share) if ours and self._theirs else None
