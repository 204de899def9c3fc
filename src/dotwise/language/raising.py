"""Raise a kernel's coarse float32 dots to float32's accuracy, by putting `tl_dot` in their place.

A dot is coarse if it is less accurate than float32, as in TF32. The `imitation` is the GPU that Triton's
interpreter stands in for. It is `named` if the user chose it. A place is a call in a kernel's source, and its
`generator` is the compiler that is reading it, or None in the interpreter.
"""

import hashlib
import threading
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.compiler import ASTSource

from dotwise.hardware import toolchain
from dotwise.language import intercept
from dotwise.language.entry import SOURCE_HASH
from dotwise.language.lowering import lower
from dotwise.numerics.schemes import COARSE_MODES


class _Thread(threading.local):
    precision: str | None = None
    """The precision for the coarse dots of the kernel that this thread is compiling."""
    replaced: str | None = None
    """The precision of the dot that `tl_dot` is standing in for."""


this_thread = _Thread()


class RaisedSource(ASTSource):
    """A kernel's source with its dots raised to a precision. It has a key of its own in Triton's cache."""

    def __init__(self, source: ASTSource, precision: str) -> None:
        super().__init__(source.fn, source.signature, source.constants, source.attrs)
        self.raised_to = precision

    def hash(self) -> str:
        return hashlib.sha256(f"{super().hash()}-{self.raised_to}-{SOURCE_HASH}".encode()).hexdigest()

    def make_ir(self, *arguments: Any, **options: Any) -> Any:
        this_thread.precision = self.raised_to
        try:
            return super().make_ir(*arguments, **options)
        finally:
            this_thread.precision = None


def start_raising(is_asked: Callable[[], bool]) -> None:
    """Raise the dots of each `RaisedSource`, and while `is_asked` those that are interpreted as on a GPU."""

    def handler(proceed: intercept.Proceed, call: intercept.DotCall) -> tl.tensor:
        """Replace a coarse float32 `tl.dot` by `tl_dot`, if this thread is compiling a raised kernel."""
        if call.precision not in COARSE_MODES or not call.a.dtype == call.b.dtype == tl.float32:
            return proceed(call)
        place, precision = next(intercept.places()), this_thread.precision
        # The plain interpreter multiplies in float32 anyway.
        if place.generator is None and toolchain.imitation.named and is_asked():
            precision = "highest"
        if precision is None or place.is_in():
            return proceed(call)
        arguments = [call.a, call.b, tl.constexpr(precision), call.acc, tl.constexpr(tl.float32)]
        this_thread.replaced = call.precision
        try:
            return (
                place.generator.call_JitFunction(lower, arguments, {})
                if place.generator
                else lower(*arguments)
            )
        finally:
            this_thread.replaced = None

    intercept.add_handler(handler, first=True)
