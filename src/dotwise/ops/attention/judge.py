"""Attention in float64, and the magnitudes that its bound multiplies, as in docs/bounds.md.

A `Judge` holds both. `x` holds a call's query, key, value, mask and options. A slope is the gradient of a
score. A block is some queries with all keys. Its rows are `partial` if their saved log-sum-exp counts keys
that this call lacks. `x.factor` scales the scores, and `x.gain` the weights that dropout keeps.

A judge's `pick` takes the judged elements from a whole result. Its `slack` is what underflow may add to the
bound, and it skips what is not `comparable`. Its `parts` are one magnitude for each term of the bound.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.attention import attention_bound
from dotwise.numerics.bounds import underflow_bound
from dotwise.numerics.judge import Judge
from dotwise.numerics.schemes import FP32, IEEE
from dotwise.ops.attention import unfused
from dotwise.ops.attention.operands import Operands

FLUSHED = 2.0 ** (FP32.min_exponent + 4)
"""A weight under this may be lost, since exponentials give no subnormal numbers."""
VANISHED = -120
"""A score so far under its row's log-sum-exp has no weight in float32."""


_per_query, _per_key = partial(unfused.per_query, unfused.plain), partial(unfused.per_key, unfused.plain)


def judge_pass(
    x: Operands,
    grad: Tensor | None,
    bias_grad: bool,
    scores: int | None = None,
    saved: tuple[Tensor, Tensor] | None = None,
) -> list[Judge]:
    """Return a judge of the output, or with its `grad` a judge of each gradient.

    They hold whole key heads, evenly spread: at least one, and as many as fit a budget of `scores`. A `saved`
    output and log-sum-exp may count further keys.
    """
    problem = x.problem()
    count = (
        problem.key_heads * scores // int(problem._replace(causal=False).scores)
        if scores
        else problem.key_heads
    )
    chosen = torch.linspace(
        0, problem.key_heads - 1, min(max(count, 1), problem.key_heads), dtype=torch.float64
    )
    places = torch.unravel_index(chosen.round().long().to(x.query.device), x.key.shape[:-2])

    def pick(each: Tensor) -> Tensor:
        return each.detach().unflatten(-3, (x.key.shape[-3], -1))[places]

    numbers = torch.arange(problem.heads, device=x.query.device).view(*x.query.shape[:-2], 1, 1)
    mask = None if x.mask is None else pick(x.mask.expand(*x.query.shape[:-2], -1, -1))
    query, key, value = (pick(each).double() for each in x[:3])
    sample, heads = x._replace(query=query, key=key, value=value, mask=mask), pick(numbers)[..., 0, 0]
    if saved is not None:
        saved = pick(saved[0]).double(), pick(saved[1][..., None])[..., 0].double()
    found = (
        _of_output(sample, heads)
        if grad is None
        else _of_gradients(sample, heads, pick(grad).double(), bias_grad, saved)
    )
    return [replace(each, pick=pick) for each in found]


