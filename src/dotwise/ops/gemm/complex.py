"""A complex product as one real product of twice the depth and twice the width.

A's rows are read as they lie, real and imaginary parts in turn. Each value of B becomes the block [[re, im],
[-im, re]], so that the result's parts come out in turn too. A `Strided` is a tensor's shape, strides and
alignment.
"""

import torch
from torch import Tensor

from dotwise.ops.gemm.problem import Problem, describe
from dotwise.runtime.shapes import Strided, contiguous_strides


def as_real(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the real operands for complex matrices, or batches of them.

    A conjugate view of A costs no copy.
    """
    a, b = _unexpanded(a), _unexpanded(b)
    conjugate = a.is_conj()
    a = (a.conj() if conjugate else a).resolve_neg()
    rows = torch.view_as_real(a if a.stride(-1) == 1 else a.contiguous()).flatten(-2)

    re, im = b.real, b.imag
    block = ((re, im), (im, -re) if conjugate else (-im, re))
    # The copy runs the way that B does.
    if along_k := b.stride(-2) == 1:
        block = ((block[0][0].mT, block[1][0].mT), (block[0][1].mT, block[1][1].mT))
    *outer, inner = block[0][0].shape
    copy = torch.empty(*outer, 2, inner, dtype=b.dtype, device=b.device)
    for place, pair in enumerate(block):
        torch.complex(*pair, out=copy[..., place, :])
    columns = torch.view_as_real(copy).flatten(-2).flatten(-3, -2)
    return rows, columns.mT if along_k else columns


def add_bias(result: Tensor, bias: Tensor) -> Tensor:
    """Return result + bias.

    PyTorch's addition first multiplies a complex bias by 1 + 0j, which turns Inf into NaN.
    """
    if not result.is_complex():
        return result + bias
    return torch.complex(result.real + bias.real, result.imag + bias.imag)


def real_problem(a: tuple[int, ...], b: tuple[int, ...]) -> Problem:
    """Describe the real product that stands for complex operands of these shapes."""
    b = b if len(b) > 1 else (*b, 1)
    shapes = (*a[:-1], 2 * a[-1]), (*b[:-2], 2 * b[-2], 2 * b[-1])
    return describe(*(Strided(shape, contiguous_strides(shape)) for shape in shapes))


def _unexpanded(x: Tensor) -> Tensor:
    """Drop the repeats of a broadcast batch, so that a repeated matrix is copied once."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride()[:-2])]
