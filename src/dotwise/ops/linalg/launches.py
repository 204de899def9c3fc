"""The launches of the kernels other than the product's.

Each job reads its inputs, and all but `Reflection` and `Inner` write one output, "x".

`Matrices` is the shape, strides and alignment of a batch. A job is a record of all that a step's launches
depend on. A kernel's `Constant` is compiled in.

`larger` is `max` for sizes that may be symbolic. An `Argument` takes a type, a value, and a number that is
known to divide it. `divisor_of` gives the number of values that a thread can move at once along a size.
"""

from typing import NamedTuple

import torch

from dotwise.ops.linalg.kernels.copy import dotwise_copy
from dotwise.ops.linalg.kernels.gram import dotwise_inner
from dotwise.ops.linalg.kernels.reflect import dotwise_reflect
from dotwise.ops.linalg.kernels.substitute import dotwise_substitute
from dotwise.ops.linalg.kernels.swap import dotwise_swap, dotwise_trace
from dotwise.ops.linalg.plan import (
    COPY_KERNEL,
    INNER_KERNEL,
    REFLECT_KERNEL,
    SUBSTITUTE_KERNEL,
    SUBSTITUTION_BLOCK,
    SWAP_KERNEL,
    SWAPS_PER_LAUNCH,
    TRACE_KERNEL,
)
from dotwise.ops.linalg.problem import Matrices
from dotwise.runtime.launch import Argument, Constant, Launch, float_buffer, pointer_to
from dotwise.runtime.pipeline import Launches
from dotwise.runtime.shapes import element_span, round_up
from dotwise.runtime.symbolic import larger
from dotwise.split.layout import divisor_of

COPY_SIDE = 64
"""The side of the tile that a program copies."""
INNER_SIDE, INNER_BLOCK = 64, 16
"""The side of a tile of inner products, and the rows that it sums at a time."""
INNER_PROGRAMS, INNER_SLICE = 8, 256
"""Inner products are cut into slices until each SM has this many programs, or a slice has this few rows."""
TRACED_ROWS, SWAPPED_COLUMNS = 128, 4
"""The rows that a program follows through the swaps, and the columns that a program then moves."""


