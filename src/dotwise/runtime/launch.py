"""Compile a kernel for exactly the hints that it is given, and launch it cheaply.

Triton's own launcher inspects every argument at every call and compiles again when a size becomes 1 or a
multiple of 16. Here each argument says what the compiler may assume, so sizes are never compiled in, and the
ahead-of-time tests build the very kernels that run. A pipeline is a plan's compiled kernels with the sizes of
one shape.

`smaller` is `min` for sizes that may be symbolic.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from dotwise.hardware import devices
from dotwise.language import tl_dot
from dotwise.runtime.dtypes import TRITON_TYPES
from dotwise.runtime.fallback import as_kernel_error
from dotwise.runtime.shapes import element_span
from dotwise.runtime.source import FrontEnd, Source
from dotwise.runtime.symbolic import smaller

INTERPRETED = not isinstance(tl_dot, triton.JITFunction)
"""Whether the kernels were made for Triton's interpreter."""


@dataclass(frozen=True)
class Argument:
    """A run-time argument of a kernel. A buffer's argument has no value until the call."""

    type: str
    value: float | None = None
    divisor: int = 1
    """A number that the compiler may assume to divide the value, or a buffer's address."""


@dataclass(frozen=True)
class Constant:
    """An argument that is compiled in. Triton 3.6 loses one that is nested more than one tuple deep."""

    value: Any


@dataclass(frozen=True)
class Descriptor:
    """A buffer that the kernel reads in blocks through a tensor descriptor, which is TMA on Hopper."""

    element: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: Any = None
    """A block's layout in shared memory, for a kernel in Gluon."""
    divisor: int = 1

    @property
    def type(self) -> str:
        return f"tensordesc<{self.element}{list(self.block)}{f',{self.layout!r}' if self.layout else ''}>"

    @property
    def span(self) -> int:
        """The bytes from its first element to its last."""
        return element_span(self.shape, self.strides) * (4 if self.element == "fp32" else 2)


class _Unchecked(TensorDescriptor):
    """A TMA descriptor that is made without Triton's checks."""

    def __post_init__(self) -> None:
        """Skip Triton's checks, which take as long as a launch. Our descriptors are valid by construction."""


Leaf = Argument | Constant | Descriptor


@dataclass(frozen=True)
class Launch:
    """One kernel with all of its arguments except the addresses of its buffers."""

    name: str
    """The kernel's name in routes and warnings."""
    kernel: Any
    programs: int
    buffers: tuple[tuple[str, Leaf], ...]
    """The leading arguments, which each call supplies: a name in the pipeline, and what the kernel takes."""
    fixed: tuple
    """The other arguments, each an `Argument`, a `Constant` or a tuple of those."""
    warps: int
    stages: int
    programs_per_sm: int | None = None
    """For a persistent kernel, the most programs to launch for each SM."""
    pdl: bool = False
    """Whether it uses programmatic dependent launch: it may start early, and waits for the kernel before it
    itself."""
    registers: int | None = None
    """The most registers for each thread, or None to leave that to the compiler."""
    group: Any = None
    """A named tuple, if the kernel takes the first of its buffers as one of those."""

    @cached_property
    def kinds(self) -> tuple[Leaf, ...]:
        return tuple(kind for _, kind in self.buffers)

    @cached_property
    def binary_key(self) -> tuple:
        """A key that is the same for two launches if, and only if, they compile to the same code."""
        return self.kernel.fn, repr((self._signature, self._options))

    @property
    def source(self) -> Source:
        return Source(self.kernel, self._signature, self._options)

    @property
    def sizes(self) -> tuple:
        """The values that are not compiled in: each descriptor's shape and strides, and then `fixed`'s."""
        described = (
            x for each in self.kinds if isinstance(each, Descriptor) for x in each.shape + each.strides
        )
        return (*described, *(each.value for each in leaves(self.fixed) if isinstance(each, Argument)))

    def compile(self, target: Any = None, front_end: FrontEnd = nullcontext) -> Any:
        """Compile for a `GPUTarget`, or for the current device."""
        source = self.source
        with as_kernel_error(self.name):
            return source.compile(target, front_end)

    def grid(self, device: int) -> int:
        """Return the number of programs to launch on that device."""
        if self.programs_per_sm is None:
            return self.programs
        sms = devices.describe_gpu(torch.device("cuda", device)).sms if device >= 0 else 1
        return smaller(self.programs, self.programs_per_sm * sms)

    def bind(self, loaded: Any, programs: int, sizes: Iterator[Any]) -> Callable[[tuple], None]:
        """Return a function of the buffers that runs the `loaded` kernel by Triton, or interprets it.

        It takes as many of these `sizes` as it has of its own, and uses them in their place.
        """
        takes, grid = [_taking(each, sizes) for each in self.kinds], (programs, 1, 1)
        values = _map(partial(_value, sizes), self.fixed)
        run = partial(_interpret, self.kernel[grid]) if INTERPRETED else loaded[grid]
        return lambda buffers: run(
            *self._grouped(tuple(take(x) for take, x in zip(takes, buffers, strict=True))), *values
        )

    def _grouped(self, buffers: tuple) -> tuple:
        if self.group is None:
            return buffers
        count = len(self.group._fields)
        return self.group(*buffers[:count]), *buffers[count:]

    @cached_property
    def _options(self) -> dict[str, Any]:
        # Fusing a product and a sum changes their bits, and Triton's default for that is not stable.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        options |= {"launch_pdl": True} if self.pdl else {}
        return options | ({"maxnreg": self.registers} if self.registers else {})

    @cached_property
    def _signature(self) -> tuple[dict, dict, dict]:
        """Each parameter's type, the constants' values, and what divides the others."""
        values, attributes = {}, {}

        def declare(path: tuple[int, ...], leaf: Leaf) -> str:
            if isinstance(leaf, Constant):
                values[path] = leaf.value
                return "constexpr"
            if leaf.divisor > 1:
                attributes[path] = [["tt.divisibility", leaf.divisor]]
            return leaf.type

        declared = _map(declare, self._grouped(self.kinds) + self.fixed)
        types = dict(zip(self.kernel.arg_names, declared, strict=True))
        return types, values, attributes


