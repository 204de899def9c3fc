"""One `tl.dot` or `tl_dot`, on rows that run along K.

A `DotPlan` says which of Triton's modes a dot takes, and whether `tl_dot` cuts the pieces by hand. A scheme's
`corrections` are its products with a low piece. A guarded plan scales its operands, and leaves a tile that
could overflow to FMA. `CAUTIOUS` is the model of a tensor core that nobody has described. Both tiles are
multiplied by `TILE_SCALE`, so that no bfloat16 piece is subnormal.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from dotwise.emulate.numbers import Array, fma, nth_piece, round_to
from dotwise.emulate.units import accumulate, fma_chain
from dotwise.hardware import Target
from dotwise.hardware.dot_plan import DotPlan
from dotwise.numerics.schemes import FP32, TILE_PRODUCT_LIMIT, TILE_SCALE, TILE_VALUE_LIMIT, Format
from dotwise.numerics.units import CAUTIOUS


def dot(target: Target, plan: DotPlan, format: Format, a: Array, b: Array, c: Array) -> Array:
    """Return a @ b.T + c for values of that format.

    The plan applies to float32. If it is guarded, the caller has made sure that nothing `could_overflow`.
    """
    # Where the bits are unknown, the model that the bounds assume stands in.
    unit, scheme = target.modelled_unit or CAUTIOUS, plan.scheme
    if format != FP32:
        has_it = (unit is target.modelled_unit and format in unit.formats) or target.multiplies(format.name)
        return accumulate(unit, format, a, b, c) if has_it else fma_chain(a, b, c)
    if scheme is None or not scheme.pieces:
        return fma_chain(a, b, c)

    by_hand = plan.cut is not None
    if plan.mode is None:
        x, y = (
            round_to(nth_piece(each, scheme, index=0, by_hand=True), scheme.format, "truncate")
            for each in (a, b)
        )
        return fma_chain(x, y, c)
    if scheme.name == "tf32" and target.tf32_rounding != "truncate":
        scheme = replace(scheme, roundings=(target.tf32_rounding,))
    if plan.guarded:
        a, b = a * np.float32(TILE_SCALE), b * np.float32(TILE_SCALE)

    def add(i: int, j: int, total: Array) -> Array:
        cuts = (partial(nth_piece, scheme=scheme, index=index, by_hand=by_hand) for index in (i, j))
        return accumulate(unit, scheme.format, a, b, total, *cuts)

    if not scheme.corrections:
        return add(0, 0, c)
    total = np.zeros_like(c)
    for i, j in scheme.corrections:
        total = add(i, j, total)
    # What Inf leaves over is NaN, and is dropped.
    total = add(0, 0, np.where(np.isfinite(total) if by_hand else ~np.isnan(total), total, 0))
    return fma(total, np.asarray(TILE_SCALE**-2, np.float32), c) if plan.guarded else total + c


def could_overflow(a: Array, b: Array) -> bool:
    """Return whether the guard of "highest" sends these whole tiles to FMA."""
    a_max, b_max = (np.abs(x).max(initial=0) for x in (a, b))
    with np.errstate(all="ignore"):
        return not (np.maximum(a_max, b_max) < TILE_VALUE_LIMIT and a_max * b_max < TILE_PRODUCT_LIMIT)
