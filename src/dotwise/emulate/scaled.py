"""`dotwise.matmul` at a named scheme, on rows that run along K: its scales, blocks of K and guard.

A row's shift is the exponent of the power of two by which the split scales it. The guard recomputes in
float64 each element that the pieces cannot give within its bound. A scheme's `corrections` are its products
with a low piece, whose sum is divided by its `low_piece_scale`. Its `steps` is None if it has a single
product.
"""

from functools import partial

import numpy as np
import torch

from dotwise.emulate.numbers import Array, nth_piece
from dotwise.emulate.units import PANEL_K, Cut, accumulate, k_panels
from dotwise.hardware import Target
from dotwise.numerics.schemes import Scheme
from dotwise.split import host


def multiply(target: Target, scheme: Scheme, a: Array, b: Array, c: Array | None) -> tuple[Array, Array]:
    """Return a @ b.T + c, and which elements the guard recomputes. Their float64 sums have no fixed order."""
    x, y = (host.row_statistics(torch.from_numpy(each), scheme, PANEL_K) for each in (a, b))
    total = _scaled_product(target, scheme, a, b, x.shift.numpy(), y.shift.numpy())
    product = host.unscale(torch.from_numpy(total), x.shift, y.columns.shift).numpy()

    # The kernels judge what they have stored, with the bias taken off again.
    judged = torch.from_numpy(product if c is None else product + c - c)
    single, redone = (each.numpy() for each in host.judge_elements(judged, x, y.columns, a.shape[-1], scheme))
    if (redone | single).any():
        parts = (
            p.astype(np.float64) @ q.swapaxes(1, 2) for p, q in zip(k_panels(a), k_panels(b), strict=True)
        )
        exact = sum(parts, np.zeros(product.shape)).astype(np.float32)
        product = np.where(redone, exact, np.where(single, exact + 0, product))
    return product if c is None else product + c, redone


def _scaled_product(
    target: Target, scheme: Scheme, a: Array, b: Array, a_shift: Array, b_shift: Array
) -> Array:
    """Return the sums of the pieces' products in the kernels' order, with both operands' scales still on."""

    def cut(shift: Array, index: int) -> Cut:
        return lambda x: nth_piece(np.ldexp(x, shift), scheme, index)

    assert target.unit is not None
    add = partial(accumulate, target.unit, scheme.format)
    total = corrections = zeros = np.zeros((*a.shape[:2], b.shape[1]), np.float32)
    if scheme.steps is None:
        return add(a, b, zeros, cut(a_shift, 0), cut(b_shift, 0))
    depth = target.unit.block_depth(scheme)
    for x, y in zip(k_panels(a, depth), k_panels(b, depth), strict=True):
        total = total + add(x, y, zeros, cut(a_shift, 0), cut(b_shift, 0))
        for i, j in scheme.corrections:
            corrections = add(x, y, corrections, cut(a_shift, i), cut(b_shift, j))
    return total + corrections * np.float32(1 / scheme.low_piece_scale)
