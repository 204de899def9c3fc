"""The record of the QR factorisation, and the choice among its methods.

A leaf is as many columns as our own kernel factorises at once, with at most `MOST_PANEL_VALUES` values in one
program's registers. A panel is as many as are applied to the rest together. `share_of(problem, n, most)` is a
power of two near an n-th of the matrix's order, up to `most`. `steps` does each operation on blocks: by our
kernels, by PyTorch's, or as an estimate.

The record is a `Kind`. A `Sample` says how much of a result is judged, and `ROUNDED_ONCE_BOUND` is the bound
of a result that is computed in float64 and rounded once. `by_columns` describes a column-major result.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, Target
from dotwise.numerics.schemes import Scheme
from dotwise.ops.linalg import cost, gram, householder
from dotwise.ops.linalg.arguments import EMPTY_RESULT, Arguments, Operands, Result, by_columns
from dotwise.ops.linalg.judge import Compare, Comparison, Sample, compare_normwise, compare_orthogonal
from dotwise.ops.linalg.kind import ROUNDED_ONCE_BOUND, Kind
from dotwise.ops.linalg.plan import (
    KEEP_KERNEL,
    MOST_PANEL_VALUES,
    REFLECT_KERNEL,
    Plan,
    blocked_plan,
    share_of,
)
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps
from dotwise.ops.policy import Estimate
from dotwise.runtime.cost import rate_of

BY_PRODUCTS, IN_FLOAT64 = "Householder's reflections", "Householder's reflections in float64"
BY_GRAM = "Cholesky QR twice in float64, and then Householder's reflections"
TALL = 4
"""A matrix with this many rows for each column goes through its Gram matrix."""
LEAF, PANEL = 16, 128
"""The columns that the kernel factorises at once if the rows allow, and that share one block reflector."""
LEAST_VALUES = 2**16
"""A level leaves a batch with fewer values to PyTorch without an estimate."""


class Qr(Kind):
    """The record of `torch.linalg.qr`. Its results are Q and R."""

    name = "QR"

    def flops(self, problem: Problem) -> float:
        m, n, k = problem.rows, problem.columns, problem.order
        widths = [n, *[m if problem.full else k] * problem.vectors]
        return sum(4 * m * each * k - 2 * (m + each) * k * k + 4 * k**3 / 3 for each in widths)

    def results(self, given: Arguments) -> list[Result]:
        *batch, rows, columns = given.shape
        inner = rows if given.full else min(rows, columns)
        q = by_columns(*batch, rows, inner) if given.vectors else EMPTY_RESULT
        return [q, by_columns(*batch, inner, columns)]

    def by_torch(self, given: Arguments) -> Any:
        return torch.linalg.qr(given.a, given.method or "reduced")

    def why_declined(self, given: Arguments) -> str | None:
        return None if given.method in (None, "reduced", "complete", "r") else "the mode is unknown"

    def is_small(self, problem: Problem) -> bool:
        return problem.matrices * problem.rows * problem.columns < LEAST_VALUES

    def plan(self, problem: Problem, scheme: Scheme, target: Target | None) -> Plan:
        """Pick the method: our float64 kernel for a batch, a Gram matrix for a tall matrix, or else
        products."""
        is_tall = problem.rows >= TALL * problem.columns and not problem.full
        if leaf := _leaf(problem.matrices, problem.rows):
            return Plan(scheme, IN_FLOAT64, leaf, PANEL, own_kernels=frozenset([REFLECT_KERNEL]))
        if is_tall:
            leaf = _leaf(problem.matrices, 2 * problem.columns)
            return Plan(scheme, BY_GRAM, leaf, PANEL, own_kernels=frozenset([REFLECT_KERNEL] * bool(leaf)))
        panel = max(share_of(problem, share=4, most=512), share_of(problem, share=16, most=1024))
        # No tail of columns is factorised all at once.
        blocked = blocked_plan(problem, scheme, target, panel, tail=0)
        return replace(blocked, method=BY_PRODUCTS, leaf=0, own_kernels=frozenset([KEEP_KERNEL]))

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        (q, r), a, method = results, given.a, steps.plan.method
        # Products would spread Inf and NaN to earlier columns, which LAPACK leaves finite.
        is_spoiled = ~torch.linalg.vector_norm(a, torch.inf, 1, keepdim=True).isfinite()
        wanted, a = q if problem.vectors else None, a.nan_to_num(0, 0, 0)
        if method == BY_GRAM:
            _through_gram(steps, wanted, r, a)
        else:
            householder.factorise(steps, wanted, r, a, a.dtype if method == BY_PRODUCTS else torch.float64)
        _spoil(wanted, r, is_spoiled)
        return True

    def time(self, problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
        """Estimate the card's chains, products and traffic, and the host's time for each leaf and panel.

        The factors were fitted on an H200 with a slow host.
        """
        count, m, n = problem.matrices, problem.rows, problem.order
        if plan.method == BY_PRODUCTS:
            # With no FLOPs, this is the time of cuSOLVER's chain of reflections alone.
            chain = cost.torch_qr_time(m, n, flops=0, gpu=gpu)
            rate = rate_of(plan.scheme, gpu.rates) * gpu.sms
            return Estimate(1.15 * count * chain + problem.flops / (0.6 * rate), 1.5e-3 * n / plan.panel)
        traffic = cost.memory_time(90 * count * m * problem.columns, gpu)
        card = traffic + cost.float64_time(2 * problem.flops, gpu)
        host = 2.6e-3 if plan.method == BY_GRAM else 0.6e-3
        if not plan.leaf:
            card *= 0.8
            return Estimate(card + count * cost.torch_qr_time(2 * n, n, 8 * n**3, gpu) + 1.5e-6 * n, host)
        leaves, waves = ceil(n / plan.leaf), ceil(count / gpu.sms)
        return Estimate(card + 2.5e-6 * n * waves, host + 0.2e-3 * leaves + 0.5e-3 * ceil(n / plan.panel))

    def torch_time(self, problem: Problem, gpu: Gpu) -> float:
        count, m = problem.matrices, problem.rows
        # It factorises a batch of short matrices side by side, and forms their Q one by one.
        if m <= 256 and count >= max(2, m // 16):
            return count * cost.TORCH_QR_START * problem.vectors
        seconds = count * cost.torch_qr_time(m, problem.order, self.flops(problem), gpu)
        return seconds if problem.vectors else 0.8 * seconds

    def judge(self, sample: Sample, given: Operands) -> Compare:
        """Return the comparison of Q @ R with the matrix, column by column, and of Q.T @ Q with the
        identity."""
        problem, a = sample.problem, given.a.double()
        chosen, norms = sample.columns(problem.columns), torch.linalg.vector_norm(a, dim=1, keepdim=True)
        is_finite = norms.isfinite().flatten(1).all(1)
        norms = norms.where(is_finite[:, None, None], torch.nan)
        exact = a[..., chosen] if problem.vectors else (a / gram.or_one(norms)).mT @ a[..., chosen]

        def compare(q: Tensor, r: Tensor) -> Iterator[Comparison]:
            # Without Q, it compares R.T @ R with A.T @ A, with each row over its column's norm.
            left = q.double() if problem.vectors else (r / gram.or_one(norms)).mT
            yield compare_normwise(left @ r[..., chosen].double(), exact, norms[..., chosen], problem.order)
            if problem.vectors:
                yield compare_orthogonal(sample, left, is_finite)

        return compare

    def bound(self, problem: Problem, plan: Plan) -> float:
        return super().bound(problem, plan) if plan.method == BY_PRODUCTS else ROUNDED_ONCE_BOUND


QR = Qr()


def _leaf(matrices: int, rows: int) -> int:
    """Return how many columns the kernel takes at once, or 0 where cuSOLVER is to factorise the panels."""
    most = min(LEAF, MOST_PANEL_VALUES >> (rows - 1).bit_length())
    return most if matrices > 1 and most >= LEAF // 2 else 0


def _through_gram(steps: Steps, q: Tensor | None, r: Tensor, a: Tensor) -> None:
    """Reduce the rows below the top square to a triangle, and factorise the square on top of that triangle.

    Reflections see only the inner products of those rows, so the signs are those for the whole matrix.
    """
    n = a.shape[2]
    x, s, triangle = gram.orthogonalise(a[:, n:])
    stack = torch.cat([a[:, :n], triangle], 1)
    if steps.plan.leaf:
        small = torch.empty_like(stack)
        householder.factorise(steps, None if q is None else small, r, stack, stack.dtype)
    else:
        small, upper = torch.linalg.qr(stack, "r" if q is None else "reduced")
        r.copy_(upper)
    if q is not None:
        q[:, :n] = small[:, :n]
        q[:, n:] = gram.times_upper(x, torch.linalg.solve_triangular(s, small[:, n:], upper=True))


def _spoil(q: Tensor | None, r: Tensor, is_spoiled: Tensor) -> None:
    """Write NaN where a column that holds Inf or NaN reaches: its own column of R, and all later steps."""
    order = min(r.shape[1:])
    is_later = is_spoiled[..., :order].cumsum(2) > 0
    r[:, :order].masked_fill_((is_spoiled | is_later.mT).triu_(), torch.nan)
    if q is not None:
        q[..., :order].masked_fill_(is_later, torch.nan)
        q[..., order:].masked_fill_(is_later[..., -1:], torch.nan)
