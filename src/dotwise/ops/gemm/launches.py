"""Turn a plan into launches: what each kernel is told, and how much memory lies between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod

import torch
from triton import JITFunction

from dotwise.ops.gemm.kernels.fma import dotwise_fma
from dotwise.ops.gemm.kernels.guard import dotwise_guard
from dotwise.ops.gemm.kernels.presplit import dotwise_presplit
from dotwise.ops.gemm.kernels.reduce import dotwise_reduce
from dotwise.ops.gemm.kernels.streamed import dotwise_streamed
from dotwise.ops.gemm.plan import Plan, split_block
from dotwise.ops.gemm.problem import Epilogue, Problem
from dotwise.runtime.launch import Argument, Constant, Descriptor, Launch
from dotwise.split.gather import dotwise_gather
from dotwise.split.kernel import dotwise_split
from dotwise.split.layout import Shape, divisor_of, pointer_to, stride_argument

SPLIT_WARPS = 8
GUARD_STAGES = 3
GATHER_SIDE = 64
REDUCE_BLOCKS = {16: (4, 512), 64: (32, 64), inf: (128, 32)}
"""Slices and elements at a time, for up to so many slices. A small result must still make programs enough."""

_STATISTICS_AND_FLAGS = (Argument("*i32", divisor=16), Argument("*i32", divisor=16), Argument("i32"))
_PRODUCTS = {"presplit": dotwise_presplit, "streamed": dotwise_streamed, "fma": dotwise_fma}

# A kernel's key in Triton's cache depends on which others were hashed before it, so the order is fixed here.
for _kernel in (dotwise_split, *_PRODUCTS.values(), dotwise_guard, dotwise_reduce):
    getattr(_kernel, "cache_key", None)


@dataclass(frozen=True)
class Schedule:
    gathers: dict[int, Launch]
    """For A, which is 0, and B."""
    split: Launch | None
    product: Launch | None
    """None for a fused plan, which has no plain kernel."""
    specialised: Callable[[], Launch] | None
    """Makes what may stand in for the product. That imports Gluon, which may fail."""
    guard: Launch | None
    reduce: Launch | None
    presplit: tuple[int, ...]
    """The operands of the product kernel that the split pass cuts, in the order that it takes them."""
    pieces: int
    """How many values they come to."""
    recorded_rows: int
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
    shape = Shape(problem.gathered(plan.gathered), plan, aligned, piece_type)
    # Programs that read across rows are few and long, so they start first.
    order = tuple(sorted(plan.presplit, key=lambda side: not shape.operands[side].across))
    stored = (out_type, epilogue) if shape.slices == 1 else (torch.float32, Epilogue())
    specialised = partial(_fused if plan.fused else _specialised, shape, plan, *stored)
    return Schedule(
        gathers,
        _split(shape, plan, order) if order else None,
        None if plan.fused else _product(shape, plan, *stored),
        specialised if plan.specialised and shape.descriptors else None,
        _guard(shape, plan, *stored) if plan.guard_apart else None,
        _reduce(shape, out_type, epilogue) if shape.slices > 1 else None,
        order,
        shape.piece_rows * shape.pitch,
        shape.recorded_rows,
        shape.slices,
    )


def _gather(problem: Problem, side: int, aligned: bool) -> Launch:
    x, count, k = (problem.a, problem.b)[side], problem.matrices, problem.k
    sizes = (
        Argument("i32", count, divisor_of(count)),
        Argument("i32", x.rows),
        Argument("i32", k, divisor_of(k)),
    )
    strides = (Argument("i64", stride, divisor_of(stride)) for stride in (x.row_stride, x.k_stride))
    programs = x.rows * -(-count // GATHER_SIDE) * -(-k // GATHER_SIDE)
    buffers = (pointer_to(torch.float32, aligned), pointer_to(torch.float32))
    return Launch(dotwise_gather, programs, buffers, (*sizes, *strides, Constant(GATHER_SIDE)), 4, 1)


def _split(shape: Shape, plan: Plan, order: tuple[int, ...]) -> Launch:
    crowded = shape.operands[order[0]].across
    blocks = {side: split_block(shape.operands[side], shape.slice_k, crowded) for side in order}
    programs = [
        prod(shape.own_batch(side)) * -(-shape.operands[side].rows // blocks[side].rows) for side in order
    ]
    x, y = order[0], order[-1]
    buffers = (shape.pointer(x), shape.pointer(y), pointer_to(shape.piece_type), *_STATISTICS_AND_FLAGS)
    layout = (
        shape.view(x),
        shape.view(y),
        tuple(shape.regions[side] for side in order),
        shape.extent(),
        shape.space(),
    )
    fixed = (*layout, Argument("i32", programs[0]), *map(Constant, (plan.scheme, blocks[x], blocks[y])))
    return Launch(dotwise_split, sum(programs), buffers, fixed, SPLIT_WARPS, stages=1)


def _product(shape: Shape, plan: Plan, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    tile, views, out = plan.tile, (shape.view(0), shape.view(1)), shape.output(epilogue)
    buffers: tuple = (shape.pointer(0), shape.pointer(1), pointer_to(out_type), *_epilogue(epilogue))
    sizes = tuple(map(Constant, (tile.rows, tile.columns, tile.depth)))
    fixed: tuple
    if plan.family == "fma":
        fixed = (*views, shape.extent(), out, *sizes)
    else:
        pieces = (
            shape.descriptor(tile.columns, tile.depth) if shape.descriptors else pointer_to(shape.piece_type)
        )
        buffers += (pieces, pointer_to(torch.int32))
        layout = (*views, shape.both_regions(), shape.extent(), shape.space(), out)
        constants = (Constant(plan.scheme), *sizes, Constant(shape.descriptors))
        if plan.family == "presplit":
            fixed = (*layout, Argument("fp32", 1.0), *constants, Constant(not plan.guard_apart))
        else:
            fixed = (*layout, *constants)
    return Launch(_PRODUCTS[plan.family], shape.tiles(tile), buffers, fixed, tile.warps, tile.stages)


def _specialised(shape: Shape, plan: Plan, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    from dotwise.ops.gemm.kernels.presplit_specialised import dotwise_presplit_specialised

    tile = plan.best_tile
    pieces = (_in_gluon(shape.descriptor(side, tile.depth)) for side in (tile.rows, tile.columns))
    buffers = (pointer_to(out_type), *_epilogue(epilogue), *pieces, pointer_to(torch.int32))
    constants = (plan.scheme, tile.rows, tile.columns, tile.depth, tile.stages)
    return _persistent(dotwise_presplit_specialised, shape, tile.warps, buffers, (), epilogue, constants)


def _fused(shape: Shape, plan: Plan, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    from dotwise.ops.gemm.kernels.streamed_specialised import dotwise_streamed_specialised

    tile = plan.tile
    a = shape.operand_descriptor(0, tile.rows // 2, tile.depth)
    b = (
        shape.operand_descriptor(1, tile.columns // 2, tile.depth)
        if plan.both
        else shape.descriptor(tile.columns, tile.depth)
    )
    buffers: tuple = (shape.pointer(0), shape.pointer(1), pointer_to(out_type), *_epilogue(epilogue))
    buffers += (_in_gluon(a), _in_gluon(b), *_STATISTICS_AND_FLAGS)
    views, constants = (shape.view(0), shape.view(1)), (plan.scheme, tile.depth, tile.stages, plan.both)
    return _persistent(
        dotwise_streamed_specialised, shape, tile.warps // 2, buffers, views, epilogue, constants
    )


def _persistent(
    kernel: object,
    shape: Shape,
    warps: int,
    buffers: tuple,
    views: tuple,
    epilogue: Epilogue,
    constants: tuple,
) -> Launch:
    """The launch of a kernel in Gluon, where `warps` store a tile or their part of it."""
    from dotwise.ops.gemm.kernels.presplit_specialised import REGISTERS
    from dotwise.split.hopper.storing import stored_layout

    plan = shape.plan
    tiles = shape.tiles(plan.best_tile)
    layout = (*views, shape.both_regions(), shape.extent(), shape.space(), shape.output(epilogue))
    stored = stored_layout(warps, divisor_of(shape.problem.b.rows), plan.swapped)
    fixed = (*layout, Argument("i32", tiles), *map(Constant, (*constants, stored)))
    return Launch(kernel, tiles, buffers, fixed, warps, 1, resident=1, early=True, registers=REGISTERS)


def _in_gluon(descriptor: Descriptor) -> Descriptor:
    from dotwise.ops.gemm.kernels.presplit_specialised import shared_layout

    return replace(descriptor, layout=shared_layout(descriptor))


def _guard(shape: Shape, plan: Plan, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    tiles, early = shape.tiles(plan.tile), _starts_early(plan)
    buffers = (
        shape.pointer(0),
        shape.pointer(1),
        pointer_to(out_type),
        *_epilogue(epilogue),
        *_STATISTICS_AND_FLAGS,
    )
    layout = (shape.view(0), shape.view(1), shape.both_regions(), shape.extent(), shape.output(epilogue))
    fixed = (*layout, Argument("i32", tiles), *map(Constant, (plan.scheme, plan.tile.rows, early)))
    return Launch(
        dotwise_guard, tiles, buffers, fixed, plan.tile.warps, GUARD_STAGES, resident=1, early=early
    )


def _reduce(shape: Shape, out_type: torch.dtype, epilogue: Epilogue) -> Launch:
    n = shape.problem.b.rows
    size = shape.problem.a.rows * n
    sizes = (Argument("i32", shape.slices), Argument("i64", size, divisor_of(n)), Argument("i32", n))
    strides = tuple(map(stride_argument, epilogue.bias_strides or (0, 0, 0)))
    slices, elements = next(block for most, block in REDUCE_BLOCKS.items() if shape.slices <= most)
    early = _starts_early(shape.plan)
    fixed = (*sizes, strides, *map(Constant, (epilogue.bias_strides is not None, slices, elements, early)))
    programs = shape.problem.matrices * -(-size // elements)
    buffers = (pointer_to(torch.float32), pointer_to(out_type), *_epilogue(epilogue))
    return Launch(dotwise_reduce, programs, buffers, fixed, 4, 1, early=early)


def _starts_early(plan: Plan) -> bool:
    """Whether the launches after the product can, as on every GPU that has specialised kernels."""
    return plan.specialised is not None and isinstance(dotwise_guard, JITFunction)


def _epilogue(epilogue: Epilogue) -> tuple[Argument | Constant, ...]:
    """The bias, alpha and beta."""
    factor = Argument("fp32") if epilogue.scaled else Constant(1.0)
    return pointer_to(torch.float32, epilogue.bias_aligned), factor, factor
