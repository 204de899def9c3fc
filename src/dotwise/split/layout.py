"""A problem as the kernels see it, and the arguments that tell them of it."""

from math import prod

import torch

from dotwise.ops.gemm.plan import Plan, Tile
from dotwise.ops.gemm.problem import VECTOR, Epilogue, Problem, contiguous_strides
from dotwise.runtime.driver import LEAST_DESCRIBED
from dotwise.runtime.launch import Argument, Constant, Descriptor
from dotwise.split.addressing import Extent, Region, View, Workspace
from dotwise.split.output import Output

PITCH_UNIT = 16
"""Rows of pieces are padded to a multiple of this, so that each starts on a 32-byte memory sector."""

_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}


class Shape:
    """Operands come in the plan's order, and slices of K are one more batch."""

    def __init__(
        self, problem: Problem, plan: Plan, aligned: tuple[bool, bool], piece_type: torch.dtype
    ) -> None:
        self.aligned = aligned[::-1] if plan.swapped else aligned
        self.problem, self.plan, self.piece_type = problem, plan, piece_type
        self.operands = plan.operands(problem)
        self.slice_k = plan.slice_k(problem.k)
        self.slices = -(-problem.k // self.slice_k)
        self.pitch = -(-self.slice_k // PITCH_UNIT) * PITCH_UNIT
        self.regions: dict[int, Region] = {}
        self.recorded_rows = self.split_rows = 0
        # Every operand has statistics. Those with pieces too come first, so one row number serves both.
        for side in (1,) if plan.mirrored else (1, 0):
            self._place(side)
            if side in plan.presplit:
                self.split_rows = self.recorded_rows
        self.piece_rows = plan.scheme.pieces * self.split_rows
        if plan.fused and plan.presplit:
            # Its B is often tiny. Spare rows make the descriptor one that can be launched directly.
            self.piece_rows = max(self.piece_rows, -(-LEAST_DESCRIBED // (self.pitch * piece_type.itemsize)))
        # A descriptor's coordinates have 32 bits.
        self.descriptors = plan.descriptors and self.piece_rows < 2**31
        if plan.fused:
            self.descriptors &= all(
                self.aligned[side] and problem.describable(self.operands[side])
                for side in range(1 + plan.both)
            )

    def _place(self, side: int) -> None:
        batch, rows = self.own_batch(side), self.operands[side].rows
        strides = tuple(
            rows * step * (size > 1) for size, step in zip(batch, contiguous_strides(batch), strict=True)
        )
        self.regions[side] = Region(
            Argument("i64", self.recorded_rows), _each("i32", batch), _each("i64", strides)
        )
        self.recorded_rows += rows * prod(batch)

    def both_regions(self) -> tuple[Region, Region]:
        return self.regions[int(self.plan.mirrored)], self.regions[1]

    def tiles(self, tile: Tile) -> int:
        return self.plan.tiles(self.problem, tile) * self.slices

    def descriptor(self, rows: int, depth: int) -> Descriptor:
        """Of the pieces."""
        return Descriptor(
            _TYPES[self.piece_type], (self.piece_rows, self.pitch), (self.pitch, 1), (rows, depth)
        )

    def operand_descriptor(self, side: int, rows: int, depth: int) -> Descriptor:
        x, (matrices, _) = self.operands[side], self.own_batch(side)
        step, stride = (-1, x.k_stride) if x.across else (1, x.row_stride)
        shape, block = (x.rows, self.problem.k)[::step], (rows, depth)[::step]
        return Descriptor("fp32", (matrices, *shape), (x.batch_strides[0] or stride, stride, 1), (1, *block))

    def pointer(self, side: int) -> Argument:
        return pointer_to(torch.float32, self.aligned[side])

    def space(self) -> Workspace:
        return Workspace(Argument("i64", self.split_rows), Argument("i32", self.pitch, PITCH_UNIT))

    def own_batch(self, side: int) -> tuple[int, ...]:
        return (*self.problem.own_batch(self.operands[side]), self.slices)

    def extent(self) -> Extent:
        divisor = divisor_of(self.problem.k)
        return Extent(
            _each("i32", (*self.problem.batch, self.slices)),
            Argument("i32", self.problem.k, divisor),
            Argument("i32", self.slice_k, divisor),
        )

    def view(self, side: int) -> View:
        operand = self.operands[side]
        divisor = VECTOR if self.problem.vectorised(operand) else 1
        along = not operand.across and operand.k_stride == 1
        return View(
            Argument("i32", operand.rows, divisor if operand.across else 1),
            Constant(1) if operand.across else Argument("i64", operand.row_stride, divisor),
            Constant(1) if along else Argument("i64", operand.k_stride, divisor),
            _each("i64", (*operand.batch_strides, self.slice_k * operand.k_stride), divisor),
            Constant(operand.across),
        )

    def output(self, epilogue: Epilogue) -> Output:
        m, n = self.problem.a.rows, self.problem.b.rows
        divisor = 8 if n % 8 == 0 else divisor_of(n)
        sizes = [Argument("i32", m), Argument("i32", n, divisor)]
        strides = [Argument("i64", n, divisor), Constant(1)]
        step = -1 if self.plan.swapped else 1
        matrix, *inner = epilogue.bias_strides or (0, 0, 0)
        down, across = inner[::step]
        axis = -1 if epilogue.bias_strides is None else 2 if down and across else int(not down)
        bias = [Constant(axis), *map(stride_argument, (down, across, matrix))]
        return Output._make(
            [
                *sizes[::step],
                *strides[::step],
                Argument("i64", m * n, divisor),
                *bias,
                Constant(self.plan.mirrored),
            ]
        )


def stride_argument(value: int) -> Argument | Constant:
    return Constant(value) if value in (0, 1) else Argument("i64", value, divisor_of(value))


def divisor_of(count: int) -> int:
    return 1 if count % VECTOR else VECTOR


def _each(type: str, values: tuple[int, ...], divisor: int = 1) -> tuple[Argument, ...]:
    return tuple(Argument(type, value, divisor) for value in values)


def pointer_to(dtype: torch.dtype, aligned: bool = True) -> Argument:
    return Argument(f"*{_TYPES[dtype]}", divisor=16 if aligned else dtype.itemsize)
