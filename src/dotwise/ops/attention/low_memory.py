"""The backward pass of attention when the pieces do not fit in memory.

It takes PyTorch's fused kernel, or with dropout unfused steps on a sixteenth of the heads at a time.

`x` holds a call's query, key, value, mask and options. `saved` has the forward pass's output and log-sum-exp,
and the output's gradient.
"""

from math import inf

import torch
from torch import Tensor

from dotwise.ops.attention import unfused
from dotwise.ops.attention.arguments import Arguments
from dotwise.ops.attention.baselines import guess_baseline
from dotwise.ops.attention.operands import Operands, Saved, result_layouts
from dotwise.ops.attention.problem import BIAS_PITCH
from dotwise.runtime.compat import sdpa
from dotwise.runtime.shapes import round_up

PARTS = 16
"""The number of chunks into which the unfused backward pass splits the batch or the heads."""


def backward(x: Operands, saved: Saved, tokens_first: bool, multiply: unfused.Multiply) -> tuple[Tensor, ...]:
    """Run PyTorch's fused kernel if it can take the call, or else unfused steps on a few heads at a time."""
    layouts = result_layouts(x, saved, tokens_first)
    if found := _by_fused_kernel(x, saved):
        # The fourth result is the bias's gradient, which is empty unless it is wanted.
        bias_shape, _ = layouts[3]
        found = (*found[:3], found[3] if saved.bias_grad else x.query.new_empty(bias_shape))
        return tuple(
            each if each.stride() == strides else each.new_empty_strided(shape, strides).copy_(each)
            for each, (shape, strides) in zip(found, layouts, strict=True)
        )
    results = tuple(x.query.new_empty_strided(*each) for each in layouts)
    numbers = torch.arange(x.problem().heads, device=x.query.device).view(x.query.shape[:-2])
    axis = max(range(x.key.ndim - 2), key=x.key.size)
    size = x.key.size(axis)
    for start in range(0, size, length := -(-size // PARTS)):

        def part(each: Tensor, start: int = start) -> Tensor:
            # A key head stands for a group of query heads, and a mask may be broadcast.
            group = each.size(axis) // size
            return each.narrow(axis, start * group, min(length, size - start) * group) if group else each

        mask = None if x.mask is None else part(x.mask)
        own = x._replace(query=part(x.query), key=part(x.key), value=part(x.value), mask=mask)
        forward = part(saved.out), part(saved.lse)
        found = unfused.backward(own, part(saved.grad), saved.bias_grad, multiply, forward, part(numbers))
        for result, each in zip(results, found, strict=True):
            part(result).copy_(each)
    return results


def _by_fused_kernel(x: Operands, saved: Saved) -> tuple[Tensor, ...] | None:
    """Run PyTorch's fused backward kernel. Return None with dropout, or if no kernel fits the call."""
    query, key, value, mask = x[:4]
    if x.dropout or query.ndim != 4 or (saved.bias_grad and not query.is_cuda):
        return None
    given = Arguments(query, key, value, enable_gqa=query.shape[1] != key.shape[1])
    if guess_baseline(given, query.device.type) != "fused":
        return None
    queries, keys = query.shape[-2], key.shape[-2]
    if mask is not None:
        # The kernel reads a bias in aligned rows.
        bias = query.new_empty(*mask.shape[:-1], round_up(keys, BIAS_PITCH))[..., :keys]
        bias.copy_(mask if mask.is_floating_point() else torch.where(mask, 0.0, -inf))
        mask = bias.expand(*query.shape[:2], queries, keys)
    padded = query.is_cuda and not torch.version.hip
    lse = saved.lse if padded else saved.lse[..., :queries].contiguous()
    out = saved.out.transpose(1, 2).contiguous().transpose(1, 2)
    operands = query, key, value
    return sdpa.fused_backward(saved.grad, operands, mask, (out, lse), saved.bias_grad, x.causal, x.scale)
