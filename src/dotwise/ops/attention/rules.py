"""What the routing policy needs to know of a pass of attention.

A `limit` keeps every precision from the kernels, and `why_level_declines` keeps only levels from them. A
level also leaves a pass that `is_small` to PyTorch, without an estimate. Otherwise it takes a plan of our
kernels if its estimated time beats the baseline's. `mode_time` is PyTorch's likely time with its TF32 flags
all on or all off.

With `named`, the caller has asked for a scheme. The `schemes` that the kernels have are those in
`ATTENTION_SCHEMES`, and `owner` starts the error for any other.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.numerics.attention import ATTENTION_SCHEMES, LONGEST_BLOCK
from dotwise.numerics.schemes import Scheme
from dotwise.ops import policy
from dotwise.ops.attention import cost
from dotwise.ops.attention.plan import LARGEST_HEAD, LEAST_BLOCK, Plan, make_plans
from dotwise.ops.attention.problem import Problem
from dotwise.ops.policy import Estimate, round_size
from dotwise.runtime.shapes import round_up

Baseline = Literal["fused", "unfused"]
"""The way that PyTorch would take."""

LEAST_HEAD = 16
LEAST_SCORES = 2**21
"""With fewer scores, PyTorch is done before our kernels would be launched."""
LEAST_QUERIES = 16
"""With fewer queries, as in decoding, splitting the keys takes longer than PyTorch's whole call."""
EXACT_LENGTH = 128
"""Longer sequences are routed as if they filled their last block."""


@dataclass(frozen=True)
class Rules(policy.Rules):
    """The sizes of a pass, rounded so that similar calls share a route, with the estimates that the policy
    compares."""

    problem: Problem
    is_backward: bool
    training: bool
    """Whether a forward pass must pay for its backward pass too."""
    baseline: Baseline | None
    tf32: bool
    """Whether PyTorch's unfused path would use TF32."""

    owner = "attention has"
    schemes = tuple(ATTENTION_SCHEMES)

    def limit(self) -> str | None:
        return beyond_kernels(self.problem)

    def why_level_declines(self, gpu: Gpu) -> str | None:
        if min(self.problem.key_size, self.problem.value_size) < LEAST_HEAD:
            return f"the heads are smaller than {LEAST_HEAD}, where splitting would cost accuracy"
        return None

    def plans(self, scheme: Scheme, gpu: Gpu, named: bool) -> list[Plan]:
        return make_plans(self.problem, scheme, gpu, self.is_backward)

    def time(self, plan: Plan, gpu: Gpu) -> Estimate:
        return Estimate(cost.plan_time(self.problem, plan, gpu), cost.HOST_SECONDS[self.is_backward])

    def baseline_time(self, gpu: Gpu) -> float:
        if self.baseline != "unfused":
            return cost.fused_time(self.problem, self.is_backward, gpu)
        seconds = cost.unfused_time(self.problem, self.is_backward, self.tf32, gpu)
        return max(seconds, cost.UNFUSED_HOST[self.is_backward])

    def mode_time(self, gpu: Gpu, tf32: bool) -> float:
        return replace(self, tf32=tf32).plain_time(gpu)

    @property
    def backward(self) -> "Rules | None":
        return replace(self, is_backward=True) if self.training and not self.is_backward else None


def rules_for(
    problem: Problem, backward: bool, training: bool, baseline: Baseline | None, tf32: bool
) -> Rules:
    """Return the rules for a pass, with its sizes rounded."""
    (*batch, group), queries, keys, key_size, value_size, causal, mask, dropout, bias_grad = problem
    small = too_small(queries, problem.heads * queries * (min(keys, queries) if causal else keys))
    lengths = (x if x <= EXACT_LENGTH else round_size(round_up(x, LEAST_BLOCK)) for x in (queries, keys))
    sizes = (*map(round_size, batch), group), *lengths, key_size, value_size
    rounded = Problem._make((*sizes, causal, mask, float(dropout > 0), bias_grad))
    return Rules(small, rounded, backward, training, baseline, tf32)


def too_small(queries: Any, scores: Any) -> Any:
    """Return whether no level takes a call.

    `scores` counts the keys that any query sees. Sizes may be symbolic.
    """
    return (queries < LEAST_QUERIES) | (scores < LEAST_SCORES)


def is_small(query: Tensor, key: Tensor, *_: object, causal: bool = False) -> bool:
    """Return whether no level takes these tensors, by dtype and `too_small`.

    This looks at no symbolic size.
    """
    if type(query) is not Tensor or type(key) is not Tensor or query.is_nested or key.is_nested:
        return False
    if len(shape := query.shape) < 2 or shape[-2] < LEAST_QUERIES or query.dtype is not torch.float32:
        return True
    if len(other := key.shape) < 2:
        return True
    values = max(query.numel() * other[-2], key.numel() * shape[-2])
    if causal and other[-2] > shape[-2]:
        values = values // other[-2] * shape[-2]
    return values <= (LEAST_SCORES - 1) * shape[-1]


def beyond_kernels(problem: Problem) -> str | None:
    """Return why the kernels cannot take a problem this large, or None if they can."""
    if max(problem.key_size, problem.value_size) > LARGEST_HEAD:
        return f"heads are of size {LARGEST_HEAD} at most, not {max(problem.key_size, problem.value_size)}"
    # The rows of the pieces, and of the five query statistics, are numbered in 32 bits.
    query_rows = problem.heads * (problem.queries + LONGEST_BLOCK)
    key_rows = problem.key_heads * (problem.keys + LONGEST_BLOCK)
    if 5 * max(query_rows, key_rows) >= 2**31:
        return "there are too many tokens for the kernels"
    return None
