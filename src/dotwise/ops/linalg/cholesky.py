"""Cholesky's factorisation, and the inverse from its factor."""

from functools import partial

import torch
from torch import Tensor

from dotwise.ops.linalg.steps import Steps
from dotwise.ops.linalg.triangular import solve_in_place


def factorise(steps: Steps, lower: Tensor, info: Tensor, a: Tensor) -> None:
    """From a's lower triangle. Each block on the diagonal is factorised while the rest is being updated."""
    edges = steps.plan.edges(a.shape[1])
    infos = a.new_empty((len(edges) - 1, len(a)), dtype=torch.int32)

    def update_below(rest: Tensor, panel: Tensor, width: int) -> None:
        steps.update(rest[:, width:, :width], panel[:, width:], panel[:, :width].mT)
        steps.update(rest[:, width:, width:], panel[:, width:], None)

    steps.copy(lower, a, mirrored=True)
    steps.factorise_cholesky(lower[:, : edges[1], : edges[1]], infos[0])
    for start, end, next_end, next_info in zip(edges, edges[1:], edges[2:], infos[1:], strict=False):
        panel, rest, width = lower[:, end:, start:end], lower[:, end:, end:], next_end - end
        solve_in_place(steps, lower[:, start:end, start:end], panel.mT)
        steps.update(rest[:, :width, :width], panel[:, :width], None)
        next_block = partial(steps.factorise_cholesky, rest[:, :width, :width], next_info)
        if next_end == edges[-1]:
            next_block()
        else:
            steps.beside(next_block, partial(update_below, rest, panel, width))
    steps.keep_lower(lower)
    steps.first_failure(info, infos)


def invert(steps: Steps, x: Tensor, upper: Tensor) -> None:
    """x = v @ v.T, where upper @ v is the identity. Both steps go by panels, and so skip v's zeros.

    Solving for v from the other side would make the residual of x larger by the factor's condition number.
    """
    rows, width = x.shape[1], steps.plan.panel
    panels = [(start, min(start + width, rows)) for start in range(0, rows, width)]
    v = x.new_empty(x.shape)
    steps.fill(v, 1)
    for start, end in reversed(panels):
        solved = v[:, start:end, start:]
        solve_in_place(steps, upper[:, start:end, start:end], solved, upper=True)
        if start:
            steps.update(v[:, :start, start:], upper[:, :start, start:end], solved)
    steps.fill(x, 0)
    # The terms on v's diagonal are mostly the largest, so the others are added up first.
    for start, end in reversed(panels):
        steps.update(x[:, :end, :end], v[:, :end, start:end], None, sign=1.0)
