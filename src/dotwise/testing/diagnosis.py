"""Say what a wrong result looks like.

A `Reference` holds a product's exact values and worst-case bounds, in float64. `wrong` marks the elements
that fail, and `rank` is each one's error over its bound.

An element's `norm` is the root of the sum of its products' squares. A scheme's `corrections` are its products
with a low piece.
"""

from math import log

import numpy as np
import torch
from torch import Tensor

from dotwise.emulate.numbers import Array
from dotwise.emulate.operands import Operands
from dotwise.hardware import Target
from dotwise.numerics.bounds import splitting_bound
from dotwise.numerics.schemes import DOT_SCHEMES, FP32, LEVELS, SCHEMES, Level, Scheme
from dotwise.testing.bits import differing_bits
from dotwise.testing.sample import FEWEST_ELEMENTS, take_sample
from dotwise.testing.worst_case import Reference

_LOOKS = {
    SCHEMES["tf32"]: "TF32's error, with the operands truncated as by 'tf32'",
    SCHEMES["tf32rn"]: "TF32's error, with the operands rounded as by 'tf32rn' or to float16",
    LEVELS["medium"].promised_scheme: "bfloat16's error",
    SCHEMES["bf16x3"]: "the error of 'bf16x3'",
}
"""The words for the error of each scheme that a kernel may have used by mistake."""
SAMPLE = 64
"""The most wrong elements that are looked at."""
FEW = 4
"""Fewer elements than this could fit a cause by chance."""
EXPLAINED = 0.4
"""A cause is named if it leaves no more than this share of the error."""
BLOCKS = (16, 32, 64, 128, 256)
"""The depths of tile that are tried as the cause of other bits."""


def likeness(reference: Reference, actual: Tensor, wrong: Tensor, rank: Tensor) -> str:
    """Return a sentence on the known mistake that the wrong elements look like, or "" if there is none."""
    error = actual.double() - reference.exact
    if not (comparable := wrong & error.isfinite() & (reference.norm > 0)).any():
        return ""
    for name in ("bfloat16", "float16") if actual.dtype.itemsize >= FP32.itemsize else ():
        type, values = getattr(torch, name), actual[comparable]
        close = error[comparable].abs() <= torch.finfo(type).eps * values.abs()
        if len(values) >= FEW and close.all() and (values.to(type) == values).all():
            return f"Its values were rounded to {name}. If that is meant, pass it in that type."
    sample = take_sample(reference.operands, comparable, rank, SAMPLE)
    errors = {scheme: sample.splitting_error(scheme) for scheme in _LOOKS}
    causes = {
        f"This has {_LOOKS[scheme]}.": each for scheme, each in errors.items() if scheme != reference.scheme
    }
    own = errors.get(reference.scheme, 0)
    seen, norm = sample.of(error), sample.of(reference.norm)
    if len(seen) >= FEW:
        for sign, what in ((-1, "left out"), (1, "counted twice")):
            left = _unexplained((seen - own) / norm, sign * sample.products.T / norm)
            k = int(left.argmin())
            if left[k] < EXPLAINED / 2:
                return f"It looks as if the term at k = {k} were {what}."
    left = _unexplained(seen / norm, np.stack(list(causes.values())) / norm)
    if left.min() < EXPLAINED:
        return list(causes)[left.argmin()]
    return _by_size(reference, error)


def _unexplained(seen: Array, causes: Array) -> Array:
    """Return the share of the error that each cause leaves.

    An offset that many elements share counts as bias.
    """
    left = np.linalg.norm(seen - causes, axis=1) / np.linalg.norm(seen)
    if len(seen) < FEWEST_ELEMENTS or not seen.std():
        return left
    return np.minimum(left, (seen - causes).std(1) / seen.std())


def _by_size(reference: Reference, error: Tensor) -> str:
    """Return a sentence on the scheme whose error is about as large as the typical one here."""
    typical = (error.abs() / reference.norm).nanmedian().item()
    for scheme, looks in _LOOKS.items():
        # The errors of two roundings have a median of about a fifth of their bound.
        coarser = not reference.scheme.pieces or splitting_bound(scheme) > splitting_bound(reference.scheme)
        if coarser and typical > 0 and abs(log(typical / (splitting_bound(scheme) / 5))) < log(3):
            return f"This has about {looks.partition(',')[0]} in size."
    return "No precision errs like this."


def whereabouts(wrong: Tensor) -> str:
    """Return words that name the row or the column that several wrong elements share, if they share one."""
    *_, rows, columns = wrong.nonzero().T
    for name, places, size in (("row", rows, wrong.shape[-2]), ("column", columns, wrong.shape[-1])):
        if len(places) > 1 and size > 1 and (places == places[0]).all():
            return f"All of them lie in {name} {int(places[0])}."
    return ""


def other_bits(
    operands: Operands, actual: Tensor, wrong: Tensor, target: Target, asked: Level | Scheme
) -> str:
    """Return words on whether the wrong elements have the bits of another precision, or of another tile
    depth."""
    if operands.format != FP32 or actual.dtype.itemsize < FP32.itemsize:
        return ""
    sample = take_sample(operands, wrong, torch.zeros_like(actual), FEWEST_ELEMENTS)
    rows, columns = torch.from_numpy(sample.rows)[:, None], torch.from_numpy(sample.columns)[:, :, None]
    seen = torch.from_numpy(sample.of(actual))[:, None, None]
    c = None if sample.c is None else torch.from_numpy(sample.c)[:, None, None]
    few = Operands(rows, columns, c, FP32, seen.shape)
    by_blocks = isinstance(asked, Level) or (asked.name in DOT_SCHEMES and asked.corrections)
    options = {f"block_k={block}": (asked, block) for block in BLOCKS if by_blocks and block < operands.k}
    others = {f"precision={name!r}": (each, None) for name, each in DOT_SCHEMES.items() if each != asked}
    for option, (other, block) in (options | others).items():
        if not differing_bits(seen, few, target, other, block)[0].any():
            return f"These are the bits of {option}."
    return ""
