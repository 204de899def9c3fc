"""The steps that the algorithms are made of, in PyTorch operations.

Each works in place, on batches of blocks. `pipeline.py` puts kernels in their stead, and `cost.py` estimates.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dotwise.ops.gemm.reference import multiply
from dotwise.ops.linalg.plan import Plan


class Steps:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def copy(self, target: Tensor, source: Tensor, mirrored: bool = False) -> None:
        """If `mirrored`, the target is symmetric, with the source's lower triangle."""
        target.copy_(source.tril() + source.tril(-1).mT if mirrored else source)

    def fill(self, x: Tensor, diagonal: float) -> None:
        """With zeros off the diagonal."""
        x.zero_().diagonal(dim1=1, dim2=2).fill_(diagonal)

    def keep_lower(self, x: Tensor) -> None:
        # Older versions of PyTorch go through a copy unless the tensor is contiguous.
        x.tril_() if x.is_contiguous() else x.mT.triu_()

    def update(self, c: Tensor, a: Tensor, b: Tensor | None, sign: float = -1.0) -> None:
        """c += sign * a @ b. None for b stands for a's transpose. Then c is symmetric, before and after."""
        c.add_(multiply(a, a.mT if b is None else b, self.plan.scheme), alpha=sign)
        if b is None:
            self.copy(c, c, mirrored=True)

    def substitute(self, t: Tensor, b: Tensor, upper: bool, unit: bool) -> None:
        """b becomes the x of t @ x = b."""
        b.copy_(torch.linalg.solve_triangular(t.double(), b.double(), upper=upper, unitriangular=unit))

    def swap(self, b: Tensor, pivots: Tensor, first: int, backwards: bool) -> None:
        """Exchanges the rows from `first` on with those that the pivots name, in turn, or undoes that."""
        order = order_of(pivots, b.shape[1], first)
        b.copy_(b.take_along_dim((order.argsort() if backwards else order)[..., None], 1))

    def factorise_cholesky(self, a: Tensor, info: Tensor) -> None:
        for target, source in zip((a, info), torch.linalg.cholesky_ex(a), strict=True):
            target.copy_(source)

    def factorise_lu(self, a: Tensor, pivots: Tensor, info: Tensor, first: int) -> None:
        """For a panel that starts at row `first`, which the pivots count and `info` does not."""
        for target, source in zip((a, pivots, info), torch.linalg.lu_factor_ex(a), strict=True):
            target.copy_(source)
        pivots.add_(first)

    def beside(self, panel: Callable[[], None], updates: Callable[[], None]) -> None:
        """Runs both, which share no block that either writes."""
        updates()
        panel()

    def first_failure(self, info: Tensor, infos: Tensor) -> None:
        """From each panel's `info`, that of the whole matrix."""
        starts = torch.arange(len(infos), device=infos.device)[:, None] * self.plan.panel
        never = torch.iinfo(infos.dtype).max
        info.copy_(torch.where(infos > 0, starts + infos, never).amin(0) % never)


def order_of(pivots: Tensor, rows: int, first: int = 0) -> Tensor:
    """For each matrix, which row the swaps bring to each place. This waits for the device."""
    orders = []
    for swaps in pivots.tolist():
        order = list(range(rows))
        for row, other in enumerate(swaps, first):
            order[row], order[other - 1] = order[other - 1], order[row]
        orders.append(order)
    return torch.tensor(orders, device=pivots.device)
