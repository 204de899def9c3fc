"""Remember which precision each node of autograd's graph was made under, for its backward pass.

Each thread numbers its nodes in order, so a few spans of numbers hold that, and no node has to be touched.
A node does not tell which thread made it. Where that leaves a doubt, the more accurate precision wins.

A precision's grade is lower the more accurate it is.
"""

import threading
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

import torch

from dotwise.numerics.schemes import TF32_GRADE, grade_of
from dotwise.runtime.compat import nodes

# These cap the spans that are kept for each thread, and the threads that are kept beside the main one.
MOST_SPANS, MOST_THREADS = 1024, 64

in_use = False
"""Whether any node was made at a precision finer than TF32. Until then backward passes skip the lookup."""


@dataclass(slots=True)
class Span:
    """The nodes from `first` up to `end`, which one thread made while a precision was named."""

    first: int
    end: int
    precision: str
    ops: tuple[str, ...] | None
    """The operators that the precision covers, or None for all."""
    source: object
    """The block or span that set the precision. A later call from the same source extends this span."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.spans: list[Span] = []


_thread = _Thread()
_main: list[Span] = []
_others = deque[list[Span]](maxlen=MOST_THREADS)
"""The spans of other threads outlive them, as the graphs of `DataParallel`'s replicas do."""


def extend(source: object, spare: int) -> bool:
    """Add the running call's node to this thread's last span, and return False if that has another source.

    The nodes of a view that is changed in place are made after its kernel, so the next `spare` nodes count
    too.
    """
    spans = _thread.spans
    if not spans or spans[-1].source is not source:
        return False
    spans[-1].end = nodes.next_node_number() + spare
    return True


def begin(precision: str, ops: tuple[str, ...] | None, source: object, first: int | None, spare: int) -> None:
    """Start a span if the running call has a node. `first` is where the source began, if in this thread."""
    global in_use, _main
    # The node of an `autograd.Function` is the last that was made before its forward pass.
    custom, now, spans = nodes.inside_custom_forward(), nodes.next_node_number(), _thread.spans
    if first is None or custom:
        first = now - 1
    if not (custom or torch.is_grad_enabled()) or not 0 <= first < now:
        return
    if spans:
        first = max(first, min(spans[-1].end, now - 1))
        if spans[-1].first == first and grade_of(spans[-1].precision) <= grade_of(precision):
            return
    elif threading.get_ident() == threading.main_thread().ident:
        _main = spans
    else:
        _others.append(spans)
    if len(spans) == MOST_SPANS:
        finer = min(spans[0].precision, spans[1].precision, key=grade_of)
        spans[:2] = [Span(spans[0].first, spans[1].end, finer, None, None)]
    spans.append(Span(first, now + spare, precision, ops, source))
    in_use = in_use or grade_of(precision) < TF32_GRADE


def own_span(number: int) -> Span | None:
    """Return the span of this thread's that holds a node of that number."""
    return _holding(_thread.spans, number)


def finest_span(number: int) -> Span | None:
    """Return the most accurate of all threads' spans that hold a node of that number."""
    found = filter(None, (_holding(spans, number) for spans in (_main, *_others)))
    return min(found, key=lambda each: grade_of(each.precision), default=None)


def forget() -> None:
    """Drop all spans. That is only right once every graph that they cover is gone."""
    global in_use, _thread, _main
    in_use, _thread, _main = False, _Thread(), []
    _others.clear()


def _holding(spans: list[Span], number: int) -> Span | None:
    place = bisect_right(spans, number, key=attrgetter("first"))
    return next((each for each in spans[max(place - 1, 0) : place] if number < each.end), None)
