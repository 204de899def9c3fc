"""Check a product against its error bounds or a target's bits, and word the failure.

A `Reference` holds a product's exact values and worst-case bounds, in float64. `whereabouts`, `likeness` and
`other_bits` return words on where the wrong elements lie, and on what mistake they resemble.

An element is `unbounded` if a correct result need not be finite there. `hand_back` gives a result as the
caller's kind of array.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dotwise.emulate.operands import Values, read_operands, read_tensor
from dotwise.emulate.product import check_block
from dotwise.emulate.targets import MODELLED_TARGETS, find_modelled, find_named
from dotwise.hardware import devices
from dotwise.numerics.judge import element_errors, rounding_of, same_values
from dotwise.numerics.schemes import FP32, lookup
from dotwise.testing import diagnosis
from dotwise.testing.bits import differing_bits
from dotwise.testing.power import would_pass_tf32
from dotwise.testing.statistical import statistical_bound
from dotwise.testing.worst_case import Reference

_TOO_WEAK = (
    "this case cannot tell {!r} from TF32, which could pass it too, with a result of shape {} and K = {}; "
    "use more rows and columns, a shorter K, operands of both signs, and a float32 result"
)


def error_bound(a: Values, b: Values, *, precision: str, c: Values | None = None) -> Values:
    """Return how far each element of a float32 a @ b + c can be from the exact one, on any input and any
    target.

    It is float64, and Inf where the element is not finite or need not be.
    """
    reference = _reference(a, b, c, precision)
    finite = (reference.exact.abs() + reference.bound <= FP32.largest) & ~reference.unbounded
    return reference.operands.hand_back(torch.where(finite, reference.bound, torch.inf), a)


def assert_matmul_close(
    actual: Tensor | np.ndarray,
    a: Tensor | np.ndarray,
    b: Tensor | np.ndarray,
    *,
    precision: str,
    c: Tensor | np.ndarray | None = None,
    target: str | None = None,
    block_k: int | None = None,
    statistical: bool = True,
) -> None:
    """Raise AssertionError unless `actual` can be a @ b + c, computed at that level or scheme.

    Each element must be within `error_bound`, and within a `statistical` bound that fails a correct result
    once in 10^9 calls at most. A 16-bit `actual` is allowed one rounding more. Inf and NaN must stand where
    IEEE arithmetic puts them. It warns if the precision is finer than TF32, and TF32 could have passed too.

    With a `target` it must have the bits of `dotwise.emulate.matmul`, to which `block_k` is passed.
    At a level, the bits of any dot that `tl_dot` may take there will do. A target whose bits are unknown
    gets the bounds alone.
    """
    __tracebackhide__ = True
    reference = _reference(a, b, c, precision)
    operands, actual = reference.operands, read_tensor("actual", actual, torch.float64)
    if actual.shape != operands.shape:
        raise ValueError(
            f"actual has shape {tuple(actual.shape)}; it must be that of a @ b, {operands.shape}"
        )
    if target is None and block_k is not None:
        raise ValueError(
            "block_k only changes the bits, so it needs a target; the bounds hold for any blocks"
        )
    actual = actual.to(operands.a.device).reshape(operands.matrices)
    with np.errstate(all="ignore"):
        if target is None or find_named(target).name not in MODELLED_TARGETS:
            failure = _outside_bounds(reference, actual, statistical)
            if statistical and not failure and would_pass_tf32(reference, *_measure(reference, actual)):
                warnings.warn(_TOO_WEAK.format(precision, operands.shape, operands.k), stacklevel=2)
        else:
            failure = _other_bits(reference, actual, target, block_k)
    if failure:
        raise AssertionError("\n".join(line for line in failure if line))


def _reference(a: Any, b: Any, c: Any, precision: str) -> Reference:
    chosen = lookup(precision)
    operands = read_operands(a, b, c, chosen)
    return Reference(operands if devices.has_float64(operands.a.device) else operands.to("cpu"), chosen)


def _measure(reference: Reference, actual: Tensor) -> tuple[Tensor, Tensor]:
    """Return each element's error, and what its type's rounding may add.

    Inf and NaN err by nothing or by Inf.
    """
    exact, values, type = reference.exact, actual.double(), torch.finfo(actual.dtype)
    excused = reference.unbounded & ~values.isfinite()
    excused |= values.isinf() & (values.sign() * exact + reference.bound > type.max)
    return torch.where(excused, 0, element_errors(values, exact)), rounding_of(actual)


def _outside_bounds(reference: Reference, actual: Tensor, statistical: bool) -> list[str]:
    """Return the lines that describe the elements outside their bounds, or none if all are within."""
    error, rounding = _measure(reference, actual)
    bound, kind, least = reference.bound + rounding, "worst-case", ""
    if statistical and not (error > bound).any():
        bound = statistical_bound(reference, error - rounding) + rounding
        kind = "statistical"
        least = "At least "
    if not (wrong := error > bound).any():
        return []
    rank, name = error / bound, reference.precision.name
    return [
        f"{least}{_count(wrong)} outside the {kind} bound of {name!r}, with K = {reference.operands.k}.",
        _worst(reference, actual, reference.exact, wrong, rank),
        diagnosis.whereabouts(wrong),
        diagnosis.likeness(reference, actual, wrong, rank),
    ]


def _other_bits(reference: Reference, actual: Tensor, name: str, block_k: int | None) -> list[str]:
    """Return the lines that describe how a result differs from a target's bits, or none if it has them."""
    target, precision, operands = find_modelled(name), reference.precision, reference.operands
    check_block(block_k, precision)
    wrong, expected = differing_bits(actual, operands, target, precision, block_k)
    if not wrong.any():
        # What the guard recomputes has no fixed bits, and is held to the bound alone.
        same = same_values(actual, expected)
        return [] if same.all() else _outside_bounds(reference, actual, statistical=False)
    error, rounding = _measure(reference, actual)
    rank = (error / (reference.bound + rounding)).nan_to_num(0, torch.inf)
    looks = diagnosis.other_bits(operands, actual, wrong, target, precision)
    if _outside_bounds(reference, actual, statistical=True):
        looks += " " * bool(looks) + diagnosis.likeness(reference, actual, wrong, rank)
    return [
        f"{_count(wrong)} not the bits of {precision.name!r} on {name}, with K = {operands.k}.",
        _worst(reference, actual, expected, wrong, rank),
        diagnosis.whereabouts(wrong),
        looks or "It is within the bounds, so only the order of the additions may differ.",
    ]


def _count(wrong: Tensor) -> str:
    count = int(wrong.sum())
    return f"{count} of {wrong.numel()} elements {'is' if count == 1 else 'are'}"


def _worst(reference: Reference, actual: Tensor, expected: Tensor, wrong: Tensor, rank: Tensor) -> str:
    """Return a sentence on the wrong element with the highest `rank`, which is its error over its bound."""
    place = torch.where(wrong, rank, -1).argmax()
    index = tuple(map(int, np.unravel_index(int(place), reference.operands.shape)))
    seen, wanted, units = (x.take(place).item() for x in (actual, expected, rank))
    return f"The worst is at {index}: {seen:.9g} for {wanted:.9g}, an error of {units:.3g} times its bound."
