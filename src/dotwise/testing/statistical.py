"""A tighter bound, which a correct kernel keeps unless its roundings conspire. docs/bounds.md derives it.

Whatever errs in one direction is computed from the operands. Only the rest is treated as chance. The bound is
given for a `Sample`: some elements of the result, each with its row and column. An element's `norm` is the
root of the sum of its products' squares, and its `span` the most that a partial sum can be. `U` is float32's
unit roundoff, and a binade is the values between two neighbouring powers of two.

A `Unit` is the model of a tensor core, and `TRITON_UNITS` lists those that Triton's kernels reach. A step is
the products that it adds at once, and each addend keeps `fraction_bits` below the step's largest exponent. A
scheme's `steps` say how long the main product stays in the tensor core before it joins a rounded float32 sum.

A format is `narrow` if its range is smaller than float32's. A row is scaled to just under 2^ROW_TOP, and its
faint values are those whose pieces lose bits. A level's `fast` scheme is the one that it takes where that
beats PyTorch. `TILE_DEPTH` is the greatest K that `tl_dot` takes in pieces at "highest".
"""

from dataclasses import replace
from math import log, sqrt
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from dotwise.emulate.numbers import Array
from dotwise.numerics.bounds import U, guard_share, splitting_bound, step_bound, units_for
from dotwise.numerics.schemes import FP32, ROW_TOP, SCHEMES, TILE_DEPTH, Level, Scheme
from dotwise.numerics.units import HOPPER, TRITON_UNITS, Unit
from dotwise.testing.sample import MOST_PRODUCTS, Sample, take_sample
from dotwise.testing.worst_case import Reference

FALSE_ALARMS = 1e-9
"""The greatest chance that one call fails a correct result."""

LANES = 64
"""A kernel may keep up to this many interleaved sums."""

BINADES = 8
"""Partial sums that are this many powers of two under the largest round too finely to drift."""

BINADE_MARGIN = 1 + 2.0**-6
"""A sum of pieces may pass a power of two that the exact sum stays this far under."""


def statistical_bound(reference: Reference, error: Tensor, most: int = MOST_PRODUCTS) -> Tensor:
    """Return the bound of the elements whose error is the most suspect, and Inf for the others."""
    bound = torch.full_like(error, torch.inf)
    least = _chance(reference, torch.maximum(reference.exact.abs(), reference.norm), reference.norm)
    suspect = error > least + reference.underflow
    if suspect.any():
        rank = error / (least + reference.relative * reference.exact.abs())
        sample = take_sample(reference.operands, suspect, rank, most)
        found = torch.from_numpy(_bound_of(sample, reference, sample.of(error)))
        bound.put_(sample.places, found.to(bound.device))
    return bound


def _bound_of(sample: Sample, reference: Reference, error: Array) -> Array:
    """Return each sampled element's bound: the part that is chance, and the biases that its operands
    allow."""
    products, norm = sample.products, sample.of(reference.norm)
    c = 0 if sample.c is None else np.abs(sample.c)
    sums = np.pad(products.cumsum(1), ((0, 0), (1, 0)))
    span = np.maximum.reduce([np.ptp(sums, axis=1), _largest_lane(products), norm]) + c
    bound = _chance(reference, span, norm) + sample.of(reference.underflow)
    if scheme := _in_unit(reference):
        bound += _unit_bias(scheme, sample, sums, c, isinstance(reference.precision, Level))
        if reference.operands.format == FP32:
            bound += _splitting_bias(scheme, sample, bound < error)
            faint = _faint(sample.rows, scheme) | _faint(sample.columns, scheme)
            bound += guard_share(reference.operands.k) * np.abs(sums[:, -1]) * faint
    beyond = bound < error
    bound[beyond] += _drift(products[beyond], span[beyond])
    return bound


def _in_unit(reference: Reference) -> Scheme | None:
    """Return the least accurate scheme that may have gone through a tensor core."""
    if reference.scheme.pieces:
        return reference.scheme
    return reference.precision.fast if isinstance(reference.precision, Level) else None


def _chance(reference: Reference, span: Any, norm: Any) -> Any:
    """Return Hoeffding's bound for K additions of at most `span`, and for the products' own roundings."""
    spread = sqrt(2 * log(2 * max(reference.exact.numel(), 1) / FALSE_ALARMS))
    scheme, each = _in_unit(reference), U
    if scheme and reference.operands.format == FP32:
        # Two uniform roundings. They leave room for a kernel that scales its operands before they are cut.
        each += min(splitting_bound(scheme), 2.0 ** (1 - scheme.format.bits)) / sqrt(6)
    return spread * (sqrt(reference.operands.k + 1) * U * span + each * norm)


