"""The steps that the algorithms are made of, in PyTorch operations.

Each works in place, on batches of blocks, and `multiply` is a product by the pieces of the plan's scheme.
`pipeline.py` puts kernels in their stead, and `cost.py` estimates.

Up to `MOST_LOOPED_MATRICES` matrices, PyTorch's Cholesky is quicker one by one than as a batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dotwise.ops.gemm.reference import multiply
from dotwise.ops.linalg.plan import MOST_LOOPED_MATRICES, Plan


class Steps:
    """The operations on blocks for one call, whose `plan` has the scheme and the blocks' sizes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def copy(self, target: Tensor, source: Tensor, mirrored: bool = False) -> None:
        """Copy a block. If `mirrored`, the target becomes symmetric, with the source's lower triangle."""
        target.copy_(source.tril() + source.tril(-1).mT if mirrored else source)

    def gather(self, target: Tensor, source: Tensor, order: Tensor) -> None:
        """Copy rows in another order.

        `order` is a contiguous column of floats, with each target row's source.
        """
        target.copy_(source.take_along_dim(order.long(), 1))

    def pointwise(self, operation: Callable[[], object], values: int) -> None:
        """Run some of PyTorch's pointwise operations, which read and write `values` values in all."""
        operation()

    def update(self, c: Tensor, a: Tensor, b: Tensor | None, sign: float = -1.0) -> None:
        """Compute c += sign * a @ b.

        None for b stands for a's transpose, and c is then symmetric before and after.
        """
        c.add_(multiply(a, a.mT if b is None else b, self.plan.scheme), alpha=sign)
        if b is None:
            self.copy(c, c, mirrored=True)

    def substitute(self, t: Tensor, b: Tensor, upper: bool, unit: bool) -> None:
        """Solve t @ x = b by substitution, and write x over b."""
        b.copy_(torch.linalg.solve_triangular(t.double(), b.double(), upper=upper, unitriangular=unit))

    def swap(self, b: Tensor, pivots: Tensor, first: int, backwards: bool) -> None:
        """Exchange the rows from `first` on with those that the pivots name, in turn, or undo that."""
        order = order_of(pivots, b.shape[1], first)
        b.copy_(b.take_along_dim((order.argsort() if backwards else order)[..., None], 1))

    def factorise_cholesky(self, a: Tensor, info: Tensor) -> None:
        """Factorise a diagonal block in place, and clear its upper triangle."""
        for each in zip(a, info, strict=True) if len(a) <= MOST_LOOPED_MATRICES else [(a, info)]:
            for target, source in zip(each, torch.linalg.cholesky_ex(each[0]), strict=True):
                target.copy_(source)

    def factorise_lu(self, a: Tensor, pivots: Tensor, info: Tensor, first: int) -> None:
        """Factorise in place a panel that starts at row `first`, which the pivots count and `info` does
        not."""
        for target, source in zip((a, pivots, info), torch.linalg.lu_factor_ex(a), strict=True):
            target.copy_(source)
        pivots.add_(first)

    def reflect(self, a: Tensor, v: Tensor) -> Tensor:
        """Factorise a panel by Householder's reflections in float64, and return their `block_reflector`.

        R replaces the panel's upper triangle, and the reflections' vectors go to v.
        """
        return factorise_panel(a, v)

    def inner(self, a: Tensor, b: Tensor | None = None) -> Tensor:
        """Return a.T @ b in float64, with the sums of the squares of b's columns as one more row.

        None for b stands for a, and then only the lower triangle of a.T @ a is to be read.
        """
        return inner_products(a, a if b is None else b)

    def beside(self, panel: Callable[[], None], updates: Callable[[], None]) -> None:
        """Run a panel's factorisation and the updates, which share no block that either writes."""
        updates()
        panel()

    def first_failure(self, info: Tensor, infos: Tensor, diagonal: Tensor | None = None) -> None:
        """Set the whole matrix's `info` from those of its panels. NaN on a `diagonal` is a failure too."""
        never, failed = torch.iinfo(infos.dtype).max, infos > 0
        starts = torch.arange(0, len(infos) * self.plan.panel, self.plan.panel, device=infos.device)[:, None]
        first = (starts + infos).where(failed, never).amin(0)
        if diagonal is not None:
            # cuSOLVER can miss a NaN that LAPACK reports. A failed panel may hold anything.
            places = torch.arange(1, diagonal.shape[1] + 1, device=infos.device)
            nan = places.where(diagonal.isnan(), never).amin(1)
            first = nan.where(nan <= starts.where(failed, never).amin(0), first)
        info.copy_(first % never)


def order_of(pivots: Tensor, rows: int, first: int = 0) -> Tensor:
    """Return which row the swaps bring to each place, for each matrix. This waits for the device."""
    orders = []
    for swaps in pivots.tolist():
        order = list(range(rows))
        for row, other in enumerate(swaps, first):
            order[row], order[other - 1] = order[other - 1], order[row]
        orders.append(order)
    return torch.tensor(orders, device=pivots.device)


def with_rows_swapped(x: Tensor, pivots: Tensor) -> Tensor:
    """Return x with its rows in the order that the pivots give them."""
    return x.take_along_dim(order_of(pivots, x.shape[1])[..., None], 1)


def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """Return a.T @ b from copies in float64, with the sums of the squares of b's columns as one more row."""
    b = b.double()
    return torch.cat([a.double().mT @ b, b.square().sum(1, keepdim=True)], 1)


def factorise_panel(a: Tensor, v: Tensor) -> Tensor:
    """Factorise a panel in place by LAPACK or cuSOLVER, and return the `block_reflector` of its vectors v."""
    factors, scales = torch.geqrf(a.double())
    a[:, : a.shape[2]] = factors[:, : a.shape[2]]
    factors.tril_(-1).diagonal(dim1=1, dim2=2).copy_(scales != 0)
    return block_reflector(v.copy_(factors).double()).to(v.dtype)


def block_reflector(v: Tensor) -> Tensor:
    """Return the y for which I - y @ v.T is the product of the reflections along v's float64 columns.

    A column of zeros stands for no reflection. Every other one holds a 1, and so has a norm of at least 1.
    """
    gram = v.mT @ v
    gram.diagonal(dim1=1, dim2=2).clamp_(min=1).div_(2)
    return torch.linalg.solve_triangular(gram, v, upper=True, left=False)
