"""Which module's precision holds for a call: that of the forward pass around it, or of its autograd node.

`Tags` keep one value for each autograd node. `spread` tags the nodes that lead to some results. A result that
has no node yet is kept by `note`, and tagged at the next `settle`.
"""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from dotwise.runtime.compat import checkpointing, nn_modules, nodes
from dotwise.runtime.tags import Tags

in_use = False
"""Whether any module has a precision of its own. Until then no call pays for a look."""
changes = 0
"""How often assignments have been made or removed."""


@dataclass(eq=False)
class Region:
    """The work that runs inside one module, and its precision."""

    precision: str
    named: bool = True
    """Whether the module was given that precision, and did not inherit it."""
    active: bool = True
    shared: bool = False
    """Whether several parents pass different precisions on to the module, so that its caller decides."""


class _Visit(NamedTuple):
    """One call of a module that is still running."""

    entered: Region | None
    region: Region | None
    """The region in force, which is the caller's if the entered region is shared."""
    caller: FrameType
    """The frame that called the module. The visit is over once it has returned, since after Ctrl-C no hook
    runs."""
    node: Any
    """The node that autograd was running when the visit began, if any."""
    first: int
    """The sequence number of the first node that is made during the visit."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.visits: list[_Visit] = []


_thread = _Thread()
_tags = Tags[Region]()


def enter(region: Region | None, caller: FrameType) -> None:
    """Open a module's region in this thread, until `leave` or until the frame `caller` returns."""
    _tags.settle()
    holding = (region and region.shared and in_force()) or region
    _visits().append(_Visit(region, holding, caller, nodes.running_node(), nodes.next_node_number()))


def leave(region: Region | None, results: Any) -> None:
    """Close a module's region, and tag the autograd nodes that lead to its results."""
    _tags.settle()
    if not (visits := _visits()) or visits[-1].entered is not region:
        return
    region = (visit := visits.pop()).region
    outer = visits[-1].region if visits and visits[-1].node is visit.node else None
    if region and (region.named or not outer or outer.precision != region.precision):
        _tags.spread(results, range(visit.first, nodes.next_node_number()), region)


def in_force() -> Region | None:
    """Return the region of the running module, or in a backward pass that of the running node."""
    node, visits = nodes.running_node(), _visits()
    region = visits[-1].region if visits and visits[-1].node is node else node and _tags.of(node)
    return region if region and region.active else None


def regions_of(module: torch.nn.Module) -> list[Region]:
    """Return a region for each assignment that reaches the module."""
    owners = (getattr(each, "__self__", None) for each in nn_modules.pre_hooks(module))
    return [each for each in owners if isinstance(each, Region)]


def is_inside() -> bool:
    """Return whether an assigned module's forward pass is open in this thread."""
    return bool(_thread.visits) and is_running(_thread.visits[-1].caller)


def precision_in_force() -> str | None:
    region = in_force() if in_use else None
    return region.precision if region else None


def note(result: Any, region: Region) -> None:
    """Tag a result's node at once, since it may never reach the module's output, or be made in a backward
    pass."""
    if torch.is_grad_enabled():
        _tags.note(result, region)


@cache
def follow_checkpoints() -> None:
    """Make a checkpoint's second run use the region of its first, not that of whichever node needs it."""
    checkpointing.wrap_recomputations(_in_this_region)


def _in_this_region(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that, whenever it is called, it runs under the precision that holds now."""
    if not in_use:
        return function
    region = in_force()

    def again(*arguments: Any) -> Any:
        enter(region, sys._getframe())
        try:
            return function(*arguments)
        finally:
            leave(region, ())

    return again


def _visits() -> list[_Visit]:
    """Return this thread's open visits, after dropping those whose caller has returned."""
    visits = _thread.visits
    while visits and not is_running(visits[-1].caller):
        visits.pop()
    return visits


def is_running(caller: FrameType) -> bool:
    """Return whether that frame is still on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not caller:
        frame = frame.f_back
    return frame is not None
