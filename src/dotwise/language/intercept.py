"""The one place where dotwise meets each `tl.dot`, as Triton compiles it or interprets it.

The emulator, `dotwise inspect` and the raising of other libraries' dots each add a handler here.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.language.semantic import TritonSemantic

_PACKAGE = Path(__file__).parents[1]
# These parts of dotwise only pass other people's dots on, so a dot's location never points into them.
_HANDLING = ("emulate", "tools", "language/intercept.py", "language/raising.py")
_MACHINERY = (Path(triton.__path__[0]), *(_PACKAGE / each for each in _HANDLING))


class DotCall(NamedTuple):
    """One `tl.dot`, with Triton's default precision filled in."""

    semantic: Any
    a: tl.tensor
    b: tl.tensor
    acc: tl.tensor | None
    precision: str
    rest: tuple[Any, ...]


class Place(NamedTuple):
    """A call in a kernel's source."""

    path: str
    lines: range
    function: str
    generator: CodeGenerator | None
    """The compiler that is reading the call, or None in the interpreter."""

    def is_in(self, *folders: str) -> bool:
        """Return whether the call stands in that folder of dotwise, or with none named anywhere in it."""
        return Path(self.path).is_relative_to(_PACKAGE.joinpath(*folders))


Proceed = Callable[[DotCall], tl.tensor]
Handler = Callable[[Proceed, DotCall], tl.tensor]
"""A handler returns a dot's result. Its first argument passes a call on to the next handler, or to Triton."""

_handlers: list[Handler] = []


def add_handler(handler: Handler, first: bool = False) -> None:
    """Show a handler every dot from now on, before the other handlers if it is `first`."""
    _patch()
    _handlers.insert(0 if first else len(_handlers), handler)


@contextmanager
def handling(handler: Handler) -> Iterator[None]:
    """Show a handler every dot for the length of a block."""
    add_handler(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)


@cache
def _patch() -> None:
    """Wrap Triton's `dot`, once, so that each call passes through the handlers."""
    original = TritonSemantic.dot

    def to_triton(call: DotCall) -> tl.tensor:
        return original(*call[:-1], *call.rest)

    def dot(semantic: Any, a: Any, b: Any, acc: Any, input_precision: Any, *rest: Any, **named: Any) -> Any:
        # Only Gluon passes arguments by name, and it picks its own instructions.
        if named:
            return original(semantic, a, b, acc, input_precision, *rest, **named)
        proceed: Proceed = to_triton
        for handler in reversed(_handlers):
            proceed = partial(handler, proceed)
        precision = input_precision or semantic.builder.options.default_dot_input_precision
        return proceed(DotCall(semantic, a, b, acc, precision.lower(), rest))

    TritonSemantic.dot = dot


def frames() -> Iterator[FrameType]:
    """Yield the caller's Python frames, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def places() -> Iterator[Place]:
    """Yield the calls in kernels that have led to the dot at hand, the latest first."""
    visits = [each.f_locals for each in frames() if each.f_code is CodeGenerator.visit_Call.__code__]
    for visit in visits:
        generator, node = visit["self"], visit["node"]
        lines = range(generator.begin_line + node.lineno, generator.begin_line + node.end_lineno + 1)
        yield Place(generator.file_name, lines, generator.jit_fn.fn.__name__, generator)
    for frame in () if visits else frames():
        if not _is_machinery(frame.f_code.co_filename):
            line = frame.f_lineno
            yield Place(frame.f_code.co_filename, range(line, line + 1), frame.f_code.co_name, None)


@cache
def _is_machinery(path: str) -> bool:
    return any(map(Path(path).is_relative_to, _MACHINERY))
