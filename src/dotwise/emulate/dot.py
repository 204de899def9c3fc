"""One `tl.dot` or `tl_dot`, on rows that run along K."""

from functools import partial

import numpy as np

from dotwise.emulate.numbers import Array, piece
from dotwise.emulate.units import accumulate, chain
from dotwise.hardware import Dot, Target
from dotwise.hardware.dot_plan import plan_float32
from dotwise.numerics.schemes import FP32, Format, Scheme


def dot(target: Target, scheme: Scheme, format: Format, a: Array, b: Array, c: Array) -> Array:
    """Return a @ b.T + c for values of that format.

    The scheme applies to float32, and steps up as in `tl_dot`.
    """
    unit = target.modelled_unit
    assert unit is not None
    if format != FP32:
        has_it = format in unit.formats or target.multiplies(format.name)
        return accumulate(unit, format, a, b, c) if has_it else chain(a, b, c)

    plan = plan_float32(target, scheme, Dot(a.shape[1], b.shape[1], a.shape[2]))
    assert plan.scheme is not None
    scheme, by_hand = plan.scheme, plan.cut is not None
    if not scheme.pieces:
        return chain(a, b, c)

    def add(i: int, j: int, total: Array) -> Array:
        cuts = (partial(piece, scheme=scheme, index=index, by_hand=by_hand) for index in (i, j))
        return accumulate(unit, scheme.format, a, b, total, *cuts)

    if not scheme.corrections:
        return add(0, 0, c)
    total = np.zeros_like(c)
    for i, j in scheme.corrections:
        total = add(i, j, total)
    # What Inf leaves over is NaN, and is dropped.
    return add(0, 0, np.where(np.isfinite(total) if by_hand else ~np.isnan(total), total, 0)) + c
