"""The small problem on which a job's kernels prove themselves.

A job is a plan of kernels together with the problem that it runs on. Its probe runs once on a card or a
Triton that has not passed the GPU tests, and the result is held against float64.

The probe keeps all that is compiled in: which strides are 0 or 1, and what divides the sizes, strides and
addresses. A job's `blocks` are what the split pass and split-K's sum take at a time. A plan that
`finds_zero_pieces` reads one flag for `FLAG_ROWS` rows, and an `Addition` holds the bias, alpha and beta.
"""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from dotwise.numerics.bounds import relative_bound
from dotwise.ops.gemm.groups import judge_groups
from dotwise.ops.gemm.launches import Job
from dotwise.ops.gemm.problem import Addition
from dotwise.ops.gemm.reference import judge_product
from dotwise.ops.probing import draw_values, packed_strides, stored_with_gaps
from dotwise.runtime.dtypes import TRITON_TYPES
from dotwise.runtime.selfcheck import Probe
from dotwise.split.operand import NARROW_VECTOR, Operand
from dotwise.split.statistics import FLAG_ROWS

DEPTH = 576
"""The K of a slice, if the split pass leaves it open. A kernel's loop then goes round all its stages."""

# A scaled probe computes `ALPHA` times the product, plus `BETA` times the bias.
ALPHA, BETA = -0.5, 2.0

DTYPES = {name: dtype for dtype, name in TRITON_TYPES.items()}
# This is the number of groups in the probe of a grouped product.
GROUPS = 4


def make_probe(job: Job) -> Probe:
    """Build a small product that compiles to the job's kernels and trips their guard."""
    small = shrunk(job)
    problem, epilogue, generator = small.problem, small.epilogue, torch.Generator().manual_seed(0)
    rows, columns = (
        draw_values((*problem.batch, x.rows, problem.k), generator) for x in (problem.a, problem.b)
    )
    if job.plan.finds_zero_pieces:
        drop_low_pieces(rows, columns)
    trip_the_guard(rows, columns)
    a_memory, a = _stored(rows, problem.a)
    b_memory, b = (a_memory, a) if job.plan.mirrored else _stored(columns, problem.b)
    bound = relative_bound(job.plan.scheme, problem.k)
    if problem.grouped:
        # A short group and an empty one lie between two long ones.
        total = problem.shared_size
        last = total - min(total // 2, 70)
        ends = torch.tensor([last - 5, last, last, total], dtype=torch.int32, device="cpu")
        a, b = a if problem.grouped == "n" else a[0], b if problem.grouped == "m" else b[0]
        judges = (judge_groups(a, b.mT, problem.grouped, ends.tolist()),)
        return Probe(
            small.launches(),
            (a_memory, b_memory, a_memory, ends),
            numbers=(1.0, 1.0),
            judges=judges,
            bound=bound,
        )

    bias_memory, bias, numbers = a_memory, None, (ALPHA, BETA) if epilogue.scaled else (1.0, 1.0)
    if epilogue.bias_strides is not None:
        values = draw_values((problem.matrices, *small.shape[-2:]), generator)
        values = values + values.mT if job.plan.mirrored else values
        bias_memory, bias = stored_with_gaps(values, epilogue.bias_strides)
        bias = bias.reshape(small.shape)
    judge = judge_product(a, b.mT, Addition(bias, *numbers))
    return Probe(small.launches(), (a_memory, b_memory, bias_memory), numbers, (judge,), bound)


def drop_low_pieces(rows: Tensor, columns: Tensor) -> None:
    """Round A's last tile and B's first to one piece, so that tiles need three products, two and one."""
    # A flag also covers some rows before the tile, since A's rows follow B's.
    for part in (rows[..., FLAG_ROWS.value - 16 :, :], columns[..., : FLAG_ROWS.value, :]):
        part.copy_(part.bfloat16())


def trip_the_guard(rows: Tensor, columns: Tensor) -> None:
    """Plant a row that the guard recomputes whole, two lone elements for it, and a row with a single term."""
    rows[..., 0], columns[..., 0], rows[..., 5, 0] = 0, 0, 2.0**50
    rows[..., -2:, 1], columns[..., -1, 1] = 0, 2.0**50
    rows[..., 7, :-1] = 0


def shrunk(job: Job) -> Job:
    """Return a job with the same kernels, of two tiles each way with ragged edges."""
    problem, tile, blocks = job.problem, job.plan.tile, job.blocks
    slices, whole = 2 if blocks.reduce else 1, [each.depth for each in blocks.split if each.whole]
    depth = min(whole) if whole else max([DEPTH, *(each.depth + 64 for each in blocks.split)])
    k = slices * depth - NARROW_VECTOR + problem.k % NARROW_VECTOR
    m, n = (side + 8 + x.rows % 8 for side, x in zip((tile.m, tile.n), (problem.a, problem.b), strict=True))
    if job.plan.swap_ab:
        m, n = m - tile.m + tile.n, n - tile.n + tile.m
    batch = tuple(
        NARROW_VECTOR + size % NARROW_VECTOR if job.plan.gathered else min(size, 2) for size in problem.batch
    )
    batch = (GROUPS,) if problem.grouped else batch

    def operand(x: Operand, rows: int) -> Operand:
        *batch_strides, row_stride, k_stride = packed_strides((*batch, rows, k), _strides(x))
        return Operand(rows, row_stride, k_stride, tuple(batch_strides), x.aligned, x.element)

    strides = job.epilogue.bias_strides
    epilogue = job.epilogue._replace(bias_strides=strides and packed_strides((prod(batch), m, n), strides))
    small = problem._replace(batch=batch, k=k, a=operand(problem.a, m), b=operand(problem.b, n))
    plan, shape = replace(job.plan, slices=slices), small.grouped_shape if small.grouped else (*batch, m, n)
    return replace(job, problem=small, plan=plan, shape=shape, epilogue=epilogue, given_blocks=blocks)


def _stored(values: Tensor, x: Operand) -> tuple[Tensor, Tensor]:
    """Store an operand in its own type, as `stored_with_gaps` does."""
    dtype = DTYPES[x.element]
    return stored_with_gaps(values.clamp(max=torch.finfo(dtype).max).to(dtype), _strides(x))


def _strides(x: Operand) -> tuple[int, ...]:
    return (*x.batch_strides, x.row_stride, x.k_stride)
