"""Each scheme's error bound, as docs/bounds.md derives it.

For every element, |computed - exact| <= relative_bound * (|A| @ |B|) + underflow_bound.

A **scheme** cuts each value into pieces of a narrower format, and multiplies those. Its `corrections` are its
products with a low piece, and its `steps` say how long its main product stays in the tensor core. Where a row
is scaled, its largest value lies just under 2^ROW_TOP. A value is **faint** if it is so small beside that one
that its pieces lose bits, which costs a scaled sum at most the scheme's `loss`. The **guard** recomputes the
elements that faint values may have spoiled.

A `Unit` is the model of one kind of tensor core, in which an addend keeps `fraction_bits` below a step's
largest exponent. `TRITON_UNITS` lists the units that Triton's kernels reach, and `VENDOR_ONLY_UNITS` those
that only the vendor's libraries use. Faint values may cost an element `GUARD_SHARE * min(K, GUARD_TERMS)` of
itself.
"""

from math import ceil

from dotwise.numerics.schemes import FP32, GUARD_SHARE, GUARD_TERMS, ROW_TOP, Format, Scheme
from dotwise.numerics.units import TRITON_UNITS, VENDOR_ONLY_UNITS, Unit

U = 2.0**-FP32.bits
"""Float32's unit roundoff."""

COMPLEX_FACTOR = 2**0.5
"""Each part of a complex product keeps the bound for twice as many terms, and its modulus this times that."""


def relative_bound(scheme: Scheme, k: int, unit: Unit | None = None) -> float:
    """Return the bound for sums of `k` terms on that tensor core, or on the worst that is known."""
    if not scheme.pieces or k == 0:
        return k * U
    if unit is None:
        return max(relative_bound(scheme, k, each) for each in TRITON_UNITS)

    splitting, adding, growth = _parts(scheme, k, unit, scheme.steps)
    # A faint value's pieces may be out of proportion to it, and are added up like the others.
    excess = 2.0 ** (scheme.format.min_exponent - scheme.format.bits + ROW_TOP) / scheme.loss
    guard = guard_share(k) * (1 + excess * growth)
    return (splitting + adding + guard) / (1 - guard) if guard < 1 else float("inf")


def dot_bound(scheme: Scheme, k: int, unit: Unit | None = None, exact_operands: bool = False) -> float:
    """Return the bound of one `tl_dot`, relative to |A| @ |B| + |acc|, with no underflow or overflow.

    `exact_operands` are in the scheme's format already, so that only the additions err.
    """
    if not scheme.pieces:
        return (1 + k * U) * (1 + U) - 1
    if unit is None:
        return max(dot_bound(scheme, k, each, exact_operands) for each in TRITON_UNITS)
    splitting, adding, _ = _parts(scheme, k, unit, None)
    return adding if exact_operands else splitting + adding


def guard_share(k: int) -> float:
    """Return the relative error that faint values may cause in a sum of `k` terms before it is recomputed."""
    return GUARD_SHARE * min(k, GUARD_TERMS)


def underflow_bound(k: int) -> float:
    """Return what a sum of `k` terms can lose below float32's least normal number, in any scheme."""
    return k * 2.0 ** (FP32.min_exponent - FP32.bits + 1)


def units_for(format: Format) -> set[Unit]:
    """Return every kind of tensor core that may get values of that format, from any library."""
    return {*TRITON_UNITS, *(unit for unit in VENDOR_ONLY_UNITS if format in unit.formats)}


def step_bound(unit: Unit, format: Format) -> float:
    """Return what one step of a tensor core can lose, relative to the magnitudes that it adds."""
    return (unit.step(format) + 1) * 2.0**-unit.fraction_bits + 2 * U


def truncation_share(scheme: Scheme, depth: int, unit: Unit) -> float:
    """Return the share of a sum that is given back for truncation, in blocks of `depth` terms.

    Sums of mixed signs lose 0.37u for each step on Hopper and 0.27u on Ampere, and sparse ones less.
    docs/bounds.md says why it fits in the bound.
    """
    known = scheme.steps and unit.adding == "truncating" and unit.evidence == "recorded"
    return 3 / 8 * U * depth / unit.step(scheme.format) if known else 0.0


def splitting_bound(scheme: Scheme) -> float:
    """Return the relative error that a scheme's pieces cause in a product, before anything is added."""
    left = _leftovers(scheme)
    size = [1 + left[0], *left[:-1]]
    dropped = sum(size) ** 2 - size[0] ** 2 - sum(size[i] * size[j] for i, j in scheme.corrections)
    return 2 * left[-1] + left[-1] ** 2 + dropped


def _parts(scheme: Scheme, k: int, unit: Unit, longest_stay: int | None) -> tuple[float, float, float]:
    """Return the relative errors of splitting, of adding, and of adding a term of any size."""
    left = _leftovers(scheme)
    size = [1 + left[0], *left[:-1]]
    corrections = sum(size[i] * size[j] for i, j in scheme.corrections)
    step, steps = step_bound(unit, scheme.format), ceil(k / unit.step(scheme.format))
    stay = min(steps, longest_stay or steps)
    main = (1 + stay * step) * (1 + ceil(steps / stay) * U) - 1
    small = len(scheme.corrections) * steps * step * (1 + main)
    adding = main * (size[0] ** 2 + corrections) + small * corrections
    return splitting_bound(scheme), adding, main + small


def _leftovers(scheme: Scheme) -> list[float]:
    """Return the most that remains of a value, relative to it, after each piece is taken off."""
    leftovers, depth = [], -1
    for rounding in scheme.roundings:
        depth += scheme.format.bits + (rounding != "truncate")
        leftovers.append(2.0**-depth if depth < FP32.bits else 0.0)
    return leftovers
