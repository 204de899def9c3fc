"""What `enable`, `enabled` and `disable` have asked for, and which of those choices holds for a call.

A block holds for the thread that entered it. A thread with no block of its own follows the main thread. It
also follows a block during which it was started, as a worker of that block would, unless that is coarser.

A precision's grade is lower the more accurate it is. A span is a run of autograd nodes that were made under
one precision. `history` keeps the spans, so that a backward pass can find its forward pass's precision.
"""

import sys
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from dotwise.numerics.schemes import FLOAT32_GRADE, TF32_GRADE, grade_of
from dotwise.runtime import history
from dotwise.runtime.compat import nodes

DROP_IN = "drop-in"
"""The precision argument by which an operator in a compiled graph follows the drop-in at run time."""


class Choice(NamedTuple):
    """What one call of `enable`, `enabled` or `disable` has asked for."""

    on: bool
    precision: str | None = None
    ops: tuple[str, ...] | None = None
    """The operators that are taken, or None for all."""

    def covers(self, operator: str) -> bool:
        return self.on and (self.ops is None or operator in self.ops)


OFF = Choice(on=False)


class Scope:
    """The choice of the process, or that of one `enabled` block."""

    def __init__(self, choice: Choice) -> None:
        self.owner: int | None = None
        """The thread that is inside the block."""
        self.older: frozenset[int] | None = None
        """The threads that were running when it was entered. None if it holds for all of those too."""
        self.node: Any = None
        """The node whose backward pass entered it, if one did."""
        self.change(choice)

    def change(self, choice: Choice) -> None:
        """Set the choice, and note the thread and the autograd node from which it holds."""
        self.choice, self.start = choice, (get_ident(), nodes.next_node_number())

    def enter(self) -> None:
        self.owner, self.node = get_ident(), nodes.running_node()
        self.older = None if self.owner == threading.main_thread().ident else frozenset(sys._current_frames())
        self.change(self.choice)


scopes: tuple[Scope, ...] = (Scope(OFF),)
"""The open scopes: first that of the process, and then each block in the order of entry."""
shared: Scope | None = scopes[0]
"""The scope that holds in every thread, or None while a worker thread is inside a block."""
summary = ""
"""The precisions that the open scopes name. Compiled code that has read a precision depends on this text."""


def publish(new: tuple[Scope, ...]) -> None:
    """Replace the open scopes. Threads read them without a lock."""
    global scopes, shared, summary
    scopes, shared = new, new[-1] if all(each.older is None for each in new) else None
    summary = repr([each.choice for each in new]) if any(each.choice.precision for each in new) else ""


def own_block() -> Scope | None:
    """Return the innermost block that this thread has entered."""
    return next((each for each in reversed(scopes) if each.owner == get_ident()), None)


def common() -> Scope:
    """Return the innermost scope that holds for the threads which have no block of their own."""
    return next(each for each in reversed(scopes) if each.older is None)


def in_force() -> Scope:
    """Return the scope whose choice holds for this thread now."""
    if scope := shared or own_block():
        return scope
    latest, others = scopes[::-1], common()
    # Autograd's own threads have no frame while they are idle, and would pass for new ones.
    for each in latest if nodes.running_node() is None else ():
        if each.older is not None and get_ident() not in each.older and _rank(each) <= _rank(others):
            return each
    return others


def for_call(operator: str, setting: Callable[[], str], spare: int = 0) -> Choice:
    """Return the choice that holds for a call now, and remember it for that call's backward pass.

    In a backward pass it is no coarser than that of the forward pass. `setting` gives PyTorch's own for the
    operator, and `spare` is the number of autograd nodes that will be made after the call's kernel.
    """
    scope = shared or in_force()
    choice, start = scope.choice, scope.start
    if history.in_use and (span := _finer_forward_pass(scope, operator, setting)):
        choice = Choice(on=True, precision=span.precision, ops=span.ops)
        if not history.extend(span, spare):
            history.begin(span.precision, span.ops, span, first=None, spare=spare)
    elif choice.precision is not None and not history.extend(start, spare):
        history.begin(
            choice.precision, choice.ops, start, start[1] if start[0] == get_ident() else None, spare
        )
    return choice


def _finer_forward_pass(scope: Scope, operator: str, setting: Callable[[], str]) -> history.Span | None:
    """In a backward pass, return the span of its forward pass if that had a finer precision."""
    if (node := nodes.running_node()) is None or node is scope.node:
        return None
    named = scope.choice.precision if scope.choice.covers(operator) else None
    grade = grade_of(named) if named else FLOAT32_GRADE if setting() == "ieee" else TF32_GRADE
    if grade == FLOAT32_GRADE:
        return None
    number = nodes.number_of(node)
    span = (scope.owner == get_ident() and history.own_span(number)) or history.finest_span(number)
    finer = span and grade_of(span.precision) < grade and (span.ops is None or operator in span.ops)
    return span if finer else None


def _rank(scope: Scope) -> float:
    """Rank a scope by its error. One with no precision lies just behind float32, as it may allow TF32."""
    return grade_of(scope.choice.precision) if scope.choice.precision else FLOAT32_GRADE + 0.5