def pointer_to(dtype: torch.dtype, aligned: bool = True) -> Argument:
    return Argument(f"*{TRITON_TYPES[dtype]}", divisor=16 if aligned else dtype.itemsize)


def float_buffer(name: str, aligned: bool = True) -> tuple[str, Argument]:
    """Return the entry of `Launch.buffers` for the float32 buffer of that name."""
    return name, pointer_to(torch.float32, aligned)


def int_arguments(*values: int) -> tuple[Argument, ...]:
    """Return 32-bit arguments with these values. A bool becomes 0 or 1."""
    return tuple(Argument("i32", +each) for each in values)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield all that nested tuples hold."""
    if isinstance(tree, tuple):
        yield from (leaf for item in tree for leaf in leaves(item))
    else:
        yield tree


_lock = threading.Lock()
"""Triton's interpreter cannot be shared between threads."""


def _interpret(run: Callable[..., None], *arguments: Any) -> None:
    # The interpreter computes in NumPy, which would warn of every Inf and NaN that the guard expects.
    with _lock, numpy.errstate(all="ignore"):
        run(*arguments)


def _taking(kind: Leaf, sizes: Iterator[Any]) -> Callable[[Any], Any]:
    """Return the function that turns a buffer into what the kernel takes."""
    if isinstance(kind, Descriptor):
        shape, strides = (list(islice(sizes, len(kind.shape))) for _ in range(2))
        return lambda buffer: _Unchecked(buffer, shape, strides, list(kind.block))
    return (lambda _: kind.value) if isinstance(kind, Constant) else (lambda buffer: buffer)


def _value(sizes: Iterator[Any], path: tuple[int, ...], leaf: Argument | Constant) -> Any:
    if isinstance(leaf, Argument):
        return next(sizes)
    # Inside a tuple no annotation tells the interpreter that a value is a constant.
    return tl.constexpr(leaf.value) if len(path) > 1 else leaf.value


def _map(function: Callable[[tuple[int, ...], Any], Any], tree: Any, path: tuple[int, ...] = ()) -> Any:
    """Return nested tuples, named or not, with each leaf replaced by a function of its path and itself."""
    if not isinstance(tree, tuple):
        return function(path, tree)
    return getattr(tree, "_make", tuple)(_map(function, item, (*path, i)) for i, item in enumerate(tree))
