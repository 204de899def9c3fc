"""Compile a kernel for exactly the hints that it is given, and launch it cheaply.

Triton's own launcher inspects every argument at every call and compiles again when a size becomes 1 or a
multiple of 16. Here each argument says what the compiler may assume, so sizes are never compiled in, and
the ahead-of-time tests build the very kernels that run.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import triton
import triton.language as tl
from triton.compiler import ASTSource


@dataclass(frozen=True)
class Argument:
    """A run-time argument. That of a buffer has no value until the call."""

    type: str
    value: float | None = None
    divisor: int = 1
    """Of the value, or of a buffer's address."""


@dataclass(frozen=True)
class Constant:
    """An argument that is compiled in. Triton 3.6 loses one that is nested more than one tuple deep."""

    value: Any


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    buffers: tuple[Argument | Constant, ...]
    """The leading arguments, which each call supplies."""
    fixed: tuple
    """The rest: `Argument`s, `Constant`s and tuples of them."""
    warps: int
    stages: int

    def compile(self, target: Any = None) -> Any:
        """For a `GPUTarget`, or for the current device."""
        return triton.compile(self._source(), target, {"num_warps": self.warps, "num_stages": self.stages})

    def bind(self, device: int) -> Callable[..., None]:
        """A function of the buffers that runs the kernel on that device, which must be the current one."""
        values = _map(_value, self.fixed)
        if not isinstance(self.kernel, triton.JITFunction):
            return lambda *buffers: _interpret(self.kernel[self.programs,], *buffers, *values)
        key = (device, self._source().hash(), self.warps, self.stages)
        with _lock:
            if key not in _compiled:
                _compiled[key] = self.compile()
            run = _compiled[key][self.programs, 1, 1]
        return lambda *buffers: run(*buffers, *values)

    def _source(self) -> ASTSource:
        values, attributes = {}, {}

        def declare(path: tuple[int, ...], leaf: Argument | Constant) -> str:
            if isinstance(leaf, Constant):
                values[path] = leaf.value
                return "constexpr"
            if leaf.divisor > 1:
                attributes[path] = [["tt.divisibility", leaf.divisor]]
            return leaf.type

        types = _map(declare, self.buffers + self.fixed)
        return ASTSource(
            self.kernel, dict(zip(self.kernel.arg_names, types, strict=True)), values, attributes
        )


_compiled: dict[tuple, Any] = {}
_lock = threading.Lock()
"""Neither the loading of a kernel nor Triton's interpreter can be shared between threads."""


def _interpret(run: Callable[..., None], *arguments: Any) -> None:
    # The interpreter computes in NumPy, which would warn of every Inf and NaN that the guard expects.
    with _lock, numpy.errstate(all="ignore"):
        run(*arguments)


def _value(path: tuple[int, ...], leaf: Argument | Constant) -> Any:
    # Inside a tuple no annotation tells the interpreter that a value is a constant.
    return tl.constexpr(leaf.value) if isinstance(leaf, Constant) and len(path) > 1 else leaf.value


def _map(function: Callable[[tuple[int, ...], Any], Any], tree: Any, path: tuple[int, ...] = ()) -> Any:
    """Nested tuples, named or not, with each leaf replaced by a function of its path and itself."""
    if not isinstance(tree, tuple):
        return function(path, tree)
    return getattr(tree, "_make", tuple)(_map(function, item, (*path, i)) for i, item in enumerate(tree))
