"""Cholesky's factorisation, and the inverse from its factor.

A plan cuts the matrix into panels of columns, and leaves a last block, the tail, whole. Their sizes come from
`share_of(problem, n, most)`, a power of two near an n-th of the matrix's order, up to `most`. `steps` does
each operation on blocks: by our kernels, by PyTorch's, or as an estimate. A batch of up to
`MOST_LOOPED_MATRICES` matrices is factorised one by one.

`steps.update(c, a, b)` subtracts a @ b from c, or adds it with a `sign` of 1. None for b stands for a's
transpose. `steps.pointwise` runs a function, whose time is estimated from the number of `values` that it
moves. A `mirrored` copy is symmetric, with its source's lower triangle.

Each of the two calls has a record, its `Kind`. The record's `judge` returns a function that holds a sample of
the results against the matrix, in float64. `by_columns` describes a column-major result.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, Target
from dotwise.numerics.schemes import Scheme
from dotwise.ops.linalg import cost
from dotwise.ops.linalg.arguments import Arguments, Operands, Result, by_columns, by_rows
from dotwise.ops.linalg.judge import Compare, Comparison, Sample, compare_factors, compare_triangles
from dotwise.ops.linalg.kind import Kind
from dotwise.ops.linalg.plan import MOST_LOOPED_MATRICES, Plan, blocked_plan, share_of
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.solves import CholeskySolve
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.linalg.triangular import solve_in_place


class Cholesky(Kind):
    """The record of `torch.linalg.cholesky_ex`."""

    name, name_in_errors = "Cholesky", "linalg.cholesky_ex"

    def flops(self, problem: Problem) -> float:
        return problem.order**3 / 3

    def results(self, given: Arguments) -> list[Result]:
        return [by_columns(*given.shape), by_rows(*given.shape[:-2], dtype=torch.int32)]

    def by_torch(self, given: Arguments) -> Any:
        return torch.linalg.cholesky_ex(given.a, upper=given.upper)

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        (x, info), a = results, given.a
        factorise(steps, x.mT if problem.upper else x, info, a.mT if problem.upper else a)
        return True

    def plan(self, problem: Problem, scheme: Scheme, target: Target | None) -> Plan:
        if problem.matrices > MOST_LOOPED_MATRICES:
            panel = tail = share_of(problem, share=8, most=1024)
        else:
            panel = max(share_of(problem, share=4, most=2048), share_of(problem, share=8, most=4096))
            tail = share_of(problem, share=2, most=4096)
        return blocked_plan(problem, scheme, target, panel, tail)

    def torch_time(self, problem: Problem, gpu: Gpu) -> float:
        return cost.torch_cholesky_time(problem.matrices, problem.order, gpu)

    def judge(self, sample: Sample, given: Operands) -> Compare:
        a, n, upper = given.a, sample.problem.order, sample.problem.upper
        chosen = sample.columns(n)
        exact = torch.where((sample.rows(n) >= chosen) != upper, a[..., chosen], a.mT[..., chosen])

        def compare(x: Tensor, info: Tensor) -> Iterator[Comparison]:
            lower, is_definite = (x.mT if upper else x).double(), info[:, None, None] == 0
            yield compare_triangles(lower, lower.mT[..., chosen], exact.where(is_definite, torch.nan))

        return compare


class CholeskyInverse(CholeskySolve):
    """The inverse from a Cholesky factor, which PyTorch computes as a solve with the whole identity."""

    name = "Cholesky inverse"
    # The call has no right-hand sides. PyTorch's kernel for it calls `cholesky_inverse(out=...)`.
    solves, calls_its_out_form = False, True

    def flops(self, problem: Problem) -> float:
        return 2 * problem.order**3 / 3

    def by_torch(self, given: Arguments) -> Tensor:
        return torch.cholesky_inverse(given.a, given.upper)

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        invert(steps, results[0].mT, given.a if problem.upper else given.a.mT)
        return True

    def is_refused_on_cpu(self, given: Arguments) -> bool:
        return not given.a.diagonal(dim1=-2, dim2=-1).all()

    def judge(self, sample: Sample, given: Operands) -> Compare:
        a, n = given.a.clone(), sample.problem.order
        chosen = sample.columns(n)

        def compare(x: Tensor) -> Iterator[Comparison]:
            factors, exact = self.triangles(sample.problem, a), sample.rows(n) == chosen
            judge, product = compare_factors(factors, x[..., chosen], exact.expand(len(a), -1, -1))
            # As docs/bounds.md has it, with w the factor's inverse.
            lower, identity = factors[0], torch.eye(n, dtype=torch.float64, device=x.device)
            w, lower = torch.linalg.solve_triangular(lower, identity, upper=False).abs_(), lower.abs_()
            some = w[..., chosen]
            yield replace(judge, size=lower @ (lower.mT @ (w.mT @ some) + w @ (lower @ some))), product

        return compare


CHOLESKY, CHOLESKY_INVERSE = Cholesky(), CholeskyInverse()


def factorise(steps: Steps, lower: Tensor, info: Tensor, a: Tensor) -> None:
    """Write the Cholesky factor of a into `lower`, reading only a's lower triangle."""
    edges = steps.plan.edges(a.shape[1])
    infos = a.new_empty((len(edges) - 1, len(a)), dtype=torch.int32)
    steps.copy(lower, a, mirrored=True)
    for number, (start, end) in enumerate(pairwise(edges)):
        block = lower[:, start:end, start:end]
        panel = lower[:, end:, start:end]
        above = lower[:, start:end, end:]
        steps.factorise_cholesky(block, infos[number])
        if end < edges[-1]:
            solve_in_place(steps, block, panel.mT)
            steps.update(lower[:, end:, end:], panel, b=None)
            steps.pointwise(above.zero_, values=above.numel())
    steps.first_failure(info, infos, lower.diagonal(dim1=1, dim2=2))
    if a.is_cuda and len(a) > 1:
        steps.pointwise(lambda: _pass_nan_on(info, a), values=len(a) * a.shape[1])


def _pass_nan_on(info: Tensor, a: Tensor) -> None:
    """Clear each failure at a row that holds NaN, for which PyTorch's kernel for a batch reports none."""
    rows = a[torch.arange(len(a), device=a.device), info - 1]
    read = torch.arange(a.shape[1], device=a.device) < info[:, None]
    info.masked_fill_((rows.isnan() & read).any(1), 0)


def invert(steps: Steps, x: Tensor, upper: Tensor) -> None:
    """Compute x = v @ v.T, where upper @ v is the identity. Both steps go by panels, and so skip v's zeros.

    Solving for v from the other side would make the residual of x larger by the factor's condition number.
    """
    panels, v = list(pairwise(steps.plan.edges(x.shape[1]))), x.new_empty(x.shape)
    diagonal = v.diagonal(dim1=1, dim2=2)
    steps.pointwise(lambda: (v.zero_(), diagonal.fill_(1)), values=v.numel())
    for start, end in reversed(panels):
        solved = v[:, start:end, start:]
        solve_in_place(steps, upper[:, start:end, start:end], solved, upper=True)
        if start:
            steps.update(v[:, :start, start:], upper[:, :start, start:end], solved)
    # The terms with v's diagonal are kept out of the tensor cores. They are often much the largest, and the
    # others would be cut short beside them.
    steps.pointwise(
        lambda: (torch.mul(v, diagonal[:, None].contiguous(), out=x), diagonal.zero_()), values=2 * v.numel()
    )
    steps.copy(x, x.mT, mirrored=True)
    for start, end in panels:
        steps.update(x[:, :end, :end], v[:, :end, start:end], b=None, sign=1.0)
