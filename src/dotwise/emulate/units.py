"""How each kind of tensor core adds products to an accumulator. docs/hardware.md has the evidence.

- **Truncating.** A step takes its exact products and the accumulator. A product's exponent is the sum of its
  factors', a subnormal counts at its format's least, and zeros do not count. Each addend is cut toward zero
  to F bits below the largest exponent, which is at least -133 (-132 where F = 24). The exact sum is cut
  toward zero to float32.
- **Flooring.** The products are cut to 24 bits among themselves and summed. That sum, at 31 bits, and the
  accumulator, at 24, are rounded down, added, and rounded to nearest. A product of 2^128 or more is Inf.
  Zeros are taken not to count, as on NVIDIA.
- **In pairs.** Four float32 products are added as a tree and then to the accumulator, each rounded to
  nearest, and every subnormal is flushed.
- **"ieee"** is a chain of FMA from the accumulator everywhere.

`tests/emulate/h100.npz` holds what an H100 makes of awkward values, on `mma` and `wgmma`, which agree in
every bit. The published recordings hold ordinary values, so the other NVIDIA cards are taken to behave alike:

- The sum is truncated, so it has no ties. "tf32rn" and "tf32x3" round operands away from zero, and the
  bfloat16 modes to even.
- A sum is Inf from 2^128 up, and the largest float just under. Within a step, larger products may cancel.
- Tensor cores never give -0, and "ieee" does. Subnormals are kept, as operands and as results.
- Inf and NaN follow IEEE arithmetic, with two exceptions. Inf times a value that the pieces lose is NaN. A
  NaN whose payload lies in its low 13 bits is Inf in "tf32" and "tf32x3".

Operands are rows that run along K: (matrices, M, K) and (matrices, N, K). A tensor core's `fraction_bits`,
or F, are those that an addend keeps below a step's largest exponent. Its `reach` is how far that exponent may
lie under the least normal one. A step's products fall into `groups`, which join the accumulator in turn.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dotwise.emulate.numbers import NO_EXPONENT, Array, exponents, flush, fma, power_of_two, truncate
from dotwise.numerics.schemes import FP16, FP32, TF32, Format
from dotwise.numerics.units import Unit

PANEL_K = 128
"""Operands are cut and widened this many values of K at a time, so that memory does not grow with K."""

Cut = Callable[[Array], Array]
"""A function that gives one piece of each of an operand's values."""


class Factors(NamedTuple):
    """One operand's share of a step, K first, shaped to broadcast against the other's."""

    values: Array
    exponents: Array


def k_panels(x: Array, depth: int = PANEL_K) -> Iterator[Array]:
    """Yield an operand in blocks of K."""
    return (x[..., k : k + depth] for k in range(0, x.shape[-1], depth))


def fma_chain(a: Array, b: Array, total: Array) -> Array:
    """Return total + a @ b.T, by fused multiply-adds along K."""
    for k in range(a.shape[-1]):
        total = fma(a[:, :, None, k], b[:, None, :, k], total)
    return total


def accumulate(
    unit: Unit,
    format: Format,
    a: Array,
    b: Array,
    total: Array,
    cut_a: Cut = np.asarray,
    cut_b: Cut = np.asarray,
) -> Array:
    """Return total + cut_a(a) @ cut_b(b).T as the tensor core adds it.

    A float16 total makes a truncating tensor core sum in float16.
    """
    width, step = unit.step(format) // unit.groups, _STEPS[unit.adding]
    for rows, columns in zip(k_panels(a), k_panels(b), strict=True):
        x = _factors(cut_a(rows), unit, format, width, -1)
        y = _factors(cut_b(columns), unit, format, width, -2)
        for pair in zip(x, y, strict=True):
            total = step(unit, *pair, total)
    return total


def _factors(x: Array, unit: Unit, format: Format, width: int, axis: int) -> Iterator[Factors]:
    """Yield an operand's factors for each step of `width` values of K, with zeros after its end."""
    if format == TF32:
        x = TF32.round_bits(x.view(np.int32), "truncate").view(np.float32)
    if unit.adding == "pairwise":
        x = flush(x, format)
    values = np.zeros((x.shape[-1] + -x.shape[-1] % width, *x.shape[:-1]))
    values[: x.shape[-1]] = np.moveaxis(x, -1, 0)
    values = np.expand_dims(values.reshape(-1, width, *x.shape[:-1]), axis)
    return map(Factors, values, exponents(values, format))


def _aligned_sum(products: Array, top: Array, bits: int) -> tuple[Array, Array]:
    """Add the products, each cut to `bits` below `top`.

    Return the sum in units of that place, and their scale.
    """
    scale = power_of_two(bits - top)
    products *= scale
    return np.trunc(products, out=products).sum(0), scale


def _truncating(unit: Unit, a: Factors, b: Factors, c: Array) -> Array:
    """Add one step's products to c as NVIDIA's tensor cores do. The module's docstring gives the rule."""
    sums = FP16 if c.dtype == np.float16 else FP32
    top = (a.exponents + b.exponents).max(0, initial=sums.min_exponent - unit.reach)
    top = np.maximum(top, exponents(c, sums))
    total, scale = _aligned_sum(a.values * b.values, top, unit.fraction_bits)
    total = (total + np.trunc(c * scale)) / scale
    # Adding zero makes -0 into +0, which is the only zero that a tensor core gives.
    return (total.astype(np.float16) if sums is FP16 else truncate(total)) + 0


def _flooring(unit: Unit, a: Factors, b: Factors, c: Array) -> Array:
    """Add one step's products to c by the flooring rule of the module's docstring."""
    products, top = a.values * b.values, (a.exponents + b.exponents).max(0, initial=NO_EXPONENT)
    if top.max() >= 127:
        # A product may overflow, unless the sum is Inf or NaN already.
        products[(np.abs(products) >= 2.0**128) & np.isfinite(products.sum(0) + c)] *= np.inf
    total, scale = _aligned_sum(products, top, unit.fraction_bits)
    top = np.maximum(top, exponents(c, FP32))
    total = _floor(total / scale, unit.sum_bits - top) + _floor(c, unit.fraction_bits - top)
    return (total + 0).astype(np.float32)


def _floor(x: Array, places: Array) -> Array:
    """Round down to the given number of binary places after the point."""
    scale = power_of_two(places)
    return np.floor(x * scale) / scale


def _pairwise(unit: Unit, a: Factors, b: Factors, c: Array) -> Array:
    """Add one step's products to c in pairs, as the module's docstring describes."""
    terms = flush((a.values * b.values + 0).astype(np.float32))
    while len(terms) > 1:
        terms = flush(terms[::2] + terms[1::2])
    return flush(flush(c) + terms[0])


_STEPS = {"truncating": _truncating, "flooring": _flooring, "pairwise": _pairwise}