def _faint(x: Array, scheme: Scheme) -> Array:
    """Return whether each row holds a value that is too small beside its largest for the scheme's pieces."""
    size = np.abs(x, dtype=np.float64)
    return ((size > 0) & (size < size.max(1, keepdims=True) * scheme.faint * 2.0 ** (1 - ROW_TOP))).any(1)


def _largest_lane(products: Array) -> Array:
    """Return each element's largest partial sum, were its terms added in interleaved lanes and then as a
    tree."""
    lanes = (
        np.pad(products, ((0, 0), (0, -products.shape[1] % LANES))).reshape(len(products), -1, LANES).sum(1)
    )
    largest = np.zeros(len(lanes))
    while lanes.shape[1] > 1:
        largest = np.maximum(largest, np.abs(lanes).max(1))
        lanes = np.add(*np.split(lanes, 2, axis=1))
    return largest


def _unit_bias(scheme: Scheme, sample: Sample, sums: Array, c: Array | int, is_level: bool = False) -> Array:
    """Return the worst that each step can lose of the partial sum that it really meets."""
    format, size = scheme.format, np.abs(sample.products).sum(1) + c
    units = units_for(format)
    step = max(step_bound(unit, format) for unit in units)
    if format.narrow and scheme.steps:
        kinds = [(scheme.steps, unit) for unit in TRITON_UNITS if format in unit.formats]
        # At "highest", `tl_dot` keeps a whole tile's sum in Hopper's tensor core.
        kinds += [(TILE_DEPTH // HOPPER.step(format), HOPPER)] * is_level
        stays = (
            np.minimum(steps * step * size, _short_stays(replace(scheme, steps=steps), sample, unit) + U * c)
            for steps, unit in kinds
        )
        return np.maximum.reduce(list(stays))
    # The partial sum is cut only beside a larger product, and `size` pays for that.
    each = max((step_bound(unit, format) - 2.0**-unit.fraction_bits) / unit.step(format) for unit in units)
    both_ways = (np.abs(partial) + np.reshape(c, (-1, 1)) for partial in (sums, sums[:, -1:] - sums))
    binades = (np.ldexp((x > 0) / 2, np.frexp(x * BINADE_MARGIN)[1]).sum(1) for x in both_ways)
    return step * size + each * np.maximum(*binades)


def _short_stays(scheme: Scheme, sample: Sample, unit: Unit) -> Array:
    """Return the truncation's bias where the main product restarts in each block of K, and the corrections do
    not."""
    width, main = unit.step(scheme.format), sample.first_products(scheme)
    steps = np.pad(main, ((0, 0), (0, -main.shape[1] % width))).reshape(len(main), -1, width)
    sums, depth = np.pad(steps.sum(2).cumsum(1), ((0, 0), (1, 0))), unit.block_depth(scheme) // width
    # A block may start at any step, and the step at its end may be the first that is added.
    starts = sliding_window_view(np.pad(sums, ((0, 0), (depth, depth)), "edge"), 2 * depth, axis=1)[:, 1:-1]
    met = np.maximum(*(np.abs(starts - each[..., None]).max(2) for each in (sums[:, :-1], sums[:, 1:])))
    largest = np.maximum(met, np.abs(steps).max(2))
    small = np.ptp(np.pad((sample.products - main).cumsum(1), ((0, 0), (1, 0))), axis=1) * steps.shape[1]
    small += depth * 2.0 ** (1 - scheme.format.bits) * np.abs(main).sum(1)
    return step_bound(unit, scheme.format) * (largest.sum(1) + len(scheme.corrections) * small)


def _splitting_bias(scheme: Scheme, sample: Sample, wanted: Array) -> Array:
    """Return the largest error that the pieces of this scheme, or of a more accurate one, have on these
    operands."""
    if not wanted.any():
        return np.zeros(len(wanted))
    others = [
        each for each in SCHEMES.values() if each.pieces and splitting_bound(each) <= splitting_bound(scheme)
    ]
    to_even = replace(scheme, roundings=tuple("even" for _ in scheme.roundings))
    return np.maximum.reduce([np.abs(sample.splitting_error(each)) for each in {scheme, to_even, *others}])


def _drift(products: Array, span: Array) -> Array:
    """Return what the products lose together when each is rounded to the last place of a partial sum.

    That is not chance where they are all alike, or all too small to count.
    """
    top = np.ldexp(1.0, np.frexp(span)[1] - FP32.bits)[:, None]
    places = (top * 2.0**-binade for binade in range(BINADES))
    lost = ((np.rint(products / place) * place - products).cumsum(1) for place in places)
    return sum((each.max(1, initial=0) - each.min(1, initial=0) for each in lost), np.zeros(len(span)))
