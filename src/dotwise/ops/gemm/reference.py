"""Every scheme in plain PyTorch operations, for devices that run no kernels.

Scales, pieces and guard are the kernels'. The sums are taken in float64, which none of PyTorch's settings
coarsen, so the result shows a scheme's own error without that of a matrix unit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.numerics.bounds import guard_share
from dotwise.numerics.schemes import MAX_SHIFT, NEAR_OVERFLOW, ROW_TOP, Format, Rounding, Scheme


class Rows(NamedTuple):
    """An operand that is split along its last dimension. All but `pieces` have one value to a row."""

    pieces: list[Tensor]
    scale: Tensor
    faint: Tensor
    terms: Tensor
    finite: Tensor
    weight: Tensor


def multiply(a: Tensor, b: Tensor, scheme: Scheme) -> Tensor:
    """a @ b for float32 tensors of two or more dimensions."""
    if not scheme.pieces:
        return _in_float64(a, b)
    x, y = split(a, scheme), split(b.mT, scheme)
    total = x.pieces[0] @ y.pieces[0].mT
    for i, j in scheme.corrections:
        total += x.pieces[i] @ y.pieces[j].mT
    result = (total / (x.scale * y.scale.mT)).float()

    faint = x.faint.double().minimum(y.weight.mT) + y.faint.mT.double().minimum(x.weight)
    loss = scheme.loss * faint * ((x.terms > 0) & (y.terms.mT > 0))
    sound = loss <= total.abs() * guard_share(a.shape[-1])
    sound &= x.finite & y.finite.mT & (result.abs() < NEAR_OVERFLOW)
    if scheme.exact_single_terms:
        sound &= (x.terms != 1) & (y.terms.mT != 1)
    return result if sound.all() else torch.where(sound, result, _in_float64(a, b))


def split(x: Tensor, scheme: Scheme) -> Rows:
    top = x.abs().amax(-1, keepdim=True)
    scale = torch.exp2((ROW_TOP - torch.frexp(top).exponent).clamp(max=MAX_SHIFT).double())
    rest = x * scale.float()
    nonzero = x != 0
    faint = (nonzero & (rest.abs() < scheme.faint)).sum(-1, keepdim=True)
    total = (rest.abs().floor().double() + 1).sum(-1, keepdim=True)
    weight = torch.where(faint > 0, total // 2**ROW_TOP + 1, torch.inf)
    pieces = []
    for index, rounding in enumerate(scheme.roundings):
        piece = round_to(rest, scheme.format, rounding)
        pieces.append(piece.double() / scheme.lift**index)
        rest = (rest - piece) * scheme.lift
    return Rows(pieces, scale, faint, nonzero.sum(-1, keepdim=True), top.isfinite(), weight)


def round_to(x: Tensor, format: Format, rounding: Rounding) -> Tensor:
    """Finite float32 values rounded to the format, still as float32."""
    if format.narrow:
        return x.half().float()
    return format.round_bits(x.view(torch.int32), rounding).view(torch.float32)


def _in_float64(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() @ b.double()).float()


def widened(x: Tensor) -> Tensor:
    """In float64, or complex128."""
    return x.to(torch.promote_types(x.dtype, torch.float64))
