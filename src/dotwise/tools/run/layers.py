"""The estimated GPU time of FlexAttention, for a prediction.

To raise a kernel is to give its TF32 dots float32's accuracy. A `Counted` describes a call that dotwise
counts and never takes: its label, its FLOPs, the reason, and whether it is out of dotwise's reach.
"""

from math import prod

import torch
from torch import Tensor

from dotwise.ops.base import Counted
from dotwise.ops.names import FLEX_ATTENTION
from dotwise.runtime.settings import torch_setting
from dotwise.runtime.shapes import format_sizes

FLEX_SHARES = {"ieee": (0.22, 0.075), "tf32": (0.2, 0.06), "16-bit": (0.5, 0.4)}
"""The shares of the card's rate that FlexAttention reaches, forward and backward.

Those for float32 are from an H200, and the others are rough.
"""
FLEX_BACKWARD = 2.5
"""The FLOPs of FlexAttention's backward pass over those of its forward pass."""
FLEX_ROUTE, FLEX_GAINS = "bf16x6", (3.7, 4.5)
"""The arithmetic of FlexAttention under the drop-in, and its gains over float32, forward and backward."""
RAISED_SLOWDOWN = 2.5
"""How many times as long FlexAttention's TF32 kernels are taken to run once they are raised."""


def flex_passes(query: Tensor, key: Tensor, value: Tensor, density: float) -> list[Counted]:
    """Describe both passes of FlexAttention, whose mask keeps that share of the blocks."""
    flops = 2 * density * prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    label = f"{format_sizes(query.shape)} by {key.shape[-2]} keys"
    tf32_library = FLEX_ATTENTION if torch_setting("cuda") == "tf32" else None

    def describe(backward: bool) -> Counted:
        ieee, tf32, narrow = (each[backward] for each in FLEX_SHARES.values())
        found = Counted(label, flops * FLEX_BACKWARD**backward, FLEX_ATTENTION, out_of_reach=True)
        if query.dtype is not torch.float32:
            return found._replace(rate=lambda rates: narrow * rates.fp16)
        return found._replace(
            rate=lambda x: ieee * x.fp32, tf32_rate=lambda x: tf32 * x.tf32, coarse=tf32_library
        )

    return [describe(backward=False), describe(backward=True)]


def flex_density(block_mask: tuple) -> float | None:
    """Return the share of the blocks that a mask keeps, or None if its tensors have no values."""
    _, _, partial, indices, full, *_ = block_mask
    if partial.is_meta:
        return 1.0 if indices.shape[-2:] == (1, 1) else None
    return int(partial.sum() + (0 if full is None else full.sum())) / max(indices.numel(), 1)
