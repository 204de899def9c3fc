"""The test of whether a product that passes as float32 would have failed, had it run in TF32.

A `Reference` holds a product's exact values and worst-case bounds, in float64. `error` is each element's own
error, and `rounding` what the result's type may add to it. A scheme's `splitting_bound` is the error that
cutting the operands into its pieces may cause. The statistical bound is a tighter one, which is worked out
for a sample of the elements.
"""

import torch
from torch import Tensor

from dotwise.numerics.bounds import splitting_bound
from dotwise.numerics.schemes import FP32, SCHEMES, Scheme
from dotwise.testing.sample import FEWEST_ELEMENTS
from dotwise.testing.statistical import statistical_bound
from dotwise.testing.worst_case import Reference

ROUNDED, TRUNCATED = SCHEMES["tf32rn"], SCHEMES["tf32"]

CLEAR = 2
"""The factor by which TF32's loss must exceed the bound, since its additions err too."""
UNLIKE = 8
"""The factor over the result's own error at which a loss counts, though it only just exceeds the bound."""


def would_pass_tf32(reference: Reference, error: Tensor, rounding: Tensor) -> bool:
    """Return whether TF32 could have passed too. That is False where TF32 is allowed, or loses nothing."""
    scheme = reference.scheme
    if reference.operands.format != FP32:
        return False
    if scheme.pieces and splitting_bound(scheme) >= splitting_bound(ROUNDED):
        return False
    return any(_passes(reference, _loss(reference, each), error, rounding) for each in (ROUNDED, TRUNCATED))


def _loss(reference: Reference, scheme: Scheme) -> Tensor:
    """Return the error of each element, if the additions were exact."""
    a, b, *_ = reference.operands
    cut_a, cut_b = (
        scheme.format.round_bits(x.view(torch.int32), scheme.roundings[0]).view(torch.float32) for x in (a, b)
    )
    loss = (cut_a - a).double() @ cut_b.double() + a.double() @ (cut_b - b).double()
    return loss.abs().nan_to_num(0, 0).expand_as(reference.exact)


def _passes(reference: Reference, loss: Tensor, error: Tensor, rounding: Tensor) -> bool:
    """Return whether a result with these errors from a TF32 rounding could stay within both bounds."""
    if not loss.any() or (loss > CLEAR * (reference.bound + rounding)).any():
        return False
    bound = statistical_bound(reference, loss - rounding, FEWEST_ELEMENTS).minimum(reference.bound) + rounding
    beyond = loss > bound
    return not ((loss > CLEAR * bound).any() or loss[beyond].norm() > UNLIKE * error[beyond].norm())
