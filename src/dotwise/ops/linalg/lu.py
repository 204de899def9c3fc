"""LU factorisation with partial pivoting.

A problem's `order` is the matrix's shorter side, and its `length` the longer. A plan cuts the matrix into
panels of columns at its `edges`, and `share_of(problem, n, most)` is a power of two near an n-th of its
order, up to `most`. `steps` does each operation on blocks: by our kernels, by PyTorch's, or as an estimate.
`steps.beside` runs two of them at the same time.

The call's record is a `Kind`. Its `judge` returns a function that holds a sample of the results against the
matrix, in float64. For PyTorch's time, `arithmetic_time` takes the order at which it reaches half of the
float32 rate, and `looped` is the number of a batch's matrices that it takes one after another. `by_columns`
describes a column-major result.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, Target
from dotwise.numerics.schemes import Scheme
from dotwise.ops.linalg import cost
from dotwise.ops.linalg.arguments import Arguments, Operands, Result, by_columns, by_rows
from dotwise.ops.linalg.judge import Compare, Comparison, Sample, compare_triangles, triangle
from dotwise.ops.linalg.kind import Kind
from dotwise.ops.linalg.plan import Plan, blocked_plan, share_of
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.steps import Steps, with_rows_swapped
from dotwise.ops.linalg.triangular import solve_in_place, swap_rows
from dotwise.runtime.shapes import round_up
from dotwise.split.operand import VECTOR_FLOATS

BATCHES_LU, LEAST_LU_BATCH = torch.__version__ >= "2.16", 4
"""Whether PyTorch has a kernel that factorises a batch side by side, and from how many matrices."""


class Lu(Kind):
    """The record of `torch.linalg.lu_factor_ex`."""

    name, name_in_errors, needs_cusolver = "LU", "torch.linalg.lu_factor_ex", True

    def flops(self, problem: Problem) -> float:
        return problem.order**2 * (problem.length - problem.order / 3)

    def results(self, given: Arguments) -> list[Result]:
        batch = given.shape[:-2]
        counts = (by_rows(*each, dtype=torch.int32) for each in ((*batch, given.problem.order), batch))
        return [by_columns(*given.shape), *counts]

    def by_torch(self, given: Arguments) -> Any:
        return torch.linalg.lu_factor_ex(given.a, pivot=given.pivoting)

    def why_declined(self, given: Arguments) -> str | None:
        return None if given.pivoting else "LU is routed only with pivoting"

    def compute(self, steps: Steps, problem: Problem, results: list[Tensor], given: Operands) -> bool:
        lu, pivots, info = results
        factorise(steps, lu, pivots, info, given.a)
        return True

    def plan(self, problem: Problem, scheme: Scheme, target: Target | None) -> Plan:
        panel = share_of(problem, share=4, most=1024)
        return blocked_plan(problem, scheme, target, panel, panel)

    def torch_time(self, problem: Problem, gpu: Gpu) -> float:
        n = problem.order
        if BATCHES_LU and problem.matrices >= LEAST_LU_BATCH:
            # That kernel has not been timed here, so it is taken at the best that float32 products allow.
            return cost.arithmetic_time(problem.flops, n, half=0, gpu=gpu)
        return cost.arithmetic_time(problem.flops, n, half=11500, gpu=gpu) + 2.1e-6 * n * cost.looped(problem)

    def judge(self, sample: Sample, given: Operands) -> Compare:
        order, chosen = sample.problem.order, sample.columns(sample.problem.columns)
        exact = given.a[..., chosen]

        def compare(lu: Tensor, pivots: Tensor, _: Tensor) -> Iterator[Comparison]:
            columns = lu[:, :order, chosen].where(sample.rows(order) <= chosen, 0)
            yield compare_triangles(
                triangle(lu[..., :order], upper=False, unit=True), columns, with_rows_swapped(exact, pivots)
            )

        return compare


LU = Lu()


def factorise(steps: Steps, lu: Tensor, pivots: Tensor, info: Tensor, a: Tensor) -> None:
    """Factorise a into `lu`.

    Each panel is factorised while the columns to its right get the last one's update.
    """
    (_, rows, columns), edges = a.shape, steps.plan.edges(pivots.shape[1])
    # The last panel of a wide matrix takes enough columns more that the rest start on 16 bytes.
    edges[-1] = min(round_up(edges[-1], VECTOR_FLOATS), columns) if rows < columns else edges[-1]
    infos = a.new_empty((len(edges) - 1, len(a)), dtype=torch.int32)

    def factorise_panel(number: int) -> None:
        start, end = edges[number : number + 2]
        steps.factorise_lu(lu[:, start:, start:end], pivots[:, start:end], infos[number], start)

    def eliminate(start: int, end: int, block: Tensor) -> None:
        """Apply a panel's swaps and elimination to a block of columns to its right."""
        swap_rows(steps, block, pivots[:, start:end], start)
        solve_in_place(steps, lu[:, start:end, start : min(end, rows)], block[:, start:end], unit=True)
        if end < rows:
            steps.update(block[:, end:], lu[:, end:, start:end], block[:, start:end])

    def catch_up(start: int, end: int, first: int) -> None:
        """Apply a panel to the columns from `first` on, and its swaps to the columns to its left."""
        if first < columns:
            eliminate(start, end, lu[:, :, first:])
        if start:
            swap_rows(steps, lu[:, :, :start], pivots[:, start:end], start)

    steps.copy(lu, a)
    factorise_panel(0)
    for number, (start, end, next_end) in enumerate(zip(edges, edges[1:], edges[2:], strict=False), 1):
        eliminate(start, end, lu[:, :, end:next_end])
        steps.beside(partial(factorise_panel, number), partial(catch_up, start, end, next_end))
    catch_up(edges[-2], edges[-1], edges[-1])
    steps.first_failure(info, infos)
