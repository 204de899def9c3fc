"""Derivatives of a product, of any order, at the precision of the product itself."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dotwise.decision import Decision, decide
from dotwise.execution import as_matrices, execute


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    precision: str | None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    decision: Decision | None = None,
) -> Tensor:
    """`execute`, checked and differentiable. A caller that has the decision for a @ b passes it on."""
    decision = decision or decide(a, b, precision)
    if decision.route.plan is not None:
        # The kernels read memory, which knows nothing of a lazily negated view.
        if a.is_neg() or b.is_neg():
            return product(a.resolve_neg(), b.resolve_neg(), bias, precision, out_dtype, out)
        if decision.route.copy_b and not b.is_contiguous() and 0 not in b.stride():
            return product(a, b.contiguous(), bias, precision, out_dtype, out)
    if not _needs_our_derivative(decision, precision, a, b, bias):
        return execute(decision, a, b, bias, out_dtype, out)
    if a.ndim == 1 or b.ndim == 1:
        return product(*as_matrices(a, b), bias, precision, out_dtype).view(decision.shape)
    return _Product.apply(a, b, bias, decision, precision, out_dtype or torch.float32)


def is_torchs(decision: Decision, precision: str | None, a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    """Whether PyTorch's own function, called as it stands, does all that `product` would."""
    if decision.route.engine != "torch" or torch._C._is_any_autocast_enabled():
        return False
    return not _needs_our_derivative(decision, precision, a, b, bias)


def _needs_our_derivative(
    decision: Decision, precision: str | None, a: Tensor, b: Tensor, bias: Tensor | None
) -> bool:
    # PyTorch's own derivative follows its flags as they stand by then, which only None allows.
    if decision.problem is None or (precision is None and decision.route.engine == "torch"):
        return False
    backward = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    return (backward and torch.is_grad_enabled()) or forward_ad._current_level >= 0


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        decision: Decision,
        precision: str | None,
        out_dtype: torch.dtype,
    ) -> Tensor:
        ctx.precision, ctx.out_dtype, ctx.shapes = precision, out_dtype, (a.shape, b.shape)
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(a, b)
        result = execute(decision, a, b, bias, out_dtype)
        # Autograd forbids in-place changes to a view that was made in here.
        return result if result._base is None else result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        a_shape, b_shape = ctx.shapes
        grad = grad.float()
        a_grad = b_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            a_grad = _summed(grad, b.mT, a_shape, ctx.precision)
        if ctx.needs_input_grad[1]:
            b_grad = _summed(a.mT, grad, b_shape, ctx.precision)
        if ctx.needs_input_grad[2]:
            bias_grad = grad.sum_to_size(b_shape[-1:])
        return a_grad, b_grad, bias_grad, None, None, None

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, b_tangent: Tensor, bias_tangent: Tensor | None, *_: None) -> Tensor:
        a, b = ctx.saved_tensors
        tangent = product(a_tangent, b, bias_tangent, ctx.precision) + product(
            a, b_tangent, None, ctx.precision
        )
        return tangent.to(ctx.out_dtype)


def _summed(x: Tensor, y: Tensor, shape: torch.Size, precision: str | None) -> Tensor:
    """x @ y, summed over the batch dimensions along which a tensor of this shape was broadcast."""
    if len(shape) == 2 and x.ndim > 2:
        # One long sum, in place of a matrix of the weight's size for every batch.
        x, y = x.movedim(-2, 0).flatten(1), y.flatten(0, -2)
    return product(x, y, None, precision).sum_to_size(shape)
