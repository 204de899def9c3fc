"""Cholesky's factorisation, and the inverse from its factor."""

from itertools import pairwise

import torch
from torch import Tensor

from dotwise.ops.linalg.steps import Steps
from dotwise.ops.linalg.triangular import solve_in_place


def factorise(steps: Steps, lower: Tensor, info: Tensor, a: Tensor) -> None:
    """Write the Cholesky factor of a into `lower`, reading only a's lower triangle."""
    edges = steps.plan.edges(a.shape[1])
    infos = a.new_empty((len(edges) - 1, len(a)), dtype=torch.int32)
    steps.copy(lower, a, mirrored=True)
    for number, (start, end) in enumerate(pairwise(edges)):
        block, panel, above = (
            lower[:, start:end, start:end],
            lower[:, end:, start:end],
            lower[:, start:end, end:],
        )
        steps.factorise_cholesky(block, infos[number])
        if end < edges[-1]:
            solve_in_place(steps, block, panel.mT)
            steps.update(lower[:, end:, end:], panel, None)
            steps.plain(above.zero_, above.numel())
    steps.first_failure(info, infos, lower.diagonal(dim1=1, dim2=2))
    if a.is_cuda and len(a) > 1:
        steps.plain(lambda: _pass_nan_on(info, a), len(a) * a.shape[1])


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
    steps.plain(lambda: (v.zero_(), diagonal.fill_(1)), v.numel())
    for start, end in reversed(panels):
        solved = v[:, start:end, start:]
        solve_in_place(steps, upper[:, start:end, start:end], solved, upper=True)
        if start:
            steps.update(v[:, :start, start:], upper[:, :start, start:end], solved)
    # The terms with v's diagonal are kept out of the tensor cores. They are often much the largest, and the
    # others would be cut short beside them.
    steps.plain(
        lambda: (torch.mul(v, diagonal[:, None].contiguous(), out=x), diagonal.zero_()), 2 * v.numel()
    )
    steps.copy(x, x.mT, mirrored=True)
    for start, end in panels:
        steps.update(x[:, :end, :end], v[:, :end, start:end], None, sign=1.0)
