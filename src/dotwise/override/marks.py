"""The two marks that `enabled` and `assign` leave in a compiled function, around what they cover.

The compiler's front end puts them into its graph, which is then traced, or run as it stands. Between two
marks, the dispatch mode `Rewriting` writes dotwise's operators into the graph. It follows a `Choice`, which
holds a precision and the operators that it covers. A region is the work inside one assigned module.
`torch.compile` takes the result of a `read_while_tracing` function as a constant.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial

import torch

from dotwise.override import kernels, switch
from dotwise.override.tracing import Rewriting, open_rewriting
from dotwise.runtime import regions
from dotwise.runtime.choices import Choice, Scope
from dotwise.runtime.compat import dynamo, tracers

_TRACERS = {
    "torch.jit.trace": tracers.jit_is_tracing,
    "torch.export": tracers.is_exporting,
    "torch.fx.symbolic_trace": tracers.fx_is_tracing,
}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.endings: list[Callable[[], object]] = []
        """The functions that end this thread's open marks, innermost last."""


_thread = _Thread()


def enter(
    precision: str | None, ops: tuple[str, ...] | None = None, assigned: bool = False, shared: bool = False
) -> None:
    """Mark the start of a block, or of a module. A `shared` module yields to the module that calls it."""
    _begin_tracing(precision, ops, assigned, shared)
    _enter_in_graph(precision, ops, assigned, shared)


def leave() -> None:
    """Mark the end of the innermost block or module."""
    _end_tracing()
    _leave_in_graph()


def refuse_to_be_dropped(precision: str | None, assigned: bool) -> None:
    """Raise if a tracer is recording whole layers, whose graph would run at PyTorch's own precision."""
    if precision is None or not (tracer := next((x for x, is_on in _TRACERS.items() if is_on()), None)):
        return
    source = (
        "that dotwise.assign gave this module" if assigned else "of a dotwise.enabled block inside the model"
    )
    raise RuntimeError(
        f"{tracer} cannot record the precision {precision!r} {source}. Remove that, and run the result "
        f"inside `with dotwise.enabled({precision!r})`; or call dotwise.linear and dotwise.matmul with "
        "precision=, which a graph does hold"
    )


def _enter_in_graph(precision: str | None, ops: tuple[str, ...] | None, assigned: bool, shared: bool) -> None:
    """Put a precision in force at a mark, while the graph is traced or while it runs as it stands."""
    refuse_to_be_dropped(precision, assigned)
    end: Callable[[], object] = bool
    if tracers.recording_graph():
        in_a_module = any(isinstance(x, Rewriting) and x.assigned for x in tracers.dispatch_modes())
        # A module's precision holds over the drop-in's state.
        if (assigned and not shared) or not in_a_module:
            end = open_rewriting(precision, ops, assigned).end
    elif tracers.computing_shapes():
        # The front end may give up on a frame between two marks.
        return
    elif assigned and precision:
        region = regions.Region(precision, shared=shared)
        regions.enter(region, dynamo.running_the_graph(sys._getframe(1)))
        end = partial(regions.leave, region, ())
    else:
        switch.push(scopes := [Scope(Choice(on=True, precision=precision, ops=ops))])
        end = partial(switch.pop, scopes)
    _thread.endings.append(end)


def _leave_in_graph() -> None:
    """End the precision of the innermost mark, while the graph is traced or runs."""
    if tracers.recording_graph() or not tracers.computing_shapes():
        _thread.endings.pop()()


def _end_unfinished(_: object) -> None:
    """End the marks that an error has left open. Their modes would take every later call."""
    while _thread.endings and isinstance(getattr(_thread.endings[-1], "__self__", None), Rewriting):
        _thread.endings.pop()()


@dynamo.read_while_tracing
def _begin_tracing(precision: str | None, ops: tuple[str, ...] | None, assigned: bool, shared: bool) -> None:
    """Note a block or a module for `current_level`. This runs while the front end reads the function."""
    torch.compiler.allow_in_graph([_enter_in_graph, _leave_in_graph])
    dynamo.after_each_compilation(_end_unfinished)
    choice, marks = Choice(on=True, precision=precision, ops=ops), dynamo.traced_marks()
    kernels.prepare([choice])
    marks.append((choice, assigned and not (shared and any(each[1] for each in marks))))


@dynamo.read_while_tracing
def _end_tracing() -> None:
    del dynamo.traced_marks()[-1:]
