"""Turn a plan into launches: what each kernel is told, and how much memory lies between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
from triton import JITFunction

from dotwise.gemm.kernels.addressing import Extent, Output, Shelf, View, Workspace
from dotwise.gemm.kernels.fma import dotwise_fma
from dotwise.gemm.kernels.gather import dotwise_gather
from dotwise.gemm.kernels.guard import dotwise_guard
from dotwise.gemm.kernels.presplit import dotwise_presplit
from dotwise.gemm.kernels.reduce import dotwise_reduce
from dotwise.gemm.kernels.split import dotwise_split
from dotwise.gemm.kernels.streamed import dotwise_streamed
from dotwise.gemm.launch import Argument, Constant, Descriptor, Launch
from dotwise.gemm.plan import Plan, Tile, split_block
from dotwise.gemm.problem import VECTOR, Epilogue, Problem

PITCH_UNIT = 16
"""Rows of pieces are padded to a multiple of this, so that each starts on a 32-byte memory sector."""

SPLIT_WARPS = 8
GUARD_STAGES = 3
GATHER_SIDE = 64
REDUCE_BLOCK = 2048

_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}
_NOTES_AND_ALARMS = (Argument("*i32", divisor=16), Argument("*i32", divisor=16), Argument("i32"))
_PRODUCTS = {"presplit": dotwise_presplit, "streamed": dotwise_streamed, "fma": dotwise_fma}

# A kernel's key in Triton's cache depends on which others were hashed before it, so the order is fixed here.
for _kernel in (dotwise_split, *_PRODUCTS.values(), dotwise_guard, dotwise_reduce):
    getattr(_kernel, "cache_key", None)


@dataclass(frozen=True)
class Schedule:
    gathers: dict[int, Launch]
    """For A, which is 0, and B."""
    split: Launch | None
    product: Launch
    specialised: Callable[[], Launch] | None
    """Makes what may stand in for the product. That imports Gluon, which may fail."""
    guard: Launch | None
    reduce: Launch | None
    presplit: tuple[int, ...]
    """The operands of the product kernel that the split pass cuts, in the order that it takes them."""
    pieces: int
    """How many values they come to."""
    noted_rows: int
    slices: int


def schedule(
    problem: Problem,
    plan: Plan,
    piece_type: torch.dtype,
    out_type: torch.dtype,
    epilogue: Epilogue,
    aligned: tuple[bool, bool],
) -> Schedule:
    """`aligned` says whether A and B start on a multiple of 16 bytes."""
    gathers = {side: _gather(problem, side, aligned[side]) for side in plan.gathered}
    aligned = (aligned[0] or 0 in gathers, aligned[1] or 1 in gathers)
    shape = _Shape(problem.gathered(plan.gathered), plan, aligned, piece_type)
    # Programs that read across rows are few and long, so they start first.
    order = tuple(sorted(plan.presplit, key=lambda side: not shape.operands[side].across))
    stored = (out_type, epilogue) if shape.slices == 1 else (torch.float32, Epilogue())
    return Schedule(
        gathers,
        _split(shape, plan, order) if order else None,
        _product(shape, plan, *stored),
        partial(_specialised, shape, plan, *stored) if plan.specialised and shape.descriptors else None,
        _guard(shape, plan, *stored) if plan.guard_apart else None,
        _reduce(shape, out_type, epilogue) if shape.slices > 1 else None,
        order,
        plan.scheme.pieces * shape.split_rows * shape.pitch,
        shape.noted_rows,
        shape.slices,
    )


class _Shape:
    """A problem as the kernels see it: operands in the plan's order, slices of K as one more batch."""

    def __init__(
        self, problem: Problem, plan: Plan, aligned: tuple[bool, bool], piece_type: torch.dtype
    ) -> None:
        self.aligned = aligned[::-1] if plan.swapped else aligned
        self.problem, self.plan, self.piece_type = problem, plan, piece_type
        self.operands = plan.operands(problem)
        self.slice_k = plan.slice_k(problem.k)
        self.slices = -(-problem.k // self.slice_k)
        self.pitch = -(-self.slice_k // PITCH_UNIT) * PITCH_UNIT
        self.shelves: dict[int, Shelf] = {}
        self.noted_rows = self.split_rows = 0
        # Every operand has notes. Those that have pieces too come first, so that one row number serves both.
        for side in (1,) if plan.mirrored else (1, 0):
            self._shelve(side)
            if side in plan.presplit:
                self.split_rows = self.noted_rows
        # A descriptor's coordinates have 32 bits.
        self.descriptors = plan.descriptors and self.split_rows * plan.scheme.pieces < 2**31

    def _shelve(self, side: int) -> None:
        batch, rows = self.own_batch(side), self.operands[side].rows
        strides = tuple(rows * prod(batch[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(batch))
        self.shelves[side] = Shelf(
            Argument("i64", self.noted_rows), _each("i32", batch), _each("i64", strides)
        )
        self.noted_rows += rows * prod(batch)

    def both_shelves(self) -> tuple[Shelf, Shelf]:
        return self.shelves[int(self.plan.mirrored)], self.shelves[1]

    def tiles(self, tile: Tile) -> int:
        return self.plan.tiles(self.problem, tile) * self.slices

    def descriptor(self, rows: int, depth: int) -> Descriptor:
        shape = (self.plan.scheme.pieces * self.split_rows, self.pitch)
        return Descriptor(_TYPES[self.piece_type], shape, (rows, depth))

    def pointer(self, side: int) -> Argument:
        return _pointer(torch.float32, self.aligned[side])

    def space(self) -> Workspace:
        return Workspace(Argument("i64", self.split_rows), Argument("i32", self.pitch, PITCH_UNIT))

    def own_batch(self, side: int) -> tuple[int, ...]:
        return (*self.problem.own_batch(self.operands[side]), self.slices)

    def extent(self) -> Extent:
        divisor = _vector(self.problem.k)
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
        divisor = 8 if n % 8 == 0 else _vector(n)
        sizes = [Argument("i32", m), Argument("i32", n, divisor)]
        strides = [Argument("i64", n, divisor), Constant(1)]
        step = -1 if self.plan.swapped else 1
        matrix, *inner = epilogue.bias_strides or (0, 0, 0)
        down, across = inner[::step]
        axis = -1 if epilogue.bias_strides is None else 2 if down and across else int(not down)
        bias = [Constant(axis), *map(_stride, (down, across, matrix))]
        return Output._make(
            [
                *sizes[::step],
                *strides[::step],
                Argument("i64", m * n, divisor),
                *bias,
                Constant(self.plan.mirrored),
            ]
        )


def _gather(problem: Problem, side: int, aligned: bool) -> Launch:
    x, count, k = (problem.a, problem.b)[side], problem.matrices, problem.k
    sizes = (Argument("i32", count, _vector(count)), Argument("i32", x.rows), Argument("i32", k, _vector(k)))
    strides = (Argument("i64", stride, _vector(stride)) for stride in (x.row_stride, x.k_stride))
    programs = x.rows * -(-count // GATHER_SIDE) * -(-k // GATHER_SIDE)
    buffers = (_pointer(torch.float32, aligned), _pointer(torch.float32))
    return Launch(dotwise_gather, programs, buffers, (*sizes, *strides, Constant(GATHER_SIDE)), 4, 1)


def _split(shape: _Shape, plan: Plan, order: tuple[int, ...]) -> Launch:
    blocks = {side: split_block(shape.operands[side], shape.slice_k) for side in order}
    programs = [
        prod(shape.own_batch(side)) * -(-shape.operands[side].rows // blocks[side].rows) for side in order
    ]
    x, y = order[0], order[-1]
    buffers = (shape.pointer(x), shape.pointer(y), _pointer(shape.piece_type), *_NOTES_AND_ALARMS)
    layout = (
        shape.view(x),
        shape.view(y),
        tuple(shape.shelves[side] for side in order),
        shape.extent(),
        shape.space(),
    )
    fixed = (*layout, Argument("i32", programs[0]), *map(Constant, (plan.scheme, blocks[x], blocks[y])))
    return Launch(dotwise_split, sum(programs), buffers, fixed, SPLIT_WARPS, stages=1)


def _product(shape: _Shape, plan: Plan, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    tile, views, out = plan.tile, (shape.view(0), shape.view(1)), shape.output(epilogue)
    buffers: tuple = (shape.pointer(0), shape.pointer(1), _pointer(out_type), *_epilogue(epilogue))
    sizes = tuple(map(Constant, (tile.rows, tile.columns, tile.depth)))
    fixed: tuple
    if plan.family == "fma":
        fixed = (*views, shape.extent(), out, *sizes)
    else:
        pieces = (
            shape.descriptor(tile.columns, tile.depth) if shape.descriptors else _pointer(shape.piece_type)
        )
        buffers += (pieces, _pointer(torch.int32))
        layout = (*views, shape.both_shelves(), shape.extent(), shape.space(), out)
        constants = (Constant(plan.scheme), *sizes, Constant(shape.descriptors))
        if plan.family == "presplit":
            fixed = (*layout, Argument("fp32", 1.0), *constants, Constant(not plan.guard_apart))
        else:
            fixed = (*layout, *constants)
    return Launch(_PRODUCTS[plan.family], shape.tiles(tile), buffers, fixed, tile.warps, tile.stages)


def _specialised(shape: _Shape, plan: Plan, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    from dotwise.gemm.kernels import specialised

    tile = plan.specialised
    assert tile is not None
    layout = specialised.shared_layout(tile)
    pieces = (
        replace(shape.descriptor(side, tile.depth), layout=layout) for side in (tile.rows, tile.columns)
    )
    buffers = (_pointer(out_type), *_epilogue(epilogue), *pieces, _pointer(torch.int32))
    sizes = (shape.both_shelves(), shape.extent(), shape.space(), shape.output(epilogue))
    constants = map(Constant, (plan.scheme, tile.rows, tile.columns, tile.depth, tile.stages))
    fixed = (*sizes, Argument("i32", shape.tiles(tile)), *constants)
    launch = Launch(specialised.dotwise_specialised, shape.tiles(tile), buffers, fixed, tile.warps, 1)
    return replace(launch, resident=1, early=True, registers=specialised.REGISTERS)


def _guard(shape: _Shape, plan: Plan, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    tiles, early = (
        shape.tiles(plan.tile),
        plan.specialised is not None and isinstance(dotwise_guard, JITFunction),
    )
    buffers = (
        shape.pointer(0),
        shape.pointer(1),
        _pointer(out_type),
        *_epilogue(epilogue),
        *_NOTES_AND_ALARMS,
    )
    layout = (shape.view(0), shape.view(1), shape.both_shelves(), shape.extent(), shape.output(epilogue))
    fixed = (*layout, Argument("i32", tiles), *map(Constant, (plan.scheme, plan.tile.rows, early)))
    return Launch(
        dotwise_guard, tiles, buffers, fixed, plan.tile.warps, GUARD_STAGES, resident=1, early=early
    )


def _reduce(shape: _Shape, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    n = shape.problem.b.rows
    size = shape.problem.a.rows * n
    sizes = (Argument("i32", shape.slices), Argument("i64", size, _vector(n)), Argument("i32", n))
    strides, bias = tuple(map(_stride, epilogue.bias_strides or (0, 0, 0))), epilogue.bias_strides is not None
    # Many slices mean a small result, which must still make programs enough.
    slices = 4 if shape.slices <= 16 else 32
    fixed = (*sizes, strides, *map(Constant, (bias, slices, REDUCE_BLOCK // slices)))
    programs = shape.problem.matrices * -(-size // (REDUCE_BLOCK // slices))
    buffers = (_pointer(torch.float32), _pointer(out_type), *_epilogue(epilogue))
    return Launch(dotwise_reduce, programs, buffers, fixed, 4, 1)


def _epilogue(epilogue: Epilogue) -> tuple[Argument | Constant, ...]:
    """The bias, alpha and beta."""
    factor = Argument("fp32") if epilogue.scaled else Constant(1.0)
    return _pointer(torch.float32, epilogue.bias_aligned), factor, factor


def _stride(value: int) -> Argument | Constant:
    return Constant(value) if value in (0, 1) else Argument("i64", value, _vector(value))


def _vector(count: int) -> int:
    return 1 if count % VECTOR else VECTOR


def _each(type: str, values: tuple[int, ...], divisor: int = 1) -> tuple[Argument, ...]:
    return tuple(Argument(type, value, divisor) for value in values)


def _pointer(dtype: torch.dtype, aligned: bool = True) -> Argument:
    return Argument(f"*{_TYPES[dtype]}", divisor=16 if aligned else dtype.itemsize)
