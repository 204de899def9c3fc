"""Compile a kernel for exactly the hints that it is given, and launch it cheaply.

Triton's own launcher inspects every argument at every call and compiles again when a size becomes 1 or a
multiple of 16. Here each argument says what the compiler may assume, so sizes are never compiled in, and
the ahead-of-time tests build the very kernels that run.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from dotwise.hardware import devices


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
class Descriptor:
    """A buffer that the kernel reads in blocks."""

    element: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: Any = None
    """Of a block in shared memory, for a kernel in Gluon."""
    divisor: int = 1

    @property
    def type(self) -> str:
        return f"tensordesc<{self.element}{list(self.block)}{f',{self.layout!r}' if self.layout else ''}>"

    def describe(self, buffer: torch.Tensor) -> TensorDescriptor:
        return _Unchecked(buffer, list(self.shape), list(self.strides), list(self.block))


class _Unchecked(TensorDescriptor):
    def __post_init__(self) -> None:
        """Valid by construction, and checking that takes as long as a launch."""


Leaf = Argument | Constant | Descriptor


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    buffers: tuple[Leaf, ...]
    """The leading arguments, which each call supplies."""
    fixed: tuple
    """The rest: `Argument`s, `Constant`s and tuples of them."""
    warps: int
    stages: int
    resident: int | None = None
    """For a kernel whose programs loop over the work, the most of them for each processor."""
    early: bool = False
    """Whether it may start while the kernel before it ends, and waits for that itself."""
    registers: int | None = None

    def compile(self, target: Any = None) -> Any:
        """For a `GPUTarget`, or for the current device."""
        options = {"num_warps": self.warps, "num_stages": self.stages}
        options |= {"launch_pdl": True} if self.early else {}
        return triton.compile(
            self._source(), target, options | ({"maxnreg": self.registers} if self.registers else {})
        )

    def grid(self, device: int) -> int:
        if self.resident is None:
            return self.programs
        processors = devices.describe_gpu(torch.device("cuda", device)).processors if device >= 0 else 1
        return min(self.programs, self.resident * processors)

    def load(self, device: int) -> Any:
        """The compiled kernel on that device, which must be the current one."""
        key = (device, self._source().hash(), self.warps, self.stages, self.registers)
        with _lock:
            if key not in _compiled:
                _compiled[key] = self.compile()
            _compiled[key]._init_handles()
            return _compiled[key]

    def bind(self, device: int) -> Callable[..., None]:
        """A function of the buffers that runs the kernel through Triton's launcher, or in its interpreter."""
        values, grid = _map(_value, self.fixed), (self.grid(device), 1, 1)
        if isinstance(self.kernel, triton.JITFunction):
            run = self.load(device)[grid]
        else:
            run = partial(_interpret, self.kernel[grid])

        def launch(*buffers: Any) -> None:
            pairs = zip(self.buffers, buffers, strict=True)
            run(*(kind.describe(x) if isinstance(kind, Descriptor) else x for kind, x in pairs), *values)

        return launch

    def _source(self) -> ASTSource:
        values, attributes = {}, {}

        def declare(path: tuple[int, ...], leaf: Leaf) -> str:
            if isinstance(leaf, Constant):
                values[path] = leaf.value
                return "constexpr"
            if leaf.divisor > 1:
                attributes[path] = [["tt.divisibility", leaf.divisor]]
            return leaf.type

        types = dict(zip(self.kernel.arg_names, _map(declare, self.buffers + self.fixed), strict=True))
        if self.kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource

            return GluonASTSource(self.kernel, types, values, attributes)
        return ASTSource(self.kernel, types, values, attributes)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        yield from (leaf for item in tree for leaf in leaves(item))
    else:
        yield tree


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
