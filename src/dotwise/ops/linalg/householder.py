"""QR factorisation by blocks of Householder's reflections. It takes any rank, and has LAPACK's signs.

`steps` does each operation on blocks: by our kernels, by PyTorch's, or as an estimate.

A panel's reflections multiply to I - y @ v.T, where v holds their vectors. A leaf is as many columns as our
own kernel factorises at once. `steps.beside` runs two steps at the same time.
"""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from dotwise.ops.linalg.steps import Steps, block_reflector
from dotwise.runtime.shapes import round_up
from dotwise.split.operand import VECTOR_FLOATS


def factorise(steps: Steps, q: Tensor | None, r: Tensor, a: Tensor, dtype: torch.dtype) -> None:
    """Write a's factors into q and r. The work is in that dtype, and in float32 runs on our products.

    Each panel is factorised while the columns to its right get the last one's reflections.
    """
    (count, rows, columns), plan = a.shape, steps.plan
    # Every column starts on 16 bytes, as a product in place needs.
    work = a.new_empty((count, columns, round_up(rows, VECTOR_FLOATS)), dtype=dtype).mT[:, :rows].copy_(a)
    order, blocks = min(rows, columns), list[tuple[Tensor, Tensor]]()
    panels = list(pairwise([*range(0, order, plan.panel), order]))

    def factorise_panel(start: int, end: int) -> None:
        panel = work[:, start:, start:end]
        v = panel.new_zeros(panel.mT.shape).mT
        blocks.append((v, _by_leaves(steps, panel, v) if plan.leaf else steps.reflect(panel, v)))

    factorise_panel(*panels[0])
    for (start, end), (_, next_end) in pairwise(panels):
        _apply(steps, work[:, start:, end:next_end], *blocks[-1])
        rest = partial(_apply, steps, work[:, start:, next_end:], *blocks[-1])
        steps.beside(partial(factorise_panel, end, next_end), rest)
    _apply(steps, work[:, panels[-1][0] :, order:], *blocks[-1])
    r.copy_(work[:, : r.shape[1]]).triu_()
    if q is not None:
        product = q.zero_() if q.dtype == dtype else torch.zeros_like(q, dtype=dtype)
        product.diagonal(dim1=1, dim2=2).fill_(1)
        for (start, _), (v, y) in zip(reversed(panels), reversed(blocks), strict=True):
            _apply(steps, product[:, start:, start:], y, v)
        q.copy_(product)


def _by_leaves(steps: Steps, panel: Tensor, v: Tensor) -> Tensor:
    """Factorise a panel a leaf at a time, write its vectors to v, and return their y."""
    for start in range(0, panel.shape[2], steps.plan.leaf):
        end = start + steps.plan.leaf
        vectors = v[:, start:, start:end]
        _apply(steps, panel[:, start:, end:], vectors, steps.reflect(panel[:, start:, start:end], vectors))
    return block_reflector(v)


def _apply(steps: Steps, c: Tensor, left: Tensor, right: Tensor) -> None:
    """Multiply c by I - left @ right.T, in place."""
    if not c.numel():
        return
    if c.dtype == torch.float64:
        c.baddbmm_(left, torch.bmm(right.mT, c), alpha=-1)
        return
    steps.update(inner := c.new_zeros(len(c), right.shape[2], c.shape[2]), right.mT, c, sign=1.0)
    steps.update(c, left, inner)
