"""Derivatives of attention. The first is fused. Further ones, and transforms, take the unfused steps."""

from typing import Any

import torch
from torch import Tensor

from dotwise.ops.attention import custom_op, unfused
from dotwise.ops.attention.call import Attention
from dotwise.ops.attention.dropout import seeded
from dotwise.ops.attention.operands import Operands
from dotwise.ops.attention.pipeline import by_products
from dotwise.ops.attention.route import Route
from dotwise.ops.base import follow
from dotwise.ops.gemm.lookup import PLAIN
from dotwise.runtime import compat


def needs_gradients(x: Operands) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in x[:4])


def is_transformed() -> bool:
    return compat.transforms_are_active() or compat.forward_mode_is_on()


def directly(call: Attention, route: Route) -> Tensor | None:
    """The differentiable output, of plain memory that nothing traces. None if the route ends at PyTorch."""
    route, results = follow(route, call.run)
    if results is None or not call.training:
        return results and results[0]
    return _Attention.apply(*call.x, route.precision.name, True, results)[0]


def by_operator(x: Operands, tokens_first: bool, precision: str | None) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        _prepare_compiler()
    else:
        custom_op.prepare_for_dtensor()
    return custom_op.forward(*seeded(x), tokens_first, precision)[0]


def by_steps(x: Operands, precision: str | None) -> Tensor:
    return unfused.forward(seeded(x), by_products(precision))[0]


@compat.read_while_tracing
def _prepare_compiler() -> None:
    custom_op.prepare_for_dtensor()


class _Attention(torch.autograd.Function):
    """Makes results differentiable that have been computed.

    It takes the operands, a precision, whether the forward pass did without the operator, and those results.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *operands, ctx.precision, ctx.direct, (out, logarithms) = arguments
        ctx.options = operands[5:]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(logarithms)
        ctx.save_for_backward(*operands[:5], out, logarithms)
        return out, logarithms

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(wanted)
        *tensors, out, logarithms = ctx.saved_tensors
        x = Operands(*tensors, *ctx.options)
        if torch.is_grad_enabled() or is_transformed() or compat.is_batched(grad):
            with compat.without_autocast():
                grads = unfused.backward(x, grad, wanted[3], by_products(ctx.precision))
        else:
            custom_op.prepare_for_modes()
            plain = type(grad) in PLAIN and not compat.count_dispatch_modes() and compat.has_memory(grad)
            compute = custom_op.compute if ctx.direct and plain else custom_op.backward
            grads = compute(*x, out, logarithms, grad, wanted[3], ctx.precision)
        # Autograd sums the mask's over whatever it was broadcast along.
        return *(each if needed else None for each, needed in zip(grads, wanted, strict=False)), *[None] * 7


def _differentiate(keys: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
    x, precision = custom_op.unpack(*arguments)[0], arguments[-1]
    if is_transformed():
        return unfused.forward(x, by_products(precision))
    custom_op.prepare_for_modes()
    results = compat.below_autograd(custom_op.forward, keys, *arguments)
    return _Attention.apply(*x, precision, False, results) if needs_gradients(x) else results


custom_op.library.impl("attention", _differentiate, "Autograd", with_keyset=True)
