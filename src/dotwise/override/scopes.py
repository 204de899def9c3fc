"""`enabled`: the drop-in for the length of a block, or of a function of any kind.

A scope is one open block. In compiled code a block leaves two marks in the graph instead.

A `Choice` says whether the drop-in is on, at which precision, and for which operators. `refuse_to_be_dropped`
raises under a tracer whose graph would lose the precision. `own_block` is the innermost scope of this thread,
and `from_here_on` gives a scope with those that its thread has opened since.
"""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from functools import wraps
from types import coroutine
from typing import Any, TypeVar

import torch

from dotwise.override import marks, switch
from dotwise.runtime import choices
from dotwise.runtime.choices import Choice, Scope
from dotwise.runtime.compat import dynamo

_Function = TypeVar("_Function", bound=Callable)


def enabled(precision: str | None = None, *, ops: Iterable[str] | None = None) -> "Enabled":
    """Enable the drop-in for a `with` block or a decorated function, and then put it back as it was.

    A decorated generator or `async def` has it on while its body runs, and off while that is suspended.
    """
    choice = switch.choose(precision, ops)
    return Enabled(choice.precision, choice.ops)


class Enabled:
    """What `enabled` returns: a context manager, which also decorates functions of any kind."""

    def __init__(self, precision: str | None, ops: tuple[str, ...] | None) -> None:
        self._precision, self._ops = precision, ops
        self._scopes: list[Scope] = []

    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            marks.enter(self._precision, self._ops)
        else:
            marks.refuse_to_be_dropped(self._precision, assigned=False)
            switch.push([scope := self._scope()])
            self._scopes.append(scope)

    def __exit__(self, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            marks.leave()
        else:
            # Several threads may be inside this one object.
            own = choices.own_block()
            scope = own if own in self._scopes else self._scopes[-1]
            self._scopes.remove(scope)
            switch.pop([scope])

    def _scope(self) -> Scope:
        return Scope(Choice(on=True, precision=self._precision, ops=self._ops))

    def __call__(self, function: _Function) -> _Function:
        precision, ops = self._precision, self._ops

        def plain(*arguments: Any, **options: Any) -> Any:
            with Enabled(precision, ops):
                return function(*arguments, **options)

        def generator(*arguments: Any, **options: Any) -> Any:
            return (yield from _in_steps(function(*arguments, **options), [self._scope()]))

        async def awaited(*arguments: Any, **options: Any) -> Any:
            return await _in_steps(function(*arguments, **options), [self._scope()])

        async def async_generator(*arguments: Any, **options: Any) -> AsyncGenerator[Any, Any]:
            body, scopes = function(*arguments, **options), [self._scope()]
            step = body.asend(None)
            while True:
                try:
                    value = await _in_steps(step, scopes)
                except StopAsyncIteration:
                    return
                try:
                    given = yield value
                    step = body.asend(given)
                except BaseException as error:
                    step = body.athrow(error)

        kinds = {
            inspect.isgeneratorfunction: generator,
            inspect.iscoroutinefunction: awaited,
            inspect.isasyncgenfunction: async_generator,
        }
        wrapper = next((each for is_kind, each in kinds.items() if is_kind(function)), plain)
        return wraps(function)(wrapper)  # type: ignore[return-value]


@coroutine
def _in_steps(body: Any, scopes: list[Scope]) -> Generator[Any, Any, Any]:
    """Run a generator or a coroutine with these scopes, and any that it opens, in force at each step."""
    resume, given = body.send, None
    marks.refuse_to_be_dropped(scopes[0].choice.precision, assigned=False)
    while True:
        switch.push(scopes)
        try:
            value = resume(given)
        except StopIteration as end:
            return end.value
        finally:
            scopes[:] = switch.from_here_on(scopes[0])
            switch.pop(scopes)
        try:
            resume, given = body.send, (yield value)
        except BaseException as error:
            resume, given = body.throw, error


# A block with a graph break runs uncompiled, and must then switch the real drop-in on.
dynamo.never_compile_alone(Enabled.__enter__)
dynamo.never_compile_alone(Enabled.__exit__)
