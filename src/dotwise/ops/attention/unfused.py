"""Attention and its gradients in PyTorch operations, with the products left to the caller.

Queries are taken a block at a time, so memory grows with the length unless autograd records the steps.
Throughout, `x` holds a call's query, key, value, mask and options.

A slope is the gradient of a score.
"""

from collections.abc import Callable, Iterator
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dotwise.numerics.attention import LSE_ROUNDING
from dotwise.ops.attention.dropout import find_kept
from dotwise.ops.attention.operands import Operands

Multiply = Callable[[Tensor, Tensor, float], Tensor]
"""A function that gives a @ b times a number."""

SCORES = 2**22
"""The scores in a block on a CPU, unless that leaves it under `LEAST_ROWS`. A GPU takes 16 times as many."""
LEAST_ROWS = 16


class Block(NamedTuple):
    """Some queries of every head, with all keys."""

    rows: slice
    scores: Tensor
    weights: Tensor
    lse: Tensor
    gains: Tensor | None
    """Dropout's factor on each weight."""
    hidden: Tensor | None
    """The scores that a causal mask hides."""
    partial: Tensor | None = None
    """The rows whose saved log-sum-exp counts keys that this call lacks."""
    out: Tensor | None = None
    """The saved output, over all of those keys."""

    def dropped(self, x: Tensor) -> Tensor:
        """Apply this block's dropout to a tensor shaped like its scores."""
        return x if self.gains is None else x * self.gains

    def seen(self, x: Tensor) -> Tensor:
        """Zero what a causal mask hides in a tensor shaped like this block's scores."""
        return x if self.hidden is None else x.masked_fill(self.hidden, 0)