def join_judges(judges: Sequence[Judge]) -> Judge:
    """Join judges into one for a tuple of results, of which they judge the first few."""

    def gather(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([each.flatten() for each in tensors])

    def pick(results: Any) -> Tensor:
        return gather(each.pick(result) for each, result in zip(judges, results, strict=False))

    fields = ((each.exact, each.size, each.slack, each.comparable, *each.parts) for each in judges)
    exact, size, slack, comparable, *parts = map(gather, zip(*fields, strict=True))
    return Judge(exact, size, slack, comparable, pick, tuple(parts))


def _reach(block: unfused.Block, x: Operands) -> Tensor:
    """Return how far each weight moves, relative to itself, for each unit of relative error in the scores'
    terms.

    It is NaN in a row whose scores float32 cannot pin down.
    """
    terms = _per_query(x.query[..., block.rows, :].abs(), x.key.abs().mT, abs(x.factor))
    if x.mask is not None and x.mask.is_floating_point():
        terms = terms + unfused.mask_rows(x.mask, block.rows).abs()
    terms = (terms + block.lse.abs()[..., None] + 1).masked_fill(block.scores == -torch.inf, 0)
    # The bound of the scores does not depend on the number of tokens.
    doubt = terms * attention_bound(IEEE, x.query.shape[-1], tokens=0).score
    loose = ((doubt > 0.5) & (block.scores + doubt - block.lse[..., None] > VANISHED)).any(-1, keepdim=True)
    return (terms + (block.weights * terms).sum(-1, keepdim=True)).masked_fill(loose, torch.nan)


def _floor(exact: Tensor, streamed: Tensor) -> Tensor:
    """Return the magnitude for the guard's share: a row's largest element, times each channel's relative
    size."""
    tops = streamed.abs().amax((-3, -2), keepdim=True)
    return 2 * exact.abs().amax(-1, keepdim=True) * (tops / tops.amax(-1, keepdim=True)).nan_to_num(0)


def _judge(sums: Tensor, floor: Tensor | float, terms: int) -> Judge:
    """Build a judge. `sums` has the exact values, the magnitudes for scores and for sums, and what is
    flushed."""
    exact, moved, size, flushed = sums
    comparable = (moved + floor).isfinite() & size.float().isfinite()
    slack = flushed + underflow_bound(terms)
    return Judge(exact, moved + size, slack, comparable, pick=lambda x: x, parts=(moved, size, moved + floor))


def _output_sums(block: unfused.Block, x: Operands, reach: Tensor) -> Tensor:
    """Return a block's exact output, stacked with the three magnitudes that `_judge` takes."""
    weights, values = block.dropped(block.weights), x.value.abs()
    sizes = (
        _per_query(each, values) for each in (weights * reach, weights, weights.clamp(max=FLUSHED * x.gain))
    )
    return torch.stack([_per_query(weights, x.value), *sizes])


def _of_output(x: Operands, heads: Tensor) -> list[Judge]:
    """Return the judge of the output of these heads, in a list of one."""
    parts = [_output_sums(block, x, _reach(block, x)) for block in unfused.blocks(x, unfused.plain, heads)]
    sums = torch.cat(parts, -2)
    return [_judge(sums, _floor(sums[0], x.value), x.key.shape[-2])]


def _of_gradients(
    x: Operands, heads: Tensor, grad: Tensor, bias_grad: bool, saved: tuple[Tensor, Tensor] | None
) -> list[Judge]:
    """Return a judge for each gradient of these heads, with the sums that its bound is made of."""
    of_queries, of_scores, scale = [], [], abs(x.factor)
    of_keys, of_values = (each.new_zeros(4, *each.shape) for each in (x.key, x.value))
    for block in unfused.blocks(x, unfused.plain, heads, saved):
        own, queries, reach = grad[..., block.rows, :], x.query[..., block.rows, :], _reach(block, x)
        weights, kept = block.weights, block.dropped(block.weights)
        # The mean slope is found from the output, and so has its error.
        out = _output_sums(block, x, reach)
        if block.partial is not None and block.out is not None:
            out[2] += block.partial * block.out.abs()
        mean_moved, mean, mean_flushed = (
            own.abs() * torch.stack([out[1] + _floor(out[0], x.value), *out[2:]])
        ).sum(-1, keepdim=True)
        size = block.dropped(_per_query(own.abs(), x.value.abs().mT)) + mean
        moved = weights * (size * (reach + 1) + mean_moved)
        flushed = (
            weights.clamp(max=FLUSHED) * size + weights * mean_flushed + (weights * size).clamp(max=FLUSHED)
        )
        slopes = unfused.score_slopes(block, x, own, unfused.plain)
        sizes = torch.stack([moved, 3 * weights * size, flushed])

        of_queries.append(
            torch.cat([_per_query(slopes, x.key, x.factor)[None], _per_query(sizes, x.key.abs(), scale)])
        )
        of_keys[0] += _per_key(slopes, queries, key_heads=1, alpha=x.factor)
        of_keys[1:] += _per_key(sizes, queries.abs(), key_heads=1, alpha=scale)
        of_values[0] += _per_key(kept, own, key_heads=1)
        of_values[1:] += _per_key(
            torch.stack([kept * reach, 2 * kept, kept.clamp(max=FLUSHED * x.gain)]), own.abs(), key_heads=1
        )
        of_scores += [torch.cat([slopes[None], sizes])] * bias_grad

    rows, terms = torch.cat(of_queries, -2), grad.shape[-3] * grad.shape[-2]
    # The kernels bring each row of the gradient to about 1, by a power of two.
    levelled = (grad / grad.abs().amax(-1, keepdim=True)).nan_to_num(0)
    return [
        _judge(rows, _floor(rows[0], x.key), x.key.shape[-2]),
        _judge(of_keys, _floor(of_keys[0], x.query), terms),
        _judge(of_values, 2 * _floor(of_values[0], levelled), terms),
        *([_judge(torch.cat(of_scores, -2), 0.0, 1)] if bias_grad else []),
    ]
