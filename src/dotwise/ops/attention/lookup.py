"""Check an eager call and decide on it, once for each combination of shapes, strides, options and settings.

PyTorch is done with a small call in some microseconds, so a repeated one costs one lookup and no more. That
needs plain tensors, of no subclass that could change an operator.

The decision is between a pipeline of our compiled kernels and the baseline: PyTorch's fused kernel, or its
unfused products and softmax. It is made for the tensors' GPU, or for the `imitation`, the GPU that Triton's
interpreter stands in for. With `tokens_first`, a result has each token's heads side by side in memory.
`is_watched` tells whether a mode, a transform or a tracer must see each operator. `built_for` returns a
route's pipeline for some inputs, if it has been built.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.attention import autograd, pipeline
from dotwise.ops.attention.arguments import Arguments, why_uncovered
from dotwise.ops.attention.baselines import find_baseline, puts_tokens_first
from dotwise.ops.attention.call import Attention
from dotwise.ops.attention.dropout import with_seed
from dotwise.ops.attention.operands import Operands
from dotwise.ops.attention.route import Route
from dotwise.ops.attention.rules import Baseline
from dotwise.ops.base import RETRIED_ERRORS, follow_route
from dotwise.runtime.compat import sdpa, storage, tracers
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import imitation_for
from dotwise.runtime.settings import setting_in_force
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES


@dataclass(slots=True)
class Decision:
    """What is done with every eager call of one combination of shapes, strides and settings."""

    route: Route | None
    """The route, or None if the call is PyTorch's."""
    reason: str
    baseline: Baseline = "fused"
    batch: tuple[int, ...] = ()
    """The result's sizes before the tokens."""
    standard: bool = False
    """Whether the arguments are `Operands` as they stand."""
    tokens_first: bool = False
    training: bool = False
    launch: Callable | None = None
    """The pipeline, once a call has shown that it reads such arguments as they are."""
    numbers: tuple[float, float] | None = None
    """The factors on the scores and on dropout's weights, if the pipeline's output is the result as is."""

    def operands(self, given: Arguments) -> Operands:
        """Return the call's tensors as the kernels take them, with a seed if there is dropout."""
        query, key, value, mask, dropout, causal, scale, _ = given
        if not self.standard:
            return with_seed(given.operands(self.batch))
        x = Operands(query, key, value, mask, dropout=dropout, causal=causal, scale=scale)
        return with_seed(x) if dropout else x

    def run(self, given: Arguments) -> Tensor | None:
        """Return the differentiable result, or None if the route ends at PyTorch after all."""
        if (launch := self.launch) is not None and self.numbers:
            query, key, value, mask = given[:4]
            try:
                # The query stands in for a missing mask, and for dropout's seed.
                return launch((query, key, value, query if mask is None else mask, query), self.numbers)[0]
            except RETRIED_ERRORS:
                self.launch = launch = None
        route, x, results = self.route, self.operands(given), None
        assert route is not None
        if launch is not None:
            try:
                results = launch(pipeline.inputs_of(x), (x.factor, x.gain))
            except RETRIED_ERRORS:
                self.launch = None
        if results is None:
            # A forward pass has no saved tensors.
            route, results = follow_route(route, pipeline.run, x, None, self.tokens_first)
            if results is None:
                return None
            if self.standard and route is self.route and pipeline.is_on_kernels(route, x):
                finished = x.query.is_cuda and not (self.training or x.dropout)
                self.numbers = (x.factor, x.gain) if finished else None
                self.launch = pipeline.built_for(route, pipeline.inputs_of(x), self.tokens_first)
        out = autograd.differentiable(x, results, route) if self.training else results[0]
        return shaped_output(out, given.query, self.batch, self.baseline)


