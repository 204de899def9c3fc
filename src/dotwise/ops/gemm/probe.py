"""The small problem on which a job's kernels prove themselves.

It keeps all that is compiled in: which strides are 0 or 1, and what divides the sizes, strides and addresses.
"""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from dotwise.numerics.bounds import relative_bound
from dotwise.ops.gemm.launches import Job
from dotwise.ops.gemm.problem import Addition
from dotwise.ops.gemm.reference import judge_product
from dotwise.ops.probing import draw, packed_strides, stored
from dotwise.runtime.selfcheck import Probe
from dotwise.split.operand import VECTOR, Operand

DEPTH = 576
"""The K of a slice, if the split pass leaves it open. A kernel's loop then goes round all its stages."""

ALPHA, BETA = -0.5, 2.0


def make_probe(job: Job) -> Probe:
    small = shrunk(job)
    problem, epilogue, generator = small.problem, small.epilogue, torch.Generator().manual_seed(0)
    rows, columns = (draw((*problem.batch, x.rows, problem.k), generator) for x in (problem.a, problem.b))
    trip_the_guard(rows, columns)
    a_memory, a = stored(rows, _strides(problem.a))
    b_memory, b = (a_memory, a) if job.plan.mirrored else stored(columns, _strides(problem.b))

    bias_memory, bias, numbers = a_memory, None, (ALPHA, BETA) if epilogue.scaled else (1.0, 1.0)
    if epilogue.bias_strides is not None:
        values = draw((problem.matrices, *small.shape[-2:]), generator)
        values = values + values.mT if job.plan.mirrored else values
        bias_memory, bias = stored(values, epilogue.bias_strides)
        bias = bias.reshape(small.shape)
    judge = judge_product(a, b.mT, Addition(bias, *numbers))
    bound = relative_bound(job.plan.scheme, problem.k)
    return Probe(small.launches(), (a_memory, b_memory, bias_memory), numbers, (judge,), bound)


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
    k = slices * depth - VECTOR + problem.k % VECTOR
    m, n = (side + 8 + x.rows % 8 for side, x in zip((tile.m, tile.n), (problem.a, problem.b), strict=True))
    if job.plan.swap_ab:
        m, n = m - tile.m + tile.n, n - tile.n + tile.m
    batch = tuple(VECTOR + size % VECTOR if job.plan.gathered else min(size, 2) for size in problem.batch)

    def operand(x: Operand, rows: int) -> Operand:
        *batch_strides, row_stride, k_stride = packed_strides((*batch, rows, k), _strides(x))
        return Operand(rows, row_stride, k_stride, tuple(batch_strides), x.aligned)

    strides = job.epilogue.bias_strides
    epilogue = job.epilogue._replace(bias_strides=strides and packed_strides((prod(batch), m, n), strides))
    small = problem._replace(batch=batch, k=k, a=operand(problem.a, m), b=operand(problem.b, n))
    plan = replace(job.plan, slices=slices)
    return replace(
        job, problem=small, plan=plan, shape=(*batch, m, n), epilogue=epilogue, given_blocks=blocks
    )


def _strides(x: Operand) -> tuple[int, ...]:
    return (*x.batch_strides, x.row_stride, x.k_stride)
