"""Attention and its gradients in PyTorch operations, with the products left to the caller.

Queries are taken a block at a time, so memory grows with the length unless autograd records the steps.
"""

from collections.abc import Callable, Iterator
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dotwise.ops.attention.dropout import find_kept
from dotwise.ops.attention.operands import Operands

Multiply = Callable[[Tensor, Tensor, float], Tensor]
"""Gives a @ b times a number."""

SCORES = 2**22
"""How many a block holds on a CPU, unless that leaves it under `LEAST_ROWS`. A GPU takes 16 times as many."""
LEAST_ROWS = 16


class Block(NamedTuple):
    """Some queries of every head, with all keys."""

    rows: slice
    scores: Tensor
    weights: Tensor
    logarithms: Tensor
    gains: Tensor | None
    """Dropout's factor on each weight."""

    def dropped(self, x: Tensor) -> Tensor:
        return x if self.gains is None else x * self.gains


def plain(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """PyTorch's own product, for float64."""
    return alpha * (a @ b)


def per_query(multiply: Multiply, a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """a @ b, where several heads of a share each of b."""
    return multiply(_folded(a, b.shape[-3]), b, alpha).reshape(*a.shape[:-1], b.shape[-1])


def per_key(multiply: Multiply, a: Tensor, b: Tensor, key_heads: int, alpha: float = 1.0) -> Tensor:
    """a.T @ b, summed over the heads that share a key head."""
    return multiply(_folded(a, key_heads).mT, _folded(b, key_heads), alpha)


def _folded(x: Tensor, heads: int) -> Tensor:
    return x.reshape(*x.shape[:-3], heads, x.shape[-3] // heads * x.shape[-2], x.shape[-1])


def mask_rows(mask: Tensor, rows: slice) -> Tensor:
    return mask if mask.shape[-2] == 1 else mask[..., rows, :]


def blocks(x: Operands, multiply: Multiply, heads: Tensor | None = None) -> Iterator[Block]:
    """For a sample of a call's heads, `heads` has their numbers."""
    (*batch, queries, _), keys, device = x.query.shape, x.key.shape[-2], x.query.device
    count = max(SCORES * (1 if device.type == "cpu" else 16) // (prod(batch) * keys), LEAST_ROWS)
    for first in range(0, queries, count):
        rows = slice(first, last := min(first + count, queries))
        scores, gains = per_query(multiply, x.query[..., rows, :], x.key.mT, x.factor), None
        seen = None if x.mask is None else mask_rows(x.mask, rows)
        if seen is not None:
            # A mask is added, as PyTorch adds it, so NaN under it still reaches the row.
            scores = scores + (seen if seen.is_floating_point() else torch.where(seen, 0.0, -inf).to(scores))
        if x.causal:
            scores = scores + torch.full(scores.shape[-2:], -inf, dtype=scores.dtype, device=device).triu(
                first + 1
            )
        empty = (scores == -inf).all(-1, keepdim=True)
        finite = scores.masked_fill(empty, 0)
        logarithms = finite.detach().logsumexp(-1).masked_fill(empty[..., 0], 0)
        if x.dropout:
            numbers = torch.arange(prod(batch), device=device).view(batch) if heads is None else heads
            gains = find_kept(x, numbers, range(first, last)).to(scores.dtype) * x.gain
        yield Block(rows, scores, finite.softmax(-1).masked_fill(empty, 0), logarithms, gains)


def forward(x: Operands, multiply: Multiply) -> tuple[Tensor, Tensor]:
    """The output and its logarithms."""
    parts = [
        (per_query(multiply, block.dropped(block.weights), x.value), block.logarithms)
        for block in blocks(x, multiply)
    ]
    outs, logarithms = zip(*parts, strict=True)
    padding = x.problem().pitch - x.query.shape[-2]
    return torch.cat(outs, -2), functional.pad(torch.cat(logarithms, -1), (0, padding), value=inf)


def score_slopes(block: Block, x: Operands, grad: Tensor, multiply: Multiply) -> Tensor:
    """The gradient of a block's scores, from that of its rows of the output."""
    slopes = block.dropped(per_query(multiply, grad, x.value.mT))
    return block.weights * (slopes - (block.weights * slopes).sum(-1, keepdim=True))


def backward(x: Operands, grad: Tensor, bias_grad: bool, multiply: Multiply) -> tuple[Tensor, ...]:
    """The gradients of the queries, keys, values and scores. The last is empty unless it is wanted."""
    of_queries, of_scores, heads = [], [], x.key.shape[-3]
    of_keys, of_values = torch.zeros_like(x.key), torch.zeros_like(x.value)
    for block in blocks(x, multiply):
        own = grad.narrow(-2, block.rows.start, block.weights.shape[-2])
        slopes = score_slopes(block, x, own, multiply)
        of_queries.append(per_query(multiply, slopes, x.key, x.factor))
        of_keys = of_keys + per_key(multiply, slopes, x.query[..., block.rows, :], heads, x.factor)
        of_values = of_values + per_key(multiply, block.dropped(block.weights), own, heads)
        of_scores.append(slopes if bias_grad else slopes.new_empty(*slopes.shape[:-2], 0, 0))
    return torch.cat(of_queries, -2), of_keys, of_values, torch.cat(of_scores, -2)