class Copy(NamedTuple):
    """A copy of the matrices "b" into another layout. A `mirrored` one makes them symmetric."""

    b: Matrices
    x: Matrices
    mirrored: bool = False
    gathered: bool = False
    """Whether the input "order" says which row goes to each place. If not, it is any tensor."""

    def launches(self) -> Launches:
        matrices, rows, columns = self.x.shape
        programs = matrices * -(-rows // COPY_SIDE) * -(-columns // COPY_SIDE)
        buffers = (*_buffers(b=self.b, x=self.x), float_buffer("order", aligned=False))
        constants = map(Constant, (COPY_SIDE, self.mirrored, self.gathered))
        fixed = (_strides(self.b), *_layout(self.x), *constants)
        launch = Launch(COPY_KERNEL, dotwise_copy, programs, buffers, fixed, warps=8, stages=1)
        return Launches((launch,), inputs=("b", "order"), numbers=(), outputs=_memory(self.x), scratch={})


class Substitution(NamedTuple):
    """A solve with the small triangle "t" and the right-hand sides "b"."""

    t: Matrices
    x: Matrices
    """The layout of the solution, and of the right-hand sides."""
    upper: bool
    unit: bool

    def launches(self) -> Launches:
        (matrices, _, columns), unit = self.x.shape, Argument("i32", int(self.unit))
        fixed = (_strides(self.t), *_layout(self.x), unit, Constant(self.upper), Constant(SUBSTITUTION_BLOCK))
        programs = matrices * -(-columns // SUBSTITUTION_BLOCK)
        buffers = _buffers(t=self.t, b=self.x, x=self.x)
        launch = Launch(SUBSTITUTE_KERNEL, dotwise_substitute, programs, buffers, fixed, warps=4, stages=3)
        return Launches((launch,), inputs=("t", "b"), numbers=(), outputs=_memory(self.x), scratch={})


class Swap(NamedTuple):
    """The exchange of rows by LAPACK's pivots, from row `first` on, or `backwards` its undoing."""

    pivots: Matrices
    x: Matrices
    """The layout of the swapped rows, and of the rows as they were."""
    first: int
    backwards: bool

    def launches(self) -> Launches:
        matrices, _, columns = self.x.shape
        size = 2 * SWAPS_PER_LAUNCH
        moves = "moves", pointer_to(torch.int32)
        strides = tuple(Argument("i64", each) for each in self.pivots.strides)
        fixed = (strides, Argument("i32", self.first), Argument("i32", self.pivots.shape[1]), Constant(size))
        buffers = (("pivots", pointer_to(torch.int32, aligned=False)), moves)
        programs = matrices * size // TRACED_ROWS
        trace = Launch(
            TRACE_KERNEL, dotwise_trace, programs, buffers, (*fixed, Constant(TRACED_ROWS)), warps=4, stages=1
        )
        backwards = Argument("i32", int(self.backwards))
        rest = (*_layout(self.x), backwards, Constant(size), Constant(SWAPPED_COLUMNS))
        programs = matrices * -(-columns // SWAPPED_COLUMNS)
        swap = Launch(
            SWAP_KERNEL,
            dotwise_swap,
            programs,
            (*_buffers(b=self.x, x=self.x), moves),
            rest,
            warps=8,
            stages=1,
        )
        scratch = {"moves": (2 * matrices * size, torch.int32)}
        return Launches(
            (trace, swap), inputs=("pivots", "b"), numbers=(), outputs=_memory(self.x), scratch=scratch
        )


class Reflection(NamedTuple):
    """A panel's factorisation in float64. It writes R over "a", and has the outputs "v" and "t" too."""

    a: Matrices
    v: Matrices
    tile: tuple[int, int]
    """The rows and columns that a program holds."""

    def launches(self) -> Launches:
        (matrices, rows, columns), pointer = self.a.shape, pointer_to(torch.float64, aligned=False)
        strides = (
            (Argument("i64", x.strides[0]), Constant(1), Argument("i64", x.strides[2])) for x in self[:2]
        )
        fixed = (*strides, Argument("i32", rows), Argument("i32", columns), *map(Constant, self.tile))
        buffers, warps = tuple((name, pointer) for name in "arvt"), self.tile[0] * self.tile[1] // 1024
        launch = Launch(
            REFLECT_KERNEL, dotwise_reflect, matrices, buffers, fixed, warps=max(warps, 1), stages=1
        )
        lengths = {
            "r": element_span(*self.a[:2]),
            "v": element_span(*self.v[:2]),
            "t": matrices * self.tile[1] * self.tile[1],
        }
        outputs: dict = {name: ((length,), torch.float64) for name, length in lengths.items()}
        return Launches((launch,), inputs=("a",), numbers=(), outputs=outputs, scratch={})


class Inner(NamedTuple):
    """The product a.T @ b in float64, in slices of the rows. Its output, "sums", has a matrix for each."""

    a: Matrices
    b: Matrices
    is_gram: bool
    sms: int

    def launches(self) -> Launches:
        (matrices, rows, height), width = self.a.shape, self.b.shape[2]
        down, across = -(-height // INNER_SIDE), -(-width // INNER_SIDE)
        tiles = matrices * (down * (down + 1) // 2 if self.is_gram else down * across)
        depth = round_up(
            larger(-(-rows // larger(INNER_PROGRAMS * self.sms // tiles, 1)), INNER_SLICE), INNER_BLOCK
        )
        sizes = (Argument("i32", each, divisor_of(each)) for each in (rows, height, width))
        options = Argument("i32", depth, INNER_BLOCK), Argument("i32", int(self.is_gram))
        fixed = (
            _strides(self.a),
            _strides(self.b),
            *sizes,
            *options,
            Constant(INNER_SIDE),
            Constant(INNER_BLOCK),
        )
        buffers = *_buffers(a=self.a, b=self.b), ("sums", pointer_to(torch.float64))
        slices = -(-rows // depth)
        launch = Launch(
            INNER_KERNEL,
            dotwise_inner,
            matrices * slices * (down + 1) * across,
            buffers,
            fixed,
            warps=4,
            stages=3,
        )
        outputs: dict = {"sums": ((matrices, slices, height + 1, width), torch.float64)}
        return Launches((launch,), inputs=("a", "b"), numbers=(), outputs=outputs, scratch={})


def _buffers(**named: Matrices) -> tuple[tuple[str, Argument], ...]:
    return tuple(float_buffer(name, x.aligned) for name, x in named.items())


def _strides(x: Matrices) -> tuple:
    """Return a batch's strides as a kernel's arguments. A stride of 1 is compiled in."""
    matrix, *inner = (Argument("i64", each, divisor_of(each)) for each in x.strides)
    return matrix, *(Constant(1) if each.value == 1 else each for each in inner)


def _layout(x: Matrices) -> tuple:
    """Return a batch's strides, rows and columns as a kernel's arguments."""
    return _strides(x), *(Argument("i32", each, divisor_of(each)) for each in x.shape[1:])


def _memory(x: Matrices) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Describe the memory that x spans, from its first element to its last."""
    return {"x": ((element_span(x.shape, x.strides),), torch.float32)}
