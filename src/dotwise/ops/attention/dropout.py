"""Dropout in PyTorch operations, with the same random numbers as in the kernels.

Each query and each key gets a random odd int32, its **code**. A weight is kept if the product of its two
codes, wrapped to 32 bits, reaches a threshold. `x` holds a call's query, key, value, mask and options.
"""

import torch
from torch import Tensor

from dotwise.numerics.attention import SPLITMIX64_FACTORS, dropout_threshold
from dotwise.ops.attention.operands import Operands


def with_seed(x: Operands) -> Operands:
    """Return the operands with a seed if they need one.

    It comes from the device's generator, as graphs and checkpoints expect.
    """
    if not x.dropout or x.seed is not None:
        return x
    return x._replace(seed=torch.randint_like(x.query.new_empty((), dtype=torch.int64), 2**62))


def find_kept(x: Operands, heads: Tensor, rows: range) -> Tensor:
    """Return which weights of those queries dropout keeps.

    `heads` has each head's number, in the shape of the scores' leading dimensions.
    """
    assert x.seed is not None
    queries, keys = (
        torch.arange(*each, device=heads.device) for each in ((rows.start, rows.stop), x.key.shape[-2:-1])
    )
    codes = _draw_codes(x.seed, heads[..., None] * x.query.shape[-2] + queries)
    return codes[..., None] * _draw_codes(x.seed, -keys - 1) >= dropout_threshold(x.dropout)


def _draw_codes(seed: Tensor, numbers: Tensor) -> Tensor:
    """Hash the seed with each of these numbers into an odd int32."""
    x = numbers * SPLITMIX64_FACTORS[0] + seed
    for shift, mixer in zip((30, 27), SPLITMIX64_FACTORS[1:], strict=True):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * mixer
    return (x >> 32).int() | 1
