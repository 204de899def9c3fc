"""The groups of a grouped product as plain products, for its reference and for estimates.

`grouped` names the size that the groups share out: "m", "n" or "k". A judge holds a result's exact values in
float64, and the magnitudes that its error bound multiplies.

A judge's `pick` takes the judged elements from a whole result. Its `slack` is what underflow may add to the
bound, and it skips what is not `comparable`.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from dotwise.numerics.judge import Judge
from dotwise.ops.gemm.problem import NO_ADDITION, Problem
from dotwise.ops.gemm.reference import judge_product

ALL = slice(None)


def judge_groups(a: Tensor, b: Tensor, grouped: str, ends: Sequence[int], rows: int | None = None) -> Judge:
    """Return a judge of all groups together, or of the given number of rows of each."""
    judges = [(judge_product(a[x], b[y], NO_ADDITION, rows), z) for x, y, z in index_groups(grouped, ends)]

    def pick(result: Tensor) -> Tensor:
        return torch.cat([judge.pick(result[place]).flatten() for judge, place in judges])

    parts = [(x.exact, x.size, x.slack.expand_as(x.exact), x.comparable) for x, _ in judges]
    exact, size, slack, comparable = (
        torch.cat([x.flatten() for x in each]) for each in zip(*parts, strict=True)
    )
    return Judge(exact, size, slack, comparable, pick)


def index_groups(grouped: str, ends: Sequence[int]) -> Iterator[tuple[tuple, tuple, tuple]]:
    """Yield each group's indices into A, into B and into the result."""
    for group, span in enumerate(pairwise((0, *ends))):
        run, own = slice(*span), (group,)
        yield {
            "m": ((run,), own, (run,)),
            "n": (own, (ALL, run), (ALL, run)),
            "k": ((ALL, run), (run,), own),
        }[grouped]


def as_even_batch(problem: Problem, padding: int) -> Problem:
    """Return the batch of plain products that groups of one size would make, each longer by `padding`."""
    groups, k, a, b = problem.matrices, problem.k, problem.a, problem.b
    a, b = (x._replace(batch_strides=(x.vector,)) for x in (a, b))
    if problem.grouped == "k":
        return Problem(problem.batch, k // groups + padding, a, b)
    if problem.grouped == "m":
        return Problem(problem.batch, k, a._replace(rows=a.rows // groups + padding), b)
    return Problem(problem.batch, k, a, b._replace(rows=b.rows // groups + padding))