def plain(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """Return alpha * a @ b by PyTorch's own product, for float64."""
    return alpha * (a @ b)


def per_query(multiply: Multiply, a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """Return a @ b, where several heads of a share each head of b."""
    return multiply(_folded(a, b.shape[-3]), b, alpha).reshape(*a.shape[:-1], b.shape[-1])


def per_key(multiply: Multiply, a: Tensor, b: Tensor, key_heads: int, alpha: float = 1.0) -> Tensor:
    """Return a.T @ b, summed over the heads that share a key head."""
    return multiply(_folded(a, key_heads).mT, _folded(b, key_heads), alpha)


def _folded(x: Tensor, heads: int) -> Tensor:
    """Join the tokens of the query heads that share a key head, so that the number left is `heads`."""
    return x.reshape(*x.shape[:-3], heads, x.shape[-3] // heads * x.shape[-2], x.shape[-1])


def mask_rows(mask: Tensor, rows: slice) -> Tensor:
    """Return a mask's part for these queries. A mask of one row serves them all."""
    return mask if mask.shape[-2] == 1 else mask[..., rows, :]


def blocks(
    x: Operands, multiply: Multiply, heads: Tensor | None = None, saved: tuple[Tensor, Tensor] | None = None
) -> Iterator[Block]:
    """Yield the softmax in blocks of queries.

    `heads` numbers a sample of a call's heads, and `saved` is a forward pass's output and log-sum-exp.
    """
    (*batch, queries, _), keys, device = x.query.shape, x.key.shape[-2], x.query.device
    count = max(SCORES * (1 if device.type == "cpu" else 16) // (prod(batch) * keys), LEAST_ROWS)
    for first in range(0, queries, count):
        rows = slice(first, last := min(first + count, queries))
        scores, gains = per_query(multiply, x.query[..., rows, :], x.key.mT, x.factor), None
        seen = None if x.mask is None else mask_rows(x.mask, rows)
        if seen is not None:
            # A mask is added, as PyTorch adds it, so NaN under it still reaches the row.
            scores = scores + (seen if seen.is_floating_point() else torch.where(seen, 0.0, -inf).to(scores))
        hidden = None
        if x.causal:
            hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=device).triu(first + 1)
            scores = scores.masked_fill(hidden, -inf)
        empty = (scores == -inf).all(-1, keepdim=True)
        finite = scores.masked_fill(empty, 0)
        lse = finite.detach().logsumexp(-1).masked_fill(empty[..., 0], 0)
        if x.dropout:
            numbers = torch.arange(prod(batch), device=device).view(batch) if heads is None else heads
            gains = find_kept(x, numbers, range(first, last)).to(scores.dtype) * x.gain
        block = Block(rows, scores, finite.softmax(-1).masked_fill(empty, 0), lse, gains, hidden)
        block = block if saved is None else _as_part_of(block, *saved)
        yield block._replace(weights=block.seen(block.weights))


def _as_part_of(block: Block, out: Tensor, lse: Tensor) -> Block:
    """Normalise by the saved `lse` each row for which it covers more keys than this call has."""
    lse = lse[..., block.rows]
    gap, rounding = block.lse - lse, (lse.abs() + 1) * LSE_ROUNDING
    partial = ((gap.abs() > rounding) & (rounding < 1))[..., None]
    weights = torch.where(partial, (block.scores - lse[..., None]).exp(), block.weights)
    return block._replace(weights=weights, partial=partial, out=out[..., block.rows, :])


def forward(x: Operands, multiply: Multiply) -> tuple[Tensor, Tensor]:
    """Return the output and its log-sum-exp."""
    value = _held_back(x, x.value)
    parts = [
        (per_query(multiply, block.dropped(block.weights), value), block.lse) for block in blocks(x, multiply)
    ]
    outs, lse = zip(*parts, strict=True)
    out, padding = torch.cat(outs, -2), x.problem().pitch - x.query.shape[-2]
    if x.causal:
        out = out + _from_earlier_keys(x, x.value)
    return out, functional.pad(torch.cat(lse, -1), (0, padding), value=inf)


def score_slopes(block: Block, x: Operands, grad: Tensor, multiply: Multiply) -> Tensor:
    """Return the gradient of a block's scores, from that of its rows of the output."""
    slopes = block.seen(block.dropped(per_query(multiply, grad, x.value.mT)))
    mean = (block.weights * slopes).sum(-1, keepdim=True)
    if block.partial is not None and block.out is not None:
        mean = torch.where(block.partial, (grad * block.out).sum(-1, keepdim=True), mean)
    return block.seen(block.weights * (slopes - mean))


def backward(
    x: Operands,
    grad: Tensor,
    bias_grad: bool,
    multiply: Multiply,
    saved: tuple[Tensor, Tensor] | None = None,
    numbers: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return the gradients of the queries, keys, values and scores. The last is empty unless it is wanted.

    `saved` and the heads' `numbers` are as for `blocks`.
    """
    of_queries, of_scores, heads = [], [], x.key.shape[-3]
    of_keys, of_values = torch.zeros_like(x.key), torch.zeros_like(x.value)
    query, key = _held_back(x, x.query), _held_back(x, x.key)
    for block in blocks(x, multiply, numbers, saved):
        own = grad.narrow(-2, block.rows.start, block.weights.shape[-2])
        slopes = score_slopes(block, x, own, multiply)
        of_queries.append(per_query(multiply, slopes, key, x.factor))
        of_keys = of_keys + per_key(multiply, slopes, query[..., block.rows, :], heads, x.factor)
        of_values = of_values + per_key(multiply, block.dropped(block.weights), _held_back(x, own), heads)
        of_scores.append(slopes if bias_grad else slopes.new_empty(*slopes.shape[:-2], 0, 0))
    of_query = torch.cat(of_queries, -2)
    if x.causal:
        # A query or a key that is not finite has slopes of 0 or NaN, so what it adds is NaN.
        of_query = of_query + 0 * _from_earlier_keys(x, x.key)
        of_keys = of_keys + 0 * _from_later_queries(x, x.query)
        of_values = of_values + _from_later_queries(x, grad)
    return of_query, of_keys, of_values, torch.cat(of_scores, -2)


def _held_back(x: Operands, tokens: Tensor) -> Tensor:
    """Zero Inf and NaN under a causal mask, where a hidden weight's zero would spread them to every token."""
    return torch.where(tokens.abs() < inf, tokens, 0) if x.causal else tokens


def _specials(tokens: Tensor) -> Tensor:
    """Keep only the Inf and NaN of a tensor, with zeros elsewhere."""
    return torch.where(tokens.abs() < inf, 0, tokens)


def _from_earlier_keys(x: Operands, tokens: Tensor) -> Tensor:
    """Sum for each query the Inf and NaN that were held back, of the keys or values that it sees."""
    sums = functional.pad(_specials(tokens), (0, 0, 0, x.query.shape[-2] - tokens.shape[-2])).cumsum(-2)
    return sums.repeat_interleave(x.query.shape[-3] // tokens.shape[-3], -3)


def _from_later_queries(x: Operands, tokens: Tensor) -> Tensor:
    """Sum for each key the Inf and NaN that were held back, of the queries or gradients that see it."""
    *batch, heads, keys, _ = x.key.shape
    shared = _specials(tokens).reshape(*batch, heads, -1, *tokens.shape[-2:]).sum(-3)
    return functional.pad(shared.flip(-2).cumsum(-2).flip(-2), (0, 0, 0, keys - tokens.shape[-2]))
