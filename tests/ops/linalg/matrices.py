"""Matrices that defeat a naive Gram matrix, each a function of a shape and a device."""

import torch
from torch import linalg


def normal(shape, device):
    return torch.randn(shape, device=device)


def with_spectrum(least):
    def make(shape, device):
        (*batch, rows, columns), order = shape, min(shape[-2:])
        u, v = (linalg.qr(normal((*batch, each, order), device).double())[0] for each in (rows, columns))
        return (u * torch.logspace(0, least, order, device=device, dtype=u.dtype) @ v.mT).float()

    return make


def changed(change):
    def make(shape, device):
        change(a := normal(shape, device))
        return a

    return make


def of_low_rank(shape, device):
    return normal((*shape[:-1], 25), device) @ normal((*shape[:-2], 25, shape[-1]), device)


def embedded(block, shape, device):
    """The block, followed on the diagonal by random values of its own size."""
    block, a = torch.tensor(block, device=device), torch.zeros(shape, device=device)
    rows, columns = block.shape
    a[..., :rows, :columns], a[..., rows:, columns:] = block, normal(a[..., rows:, columns:].shape, device)
    a[..., rows:, columns:] *= block.abs().max() / 1000
    return a


MATRICES = {
    "normal": normal,
    "rank 25": of_low_rank,
    "condition 1e5": with_spectrum(-5),
    "condition 1e12": with_spectrum(-12),
    "zero columns": changed(lambda a: a[..., ::3].zero_()),
    "zero rows": changed(lambda a: a[..., 40:, :].zero_()),
    "repeated columns": changed(lambda a: a[..., 100:200].copy_(a[..., :100])),
    "ones": changed(lambda a: a.fill_(1)),
    "zeros": changed(lambda a: a.zero_()),
    "1e30": changed(lambda a: a.mul_(1e30)),
    "1e-30": changed(lambda a: a.mul_(1e-30)),
    "graded columns": changed(lambda a: a.mul_(torch.logspace(-30, 30, a.shape[-1], device=a.device))),
    "Kahan's": changed(lambda a: a.fill_(-1).triu_().diagonal(dim1=-2, dim2=-1).fill_(1)),
}


def skew(q):
    """The furthest that an element of q.T @ q lies from the identity's."""
    return (q.double().mT @ q.double() - torch.eye(q.shape[-1], device=q.device)).abs().max()
