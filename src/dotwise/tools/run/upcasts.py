"""Find the float32 products of 16-bit values, which PyTorch could multiply as they were.

`TORCH_START` is the time of PyTorch's kernel on the smallest problem.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.runtime.cost import TORCH_START
from dotwise.runtime.dtypes import FLOATS_OF_16_BITS

SAMPLE = 64
"""The rows and the columns of an operand that are looked at."""


def hold_16_bit_values(factors: Sequence[Tensor]) -> bool:
    """Return whether a sample of both float32 operands fits one 16-bit type."""
    if not factors or any(x.dtype is not torch.float32 or x.ndim < 2 or not x.numel() for x in factors):
        return False
    samples = [x[(0,) * (x.ndim - 2)][:SAMPLE, :SAMPLE].cpu() for x in factors]
    # Zeros, ones and other whole numbers fit as well, and say nothing of where they came from.
    if any(torch.equal(x, x.round()) for x in samples):
        return False
    return any(all(torch.equal(x.to(type).float(), x) for x in samples) for type in FLOATS_OF_16_BITS)


def narrow_time(flops: float, factors: Sequence[Tensor], gpu: Gpu) -> float:
    """Estimate the seconds of `torch.mm(..., out_dtype=torch.float32)` on the 16-bit operands."""
    a, b = factors
    moved = 2 * (a.numel() + b.numel()) + 2 * flops / a.shape[-1]
    return TORCH_START + max(flops / gpu.rates.fp16, moved / gpu.rates.memory) / gpu.sms
