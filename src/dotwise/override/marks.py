"""The two marks that `enabled` and `assign` leave in a compiled function, around what they cover.

The compiler's front end puts them into its graph, which is then traced, or run as it stands.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch

from dotwise.override import switch
from dotwise.override.hooks import Choice
from dotwise.override.tracing import AssignedRewriting, Rewriting
from dotwise.runtime import compat, regions

_endings: list[Callable[[], object]] = []
"""One for each mark that has been entered."""


def enter(precision: str | None, ops: tuple[str, ...] | None = None, assigned: bool = False) -> None:
    _prepare_compiler()
    _enter_in_graph(precision, ops, assigned)


def leave() -> None:
    _leave_in_graph()


def _enter_in_graph(precision: str | None, ops: tuple[str, ...] | None, assigned: bool) -> None:
    end: Callable[[], object] = bool
    if compat.recording_graph():
        # A module's precision holds over the drop-in's state.
        if assigned or not any(isinstance(x, AssignedRewriting) for x in compat.dispatch_modes()):
            mode = AssignedRewriting(precision) if assigned else Rewriting(precision, ops)
            mode.__enter__()
            end = mode.end
    elif compat.computing_shapes():
        # The front end may give up on a frame between two marks.
        return
    elif assigned and precision:
        regions.enter(region := regions.Region(precision), compat.running_the_graph(sys._getframe(1)))
        end = partial(regions.leave, region, ())
    else:
        switch.push(scopes := [switch.Scope(Choice(True, precision, ops))])
        end = partial(switch.pop, scopes)
    _endings.append(end)


def _leave_in_graph() -> None:
    if compat.recording_graph() or not compat.computing_shapes():
        _endings.pop()()


@compat.read_while_tracing
def _prepare_compiler() -> None:
    torch.compiler.allow_in_graph([_enter_in_graph, _leave_in_graph])
