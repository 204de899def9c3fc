"""`dotwise.matmul` at a named scheme, on rows that run along K: its scales, blocks of K and guard."""

from functools import partial
from typing import NamedTuple

import numpy as np

from dotwise.emulate.numbers import Array, exponents, piece
from dotwise.emulate.units import Cut, accumulate, panels
from dotwise.hardware import Target
from dotwise.numerics.bounds import guard_share
from dotwise.numerics.schemes import FP32, MAX_SHIFT, NEAR_OVERFLOW, ROW_TOP, Scheme
from dotwise.ops.gemm.plan import fixed_plan


class Notes(NamedTuple):
    """One value to a row."""

    shift: Array
    faint: Array
    terms: Array
    finite: Array
    weight: Array


def multiply(target: Target, scheme: Scheme, a: Array, b: Array, c: Array | None) -> tuple[Array, Array]:
    """a @ b.T + c, and which elements the guard recomputes. Their float64 sums have no fixed order."""
    x, y = _take_notes(a, scheme), _take_notes(b, scheme)
    total = _scaled_product(target, scheme, a, b, x.shift, y.shift)
    y = Notes(*(each.swapaxes(1, 2) for each in y))
    product = _unscale(total, x.shift, y.shift)

    judged = np.abs(product if c is None else product + c - c)
    faint = np.minimum(x.faint, y.weight) + np.minimum(y.faint, x.weight)
    loss = np.where((x.terms > 0) & (y.terms > 0), faint * scheme.loss, 0).astype(np.float32)
    share = np.float32(guard_share(a.shape[-1]))
    sound = (_unscale(loss * (1 / share), x.shift, y.shift) <= judged) & (judged < NEAR_OVERFLOW)
    single = ((x.terms == 1) | (y.terms == 1)) & scheme.exact_single_terms
    redone = ~(x.finite & y.finite & (sound | single))
    if (redone | single).any():
        parts = (p.astype(np.float64) @ q.swapaxes(1, 2) for p, q in zip(panels(a), panels(b), strict=True))
        exact = sum(parts, np.zeros(product.shape)).astype(np.float32)
        product = np.where(redone, exact, np.where(single, exact + 0, product))
    return product if c is None else product + c, redone


def _take_notes(x: Array, scheme: Scheme) -> Notes:
    top = np.zeros((*x.shape[:-1], 1), np.float32)
    for part in panels(x):
        top = np.maximum(top, np.abs(part).max(-1, keepdims=True))
    shift = np.minimum(ROW_TOP - 1 - exponents(top, FP32), MAX_SHIFT)
    terms, strong, total = np.zeros((3, *top.shape))
    for part in panels(x):
        terms += (part != 0).sum(-1, keepdims=True)
        size = np.abs(np.ldexp(part, shift))
        strong += (size >= scheme.faint).sum(-1, keepdims=True)
        total += (np.floor(size) + 1).sum(-1, keepdims=True)
    weight = np.where(terms > strong, total // 2**ROW_TOP + 1, np.inf)
    return Notes(shift, terms - strong, terms, np.isfinite(top), weight)


def _scaled_product(
    target: Target, scheme: Scheme, a: Array, b: Array, a_shift: Array, b_shift: Array
) -> Array:
    def cut(shift: Array, index: int) -> Cut:
        return lambda x: piece(np.ldexp(x, shift), scheme, index)

    assert target.unit is not None
    add = partial(accumulate, target.unit, scheme.format)
    total = corrections = zeros = np.zeros((*a.shape[:2], b.shape[1]), np.float32)
    if scheme.steps is None:
        return add(a, b, zeros, cut(a_shift, 0), cut(b_shift, 0))
    depth = fixed_plan(scheme, target).tile.depth
    for x, y in zip(panels(a, depth), panels(b, depth), strict=True):
        total = total + add(x, y, zeros, cut(a_shift, 0), cut(b_shift, 0))
        for i, j in scheme.corrections:
            corrections = add(x, y, corrections, cut(a_shift, i), cut(b_shift, j))
    return total + corrections * np.float32(1 / scheme.lift)


def _unscale(x: Array, a_shift: Array, b_shift: Array) -> Array:
    """In two halves, as the kernels do, so that a subnormal result is rounded as there."""
    half = (a_shift >> 1) + (b_shift >> 1)
    return np.ldexp(np.ldexp(x, -half), half - a_shift - b_shift)
