"""Derivatives of attention. The first is fused. Further ones, and transforms, take the unfused steps.

`x` holds a call's query, key, value, mask and options. `lse` is each query's log-sum-exp of its scores, which
the forward pass saves. `follow_route` runs a route, and takes another if a kernel fails. `Saved` holds what a
backward pass needs besides the operands. With `tokens_first`, a result lies in memory as (batch, tokens,
heads, channels), as those of PyTorch's fused kernel do.

`is_watched` tells whether a mode, a transform or a tracer must see each operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.attention import custom_op, unfused
from dotwise.ops.attention.dropout import with_seed
from dotwise.ops.attention.operands import Operands, Saved
from dotwise.ops.attention.pipeline import by_products, run
from dotwise.ops.attention.route import Route
from dotwise.ops.base import follow_route
from dotwise.ops.library import prepare_for_dtensor
from dotwise.runtime.compat import derivatives, flags, storage, tracers


def needs_gradients(x: Operands) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in x[:4])


def is_transformed() -> bool:
    """Return whether a transform of `torch.func` or forward-mode differentiation is active."""
    return tracers.transforms_are_active() or tracers.forward_mode_is_on()


def differentiable(x: Operands, results: Sequence[Tensor], route: Route) -> Tensor:
    """Return the output of a forward pass on plain memory, with a node for its backward pass."""
    return _Attention.apply(*x[:4], (x, results, route.precision.name, route))


def by_operator(x: Operands, tokens_first: bool, precision: str | None) -> Tensor:
    """Return the output by `dotwise::attention`, which tracers and tensor subclasses can see."""
    prepare_for_dtensor()
    return custom_op.forward(*with_seed(x), tokens_first, precision)[0]


def by_steps(x: Operands, precision: str | None) -> Tensor:
    """Return the output by unfused products, which can be differentiated to any order."""
    return unfused.forward(with_seed(x), by_products(precision))[0]


class _Attention(torch.autograd.Function):
    """The autograd function that makes an output differentiable after it has been computed.

    After the four tensors come the operands, the results, the precision, and the route of a direct call.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rest: tuple
    ) -> Tensor:
        x, (out, lse), ctx.precision, ctx.route = rest
        ctx.options = x[5:]
        ctx.save_for_backward(query, key, value, mask, x.seed, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, out, lse = ctx.saved_tensors
        x, biased = Operands(*tensors, *ctx.options), ctx.needs_input_grad[3]
        if torch.is_grad_enabled() or is_transformed() or storage.is_batched(grad):
            with flags.without_autocast():
                grads = unfused.backward(x, grad, biased, by_products(custom_op.precision_of(ctx.precision)))
        elif ctx.route and type(grad) is Tensor and not tracers.is_watched() and storage.has_memory(grad):
            # The gradients lie as PyTorch's would, since a program may `view` them.
            saved, tokens_first = Saved(out, lse, grad, biased), ctx.route.request.baseline == "fused"
            grads = follow_route(ctx.route.back(biased), run, x, saved, tokens_first)[1]
        else:
            custom_op.prepare_for_modes()
            grads = custom_op.backward(*x, out, lse, grad, biased, ctx.precision)
        # Autograd sums the mask's over whatever it was broadcast along.
        return *grads[:3], grads[3] if biased else None, None


def _differentiate(keys: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Run `dotwise::attention` for the dispatcher's Autograd key."""
    x, precision = custom_op.unpack(*arguments)[0], arguments[-1]
    if is_transformed():
        return unfused.forward(x, by_products(custom_op.precision_of(precision)))
    custom_op.prepare_for_modes()
    results = derivatives.below_autograd(custom_op.forward, keys, *arguments)
    if not needs_gradients(x):
        return results
    return _Attention.apply(*x[:4], (x, results, precision, None)), results[1]


custom_op.library.impl("attention", _differentiate, "Autograd", with_keyset=True)
