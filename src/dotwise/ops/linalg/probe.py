"""The small problems on which each job's kernels prove themselves. They keep all that is compiled in.

A probe runs once on a card or a Triton that has not passed the GPU tests, and its result is held against
float64. A job is a record of all that a step's launches depend on. A `Judge` holds the exact values, the
magnitudes that the probe's bound multiplies, a slack, and a mask of the elements to compare.

A job's fields `a`, `b`, `t`, `v` and `x` are layouts. A copy goes from b to x, a swap moves x's rows, and a
substitution solves with the triangle t for x. A reflection factorises a into R, the vectors v and their
triangular factor. `U` is float32's unit roundoff.

A `Probe` takes the launches, their tensors and floats, the judges, and a bound, which is 0 where the result
must be exact.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dotwise.numerics.bounds import U
from dotwise.numerics.judge import Judge
from dotwise.ops.gemm import probe as products
from dotwise.ops.linalg.launches import COPY_SIDE, Copy, Inner, Reflection, Substitution, Swap
from dotwise.ops.linalg.problem import Matrices
from dotwise.ops.linalg.steps import factorise_panel, inner_products, order_of
from dotwise.ops.linalg.update import Update
from dotwise.ops.probing import draw_values, packed_strides, stored_with_gaps
from dotwise.runtime.selfcheck import Probe
from dotwise.split.operand import VECTOR_FLOATS

SIDE = COPY_SIDE + 2 * VECTOR_FLOATS
"""The side of a probe, which gives two blocks or more each way, with ragged edges."""


def make_probe(job: Update | Copy | Substitution | Swap | Reflection | Inner) -> Probe:
    """Build a small problem that compiles to the job's kernels, with its exact result."""
    if isinstance(job, Inner):
        return _inner_probe(job)
    if isinstance(job, Reflection):
        return _reflection_probe(job)
    if isinstance(job, Update):
        return products.make_probe(replace(job, in_place=False, programs=None))
    generator, x = torch.Generator().manual_seed(0), _shrunk(job.x)
    if isinstance(job, Copy):
        source = _shrunk(job.b)
        order = torch.rand(*x.shape[:2], 1, generator=generator, device="cpu").argsort(1)
        memory, b = stored_with_gaps(draw_values(x.shape, generator), source.strides)
        exact = (
            b.tril() + b.tril(-1).mT if job.mirrored else b.take_along_dim(order, 1) if job.gathered else b
        )
        return Probe(
            job._replace(b=source, x=x).launches(), (memory, order.float()), (), (_judge(x, exact),), bound=0
        )
    memory, b = stored_with_gaps(draw_values(x.shape, generator), x.strides)
    if isinstance(job, Swap):
        first, count = x.shape[1] // 4, x.shape[1] // 2
        pivots = torch.randint(x.shape[1], (x.shape[0], count), generator=generator, device="cpu").int() + 1
        order = order_of(pivots, x.shape[1], first)
        order = (order.argsort() if job.backwards else order)[..., None]
        moved = (order != torch.arange(x.shape[1], device="cpu")[:, None]).expand(x.shape)
        small = Swap(Matrices(pivots.shape, pivots.stride(), aligned=True), x, first, job.backwards)
        judge = replace(_judge(x, b.take_along_dim(order, 1)), comparable=moved)
        return Probe(small.launches(), (pivots, memory), (), (judge,), bound=0)
    shape = _shrunk(job.t)
    # The diagonal outweighs the rest of its row twice over, so rounding errors at most double on their way.
    values = draw_values(shape.shape, generator).clamp(-1, 1) / (2 * shape.shape[1])
    values.diagonal(dim1=1, dim2=2).add_(1.5)
    t_memory, t = stored_with_gaps(values, shape.strides)
    exact = torch.linalg.solve_triangular(t.double(), b.double(), upper=job.upper, unitriangular=job.unit)
    judge = replace(_judge(x, exact), size=exact.abs().amax(1, keepdim=True).expand_as(exact))
    return Probe(job._replace(t=shape, x=x).launches(), (t_memory, memory), (), (judge,), 2 * U)


def _reflection_probe(job: Reflection) -> Probe:
    """Build a panel that fills the QR kernel's tile, with LAPACK's factors to judge it by."""
    (rows, columns), generator = job.tile, torch.Generator().manual_seed(0)
    a = draw_values((2, columns, rows - 1), generator).double().mT
    r, v = a.clone(), torch.empty_like(a)
    y = factorise_panel(r, v)
    t = torch.linalg.solve_triangular(v[:, :columns], y[:, :columns], upper=False).contiguous()
    layout, square = (Matrices(x.shape, x.stride(), aligned=True) for x in (a, t))
    judges = [
        replace(_judge(*each), size=each[1].abs().amax().expand_as(each[1]))
        for each in ((layout, r), (layout, v), (square, t))
    ]
    judges[0] = replace(judges[0], comparable=judges[0].comparable.triu())
    return Probe(
        job._replace(a=layout, v=layout).launches(), (a.mT.flatten(),), (), tuple(judges), U * U * rows
    )


def _inner_probe(job: Inner) -> Probe:
    """Build two small matrices, with their inner products in float64."""
    small = Inner(_shrunk(job.a), _shrunk(job.b), is_gram=False, sms=1)
    generator = torch.Generator().manual_seed(0)
    (a_memory, a), (b_memory, b) = (
        stored_with_gaps(draw_values(x.shape, generator), x.strides) for x in small[:2]
    )
    exact, size = inner_products(a, b), inner_products(a.abs(), b.abs())
    judge = Judge(exact, size, 0 * size, exact.isfinite(), pick=lambda sums: sums[:, 0])
    return Probe(small.launches(), (a_memory, b_memory), (), (judge,), 2 * a.shape[1] * 2.0**-53)


def _shrunk(x: Matrices) -> Matrices:
    """Return a small layout that has the same order of strides and the same alignment."""
    shape = (min(x.shape[0], 2), *(SIDE + size % VECTOR_FLOATS if size > 1 else 1 for size in x.shape[1:]))
    return Matrices(shape, packed_strides(shape, x.strides), x.aligned)


def _judge(x: Matrices, exact: Tensor) -> Judge:
    """Return a judge of the memory in which x lies, which allows no error."""
    pick: Callable[[Tensor], Tensor] = lambda memory: memory.as_strided(x.shape, x.strides)  # noqa: E731
    nothing = torch.zeros_like(exact, dtype=torch.float64)
    return Judge(exact.double(), nothing, nothing, exact.isfinite(), pick)
