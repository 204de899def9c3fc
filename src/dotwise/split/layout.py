"""Where operands, their pieces and their statistics lie, as arguments for the kernels.

A `View` holds an operand's sizes and strides, and an `Extent` the sizes that both operands share. An operand
is read `across` if neighbours in memory belong to different rows. An operand's pieces go to its `Region` of
one matrix, the `Workspace`, in which each group's K is padded to a multiple of `GROUP_UNIT`. Each row's
statistics and flags tell the guard whether its pieces may have lost bits.

A kernel's `Constant` is compiled in, and the compiled kernels with the sizes of one shape make a pipeline.
The `imitation` is the GPU that Triton's interpreter stands in for.

`larger` is `max` for sizes that may be symbolic. An `Argument` takes a type, a value, and a number that is
known to divide it. A `Descriptor` takes the type, shape, strides and block of a tensor that TMA reads. The
argument `EPOCH` is a number that is new in each call, which a kernel stores to raise a flag.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from dotwise.hardware import toolchain
from dotwise.numerics.schemes import BF16, FP16, Scheme
from dotwise.runtime.dtypes import TRITON_TYPES
from dotwise.runtime.launch import INTERPRETED, Argument, Constant, Descriptor, pointer_to
from dotwise.runtime.pipeline import EPOCH
from dotwise.runtime.shapes import contiguous_strides, round_up
from dotwise.runtime.symbolic import larger
from dotwise.split.addressing import Extent, Region, View, Workspace
from dotwise.split.groups import GROUP_UNIT
from dotwise.split.operand import NARROW_VECTOR, VECTOR_FLOATS, Operand
from dotwise.split.statistics import FLAG_ROWS, ROW_FLAGS, RowStatistics

PITCH_UNIT = 16
"""Rows of pieces are padded to a multiple of this, so that each starts on a 32-byte memory sector."""

PIECES_BUFFER, ENDS_BUFFER = "pieces", "ends"
STATISTICS_BUFFER = ("statistics", pointer_to(torch.int32))
FLAGS_AND_EPOCH = (("flags", pointer_to(torch.int32)), (EPOCH, Argument("i32")))


class Source(NamedTuple):
    """An operand, and the buffer that holds it."""

    name: str
    operand: Operand

    @property
    def buffer(self) -> tuple[str, Argument]:
        x = self.operand
        return self.name, Argument(f"*{x.element}", divisor=16 if x.aligned else x.itemsize)


@dataclass(frozen=True)
class Layout:
    """The scratch memory of operands that share a batch and a K. Slices of K are one more batch dimension."""

    scheme: Scheme
    batch: tuple[int, ...]
    k: int
    slice_k: int
    presplit: tuple[Source, ...]
    """The operands that have pieces and statistics. They come first, so that one row offset serves for
    both."""
    streamed: tuple[Source, ...] = ()
    """The operands that a kernel splits as it reads them, which have only statistics."""
    least_bytes: int = 0
    """Spare rows make the pieces at least this large."""
    runs_of_k: bool = False
    """Whether the batch's matrices are the groups of a grouped product, each with its own run of K."""

    @cached_property
    def slices(self) -> int:
        return -(-self.k // self.slice_k)

    @cached_property
    def pitch(self) -> int:
        """The distance between two rows of pieces, in values."""
        if self.runs_of_k:
            return (self.k // GROUP_UNIT.value + self.batch[0]) * GROUP_UNIT.value
        return round_up(self.slice_k, PITCH_UNIT)

    @property
    def piece_type(self) -> torch.dtype:
        # On its own, Triton's interpreter cannot multiply bfloat16. Float32 holds the same values.
        if self.scheme.format == BF16 and (not INTERPRETED or toolchain.imitation.emulated):
            return torch.bfloat16
        return torch.float16 if self.scheme.format == FP16 else torch.float32

    def scratch(self) -> dict[str, tuple[int, torch.dtype]]:
        """Return the buffers that a pipeline must hold for this layout."""
        rows = self._rows(self.presplit + self.streamed)
        return {
            PIECES_BUFFER: (self._piece_rows * self.pitch, self.piece_type),
            STATISTICS_BUFFER[0]: (len(RowStatistics._fields) * rows, torch.int32),
            FLAGS_AND_EPOCH[0][0]: (ROW_FLAGS.value + 2 * (rows // FLAG_ROWS.value + 3), torch.int32),
        }

    def own_batch(self, source: Source) -> tuple[int, ...]:
        """Return the sizes of an operand's own batch, with the slices of K last."""
        return (*(self.batch if self.runs_of_k else source.operand.own_batch(self.batch)), self.slices)

    def region(self, source: Source) -> Region:
        """Return where an operand's rows lie among the pieces and the statistics."""
        placed, batch = self.presplit + self.streamed, self.own_batch(source)
        strides = (
            source.operand.rows * step * (size > 1)
            for size, step in zip(batch, contiguous_strides(batch), strict=True)
        )
        first = self._rows(placed[: placed.index(source)])
        return Region(Argument("i64", first), _each("i32", batch), _each("i64", tuple(strides)))

    def space(self) -> Workspace:
        """Return the rows and the pitch of the pieces, as a kernel takes them."""
        return Workspace(Argument("i64", self._rows_of_a_piece), Argument("i32", self.pitch, PITCH_UNIT))

    def extent(self) -> Extent:
        """Return the batch and the depths that both operands share, as a kernel takes them."""
        is_narrow = any(each.operand.is_narrow for each in self.presplit + self.streamed)
        divisor = divisor_of(self.k, is_narrow)
        return Extent(
            _each("i32", (*self.batch, self.slices)),
            Argument("i32", self.k, divisor),
            Argument("i32", self.slice_k, divisor),
        )

    def view(self, source: Source) -> View:
        """Return an operand's own sizes and strides, as a kernel takes them."""
        operand = source.operand
        divisor = operand.vector if operand.vectorised(self.k) else 1
        return View(
            Argument("i32", operand.rows, divisor if operand.across else 1),
            Constant(1) if operand.across else Argument("i64", operand.row_stride, divisor),
            Constant(1) if operand.k_stride == 1 else Argument("i64", operand.k_stride, divisor),
            _each("i64", (*operand.batch_strides, self.slice_k * operand.k_stride), divisor),
            Constant(operand.across),
        )

    def describe_pieces(self, rows: int, depth: int) -> Descriptor:
        """Return a descriptor that loads the pieces in blocks of this shape."""
        return Descriptor(
            TRITON_TYPES[self.piece_type], (self._piece_rows, self.pitch), (self.pitch, 1), (rows, depth)
        )

    def describe(self, source: Source, rows: int, depth: int) -> Descriptor:
        """Return the descriptor of an operand that is `describable`."""
        x, (matrices, _) = source.operand, self.own_batch(source)
        step, stride = (-1, x.k_stride) if x.across else (1, x.row_stride)
        shape, block = (x.rows, self.k)[::step], (rows, depth)[::step]
        return Descriptor(
            x.element, (matrices, *shape), (x.batch_strides[0] or stride, stride, 1), (1, *block)
        )

    @cached_property
    def _piece_rows(self) -> int:
        least = -(-self.least_bytes // (self.pitch * self.piece_type.itemsize))
        return larger(self.scheme.pieces * self._rows_of_a_piece, least)

    @property
    def _rows_of_a_piece(self) -> int:
        rows = self._rows(self.presplit)
        return rows // self.batch[0] if self.runs_of_k else rows

    def _rows(self, sources: tuple[Source, ...]) -> int:
        return sum(each.operand.rows * prod(self.own_batch(each)) for each in sources)


def group_arguments(grouped: str) -> tuple[tuple[str, Argument | Constant], Constant]:
    """Return a kernel's arguments `ends` and `GROUPED`. A plain product gets None for `ends`."""
    ends = (ENDS_BUFFER, pointer_to(torch.int32, aligned=False)) if grouped else (EPOCH, Constant(None))
    return ends, Constant(grouped)


def stride_argument(value: int) -> Argument | Constant:
    """Return a stride as a kernel's argument. One of 0 or 1 is compiled in."""
    return Constant(value) if value in (0, 1) else Argument("i64", value, divisor_of(value))


def divisor_of(count: int, is_narrow: bool = False) -> int:
    """Return how many values a thread can move at once along a run of them, which are 16-bit if
    `is_narrow`."""
    if is_narrow and count % NARROW_VECTOR == 0:
        return NARROW_VECTOR
    return 1 if count % VECTOR_FLOATS else VECTOR_FLOATS


def _each(type: str, values: tuple[int, ...], divisor: int = 1) -> tuple[Argument, ...]:
    return tuple(Argument(type, value, divisor) for value in values)
