"""Gram matrices in float64, and the QR factorisation of a tall matrix by their Cholesky factors.

The Gram matrix of x is x.T @ x. A product of two float32 values is exact in float64, and never overflows or
underflows there. A Gram matrix squares the condition number, but 2^-53 is under the square of float32's
2^-24.
"""

import torch
from torch import Tensor

BLOCK = 256
"""Products with a triangle go by this many columns, and skip the rest."""
NUDGE = 2.0**-25
"""The norm of the noise that gives a matrix full rank, relative to each column's."""


def gram(x: Tensor) -> Tensor:
    """Return x.T @ x, of which only the lower triangle is complete."""
    if len(blocks := _blocks(x)) == 1:
        return torch.bmm(x.mT, x)
    found = x.new_zeros(len(x), x.shape[2], x.shape[2])
    for start, end in blocks:
        torch.bmm(x[..., start:].mT, x[..., start:end], out=found[:, start:, start:end])
    return found


def times_upper(x: Tensor, upper: Tensor) -> Tensor:
    """Return x @ upper, column-major, for an upper triangular matrix."""
    found = x.new_empty(x.mT.shape).mT
    for start, end in _blocks(x):
        torch.bmm(x[..., :end], upper[:, :end, start:end], out=found[..., start:end])
    return found


def _blocks(x: Tensor) -> list[tuple[int, int]]:
    """Return the ranges of columns that a product takes in turn. A small matrix is taken whole."""
    rows, columns = x.shape[1:]
    step = BLOCK if len(x) * rows * columns >= 2**25 else columns
    return [(start, start + step) for start in range(0, columns, step)]


def orthogonalise(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Factorise finite matrices of any rank, with at least twice as many rows as columns.

    It returns x, s and r in float64, where x @ inverse(s) is orthonormal and its product with r is a. Both s
    and r are upper triangular, and a column of zeros has one in r too. The host never waits.
    """
    x, (rows, columns) = a.double(), a.shape[1:]
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    x[:, : 2 * columns].addcmul_(_noise(2 * columns, columns, x), or_one(norms))
    # The shift outweighs the Gram matrix's rounding errors. It leaves a condition number of about 100.
    first = gram(x)
    first.diagonal(dim1=1, dim2=2).mul_(1 + 2.0**-51 * (columns + (rows * columns) ** 0.5))
    first = torch.linalg.cholesky_ex(first)[0].mT
    identity = torch.eye(columns, dtype=x.dtype, device=x.device)
    x = times_upper(x, torch.linalg.solve_triangular(first, identity, upper=True))
    second = torch.linalg.cholesky_ex(gram(x))[0].mT
    return x, second, (second @ first).mul_(norms > 0)


def _noise(rows: int, columns: int, like: Tensor) -> Tensor:
    """Return the same pseudo-random matrix at every call. A generator would disturb a CUDA graph."""
    places = torch.arange(1, rows * columns + 1, dtype=like.dtype, device=like.device)
    return places.sin_().mul_(2**30).frac_().mul_(NUDGE * (3 / rows) ** 0.5).view(rows, columns)


def or_one(norms: Tensor) -> Tensor:
    """Return the norms with 1 in place of 0, to divide by."""
    return norms.where(norms != 0, 1)
