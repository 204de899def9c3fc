"""Matrices, and LAPACK's bound on each element of a residual, stated apart from the library's own judge."""

import torch

import dotwise
from dotwise.numerics.bounds import U
from dotwise.ops.linalg.cases import NAMES, conditioned

BLOCKED = list(NAMES.values())
"""The kinds whose algorithms go by blocks on our products alone."""

N = 388
"""Three blocks and a ragged one."""


def definite(device, n=N, condition=1e3):
    return conditioned(n, condition, True, device)


def general(device, n=N, condition=1e3):
    return conditioned(n, condition, False, device)


def triangle(device, n=N, upper=False):
    """Well conditioned with any diagonal."""
    x = torch.randn(n, n, device=device) / n + torch.diag(1 + torch.rand(n, device=device))
    return x.triu() if upper else x.tril()


def spoiled(x, upper, unit=False):
    """With NaN wherever it must not be read."""
    read = torch.ones_like(x, dtype=torch.bool)
    return x.where(read.triu(int(unit)) if upper else read.tril(-unit), torch.nan)


def powers(n, span, device):
    return 2.0 ** torch.randint(-span, span + 1, (n,), device=device).float()


def both(function, *arguments, scheme="fp16x3", **options):
    """Ours and PyTorch's, which have the same shapes, strides and types."""
    theirs = function(*arguments, **options)
    with dotwise.enabled(scheme):
        ours = function(*arguments, **options)
    for x, y in zip(*([each] if torch.is_tensor(each) else each for each in (ours, theirs)), strict=True):
        assert (x.shape, x.stride(), x.dtype) == (y.shape, y.stride(), y.dtype)
    return ours, theirs


def assert_product(expected, *factors):
    """One factorisation or triangular solve lies between each two of the factors."""
    product, size = (
        torch.einsum(_chain(len(factors)), *map(each, factors))
        for each in (torch.Tensor.double, lambda x: x.double().abs())
    )
    terms = (factors[0].shape[-1] + 1) * U
    allowed = ((1 + terms / (1 - terms)) ** (len(factors) - 1) - 1) * size + 2.0**-126
    assert size.isfinite().all()
    assert ((product - expected).abs() / allowed).max() <= 1


def _chain(count):
    letters = "ijkl"
    return ",".join(f"...{letters[i : i + 2]}" for i in range(count)) + f"->...i{letters[count]}"


def unpacked(lu, pivots):
    """The permutation, taken into the first factor, and the second."""
    p, lower, upper = torch.lu_unpack(lu.double(), pivots)
    return p @ lower, upper


def residual(expected, *factors):
    return (torch.linalg.multi_dot([x.double() for x in factors]) - expected).norm().item()