def find_decision(given: Arguments, precision: str | None) -> Decision | None:
    """Return the call's decision, or None if it is wrong, traced or transformed, or its tensors are not
    plain."""
    query, key, value, mask, dropout, causal, scale, grouped = given
    if (
        type(query) not in PLAIN_TENSOR_TYPES
        or type(key) not in PLAIN_TENSOR_TYPES
        or type(value) not in PLAIN_TENSOR_TYPES
        or tracers.is_watched()
    ):
        return None
    if mask is not None and type(mask) not in PLAIN_TENSOR_TYPES:
        return None
    device_type = "cuda" if query.is_cuda else query.device.type
    try:
        found = _slot(
            _traits(query),
            _traits(key),
            _traits(value),
            mask is None or _traits(mask),
            (dropout, causal, grouped, type(dropout), type(causal), type(grouped), precision),
            scale if type(scale) is float else type(scale),
            setting_in_force(device_type, precision),
            device_type == "cuda" or imitation_for(device_type, precision),
            torch.is_grad_enabled(),
            sdpa.allowed_kernels(),
        )
    except (RuntimeError, TypeError):
        # A nested tensor has no shape, a sparse one no strides, and a wrong argument may have no hash.
        return None
    if not found:
        found.append(_decide(given, precision))
    return found[0]


def _traits(x: Tensor) -> tuple:
    """Return all that a decision depends on. This raises for a tensor that wraps another."""
    address = x.data_ptr()
    # The last trait is the address's alignment within 16 bytes, or 0 for a tensor with no memory.
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg(), address and address & 15 | 16


@cache_routes
def _slot(*_: Any) -> list[Decision | None]:
    """Return the list that holds the decision for these traits. It is empty at their first call."""
    return []


def checked_batch(given: Arguments) -> tuple[int, ...] | None:
    """Return the result's batch, or None if it is empty or there is an error for the caller to raise."""
    try:
        given.check_types()
        batch = given.check()
    except (TypeError, ValueError):
        return None
    return batch if given.query.numel() and given.value.numel() else None


def _decide(given: Arguments, precision: str | None) -> Decision | None:
    """Check and route the first call of its kind. Return None if it needs the slower, general path."""
    if (batch := checked_batch(given)) is None or isinstance(given.dropout_p, Tensor) or given.query.is_meta:
        return None
    if reason := why_uncovered(given):
        return Decision(None, reason)
    call = as_call(given, batch, baseline := find_baseline(given))
    if (route := call.route(precision)).engine == "torch":
        return Decision(None, route.reason, baseline)
    if not all(map(storage.has_memory, given.tensors)):
        return None
    standard = all(x is y for x, y in zip(call.x[:4], given, strict=False))
    standard = standard and type(given.dropout_p) is float and type(given.scale) in (float, type(None))
    return Decision(route, route.reason, baseline, batch, standard, call.tokens_first, call.training)


def as_call(given: Arguments, batch: tuple[int, ...], baseline: Baseline) -> Attention:
    """Return the forward pass of checked arguments, against the way that PyTorch would take."""
    x = given.operands(batch)
    tokens_first = puts_tokens_first(given.query, baseline)
    return Attention(x, tokens_first=tokens_first, against=baseline, training=autograd.needs_gradients(x))


def shaped_output(out: Tensor, query: Tensor, batch: tuple[int, ...], baseline: Baseline) -> Tensor:
    """Give the output the shape and the strides that the caller expects."""
    if out.ndim != len(batch) + 2:
        out = out.reshape(*batch, *out.shape[-2:])
    if baseline == "fused" and not out.is_cuda:
        out = _in_order_of(out, torch.empty_like(query).stride())
    # Our backward pass needs the output, which a program may change in place after PyTorch's unfused path.
    return out.clone() if baseline == "unfused" and out.requires_grad else out


def _in_order_of(out: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Give `out` the memory order of these strides, as PyTorch's CPU kernel gives it that of the query."""
    axes = range(out.ndim)
    places = [
        len([j for j in axes if strides[j] > strides[i] or (j < i and strides[j] == strides[i])])
        for i in axes
    ]
    return out.permute([places.index(i) for i in axes]).contiguous().permute(places)
