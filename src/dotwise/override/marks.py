"""The two marks that `enabled` and `assign` leave in a compiled function, around what they cover.

The compiler's front end puts them into its graph, which is then traced, or run as it stands.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch

from dotwise.override import switch
from dotwise.override.tracing import AssignedRewriting, Rewriting
from dotwise.runtime import compat, regions

_endings: list[Callable[[], object]] = []


def enter(precision: str | None, assigned: bool = False) -> None:
    _prepare_compiler()
    _enter_in_graph(precision, assigned)


def leave() -> None:
    _leave_in_graph()


def _enter_in_graph(precision: str | None, assigned: bool) -> None:
    if compat.recording_graph():
        mode = (AssignedRewriting if assigned else Rewriting)(precision)
        mode.__enter__()
        _endings.append(mode.end)
    elif compat.computing_shapes():
        _endings.append(bool)
    elif assigned and precision:
        regions.enter(region := regions.Region(precision), compat.running_the_graph(sys._getframe(1)))
        _endings.append(partial(regions.leave, region, ()))
    else:
        switch.push(scopes := [switch.Scope(True, precision)])
        _endings.append(partial(switch.pop, scopes))


def _leave_in_graph() -> None:
    _endings.pop()()


@compat.read_while_tracing
def _prepare_compiler() -> None:
    torch.compiler.allow_in_graph([_enter_in_graph, _leave_in_graph])
