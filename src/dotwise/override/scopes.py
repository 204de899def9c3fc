"""`enabled`: the drop-in for the length of a block, or of a function of any kind."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from functools import wraps
from types import coroutine
from typing import Any, TypeVar

import torch

from dotwise.ops.names import check_names
from dotwise.override import marks, switch
from dotwise.override.hooks import Choice
from dotwise.runtime import compat

_Function = TypeVar("_Function", bound=Callable)


def enabled(precision: str | None = None, *, ops: Iterable[str] | None = None) -> "Enabled":
    """`enable` for the length of a `with` block or of a decorated function, and then as it was before.

    A decorated generator or `async def` has it on while its body runs, and off while that is suspended.
    """
    switch.check(precision)
    return Enabled(precision, check_names(ops))


class Enabled:
    def __init__(self, precision: str | None, ops: tuple[str, ...] | None) -> None:
        self._precision, self._ops = precision, ops
        self._scopes: list[switch.Scope] = []

    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            marks.enter(self._precision, self._ops)
        else:
            self._scopes.append(self._scope())
            switch.push(self._scopes[-1:])

    def __exit__(self, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            marks.leave()
        else:
            switch.pop([self._scopes.pop()])

    def _scope(self) -> switch.Scope:
        return switch.Scope(Choice(True, self._precision, self._ops))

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
def _in_steps(body: Any, scopes: list[switch.Scope]) -> Generator[Any, Any, Any]:
    """Run a generator or a coroutine with these scopes, and any that it opens, in force at each step."""
    resume, given = body.send, None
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


if switch.HAS_DROP_IN:
    # A block with a graph break runs uncompiled, and must then switch the real drop-in on.
    compat.never_compile_alone(Enabled.__enter__)
    compat.never_compile_alone(Enabled.__exit__)
