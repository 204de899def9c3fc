"""Solves with triangles, by halving: nearly all of the work is then in large products.

`steps` does each operation on blocks: by our kernels, by PyTorch's, or as an estimate. A leaf is a triangle
small enough for one kernel, and `SWAPS_PER_LAUNCH` is the most rows that one launch swaps.

`steps.update(c, a, b)` subtracts a @ b from c. `steps.pointwise` runs a function, whose time is estimated
from the number of `values` that it moves.
"""

import torch
from torch import Tensor

from dotwise.ops.linalg.plan import SWAPS_PER_LAUNCH
from dotwise.ops.linalg.steps import Steps


def solve_in_place(steps: Steps, t: Tensor, b: Tensor, upper: bool = False, unit: bool = False) -> None:
    """Solve t @ x = b, and write x over b. With `unit`, t's diagonal counts as ones."""
    leaf, rows = steps.plan.leaf, t.shape[1]
    if rows <= leaf:
        return steps.substitute(t, b, upper, unit)
    half = -(-rows // (2 * leaf)) * leaf
    first, second = (slice(half), slice(half, None))[:: -1 if upper else 1]
    solved, rest = b[:, first], b[:, second]
    solve_in_place(steps, t[:, first, first], solved, upper, unit)
    steps.update(rest, t[:, second, first], solved)
    solve_in_place(steps, t[:, second, second], rest, upper, unit)


def swap_rows(steps: Steps, b: Tensor, pivots: Tensor, first: int, backwards: bool = False) -> None:
    """Exchange the rows from `first` on with those that any number of pivots name, or undo that."""
    for start in range(0, pivots.shape[1], SWAPS_PER_LAUNCH)[:: -1 if backwards else 1]:
        steps.swap(b, pivots[:, start : start + SWAPS_PER_LAUNCH], first + start, backwards)


def swapped_order(steps: Steps, pivots: Tensor, backwards: bool) -> Tensor:
    """Return the rows' numbers after the swaps, so that wide rows move only once.

    Float32 holds them exactly.
    """
    order = pivots.new_empty((*pivots.shape, 1), dtype=torch.float32)
    steps.pointwise(
        lambda: order.copy_(torch.arange(pivots.shape[1], device=pivots.device)[:, None]), values=0
    )
    swap_rows(steps, order, pivots, 0, backwards)
    return order
