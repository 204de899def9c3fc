"""Derivatives of a product, of any order, at the precision of the product itself."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dotwise.numerics.schemes import Scheme, lookup
from dotwise.ops.gemm import arguments, custom_op
from dotwise.ops.gemm.lookup import PLAIN, ROUTED, Decision, decide
from dotwise.ops.gemm.pipeline import execute
from dotwise.runtime import settings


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
    if decision is None:
        if needs_operator(a, b):
            return by_operator(a, b, bias, precision, out_dtype)
        decision = decide(a, b, precision)
    if decision.route.engine != "torch":
        # What records or intercepts operators would not see a kernel.
        if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
            return by_operator(a, b, bias, precision, out_dtype)
        # The kernels read memory, which knows nothing of a lazily negated view.
        if a.is_neg() or b.is_neg():
            return product(a.resolve_neg(), b.resolve_neg(), bias, precision, out_dtype, out)
    if not _needs_our_derivative(decision, precision, a, b, bias):
        return execute(decision, a, b, bias, out_dtype, out)
    if a.ndim == 1 or b.ndim == 1:
        return product(*arguments.as_matrices(a, b), bias, precision, out_dtype).view(decision.shape)
    return _Product.apply(a, b, bias, decision, precision, out_dtype or a.dtype)


def needs_operator(a: Tensor, b: Tensor) -> bool:
    """Whether the tensors stand for others, so that the route can be decided only further down."""
    if torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active():
        return True
    return (type(a) not in PLAIN and custom_op.knows(a)) or (type(b) not in PLAIN and custom_op.knows(b))


def by_operator(
    a: Tensor, b: Tensor, bias: Tensor | None, precision: str | None, out_dtype: torch.dtype | None
) -> Tensor:
    """`product` through the custom operator. A compiler fuses the bias and the rounding with what follows."""
    arguments.check_tensors(a=a, b=b)
    arguments.check_alike("a", a, "b", b)
    arguments.result_shape(a.shape, b.shape)
    chosen = None if precision is None else lookup(precision)
    if a.dtype not in ROUTED or a.layout != torch.strided or b.layout != torch.strided:
        if isinstance(chosen, Scheme):
            raise arguments.not_dense_float32(chosen.name, "sparse" if a.dtype in ROUTED else a.dtype)
        with torch.autocast(a.device.type, enabled=False):
            result = torch.matmul(a, b)
    else:
        if torch.compiler.is_dynamo_compiling():
            _prepare_compiler()
        result = _apply(*arguments.as_matrices(a, b), precision)
        result = result.squeeze(-2) if a.ndim == 1 else result
        result = result.squeeze(-1) if b.ndim == 1 else result
    result = result if bias is None else result + bias
    return result if out_dtype is None else result.to(out_dtype)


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
        grad = grad if grad.is_complex() else grad.float()
        bias_grad = grad.sum_to_size(ctx.shapes[1][-1:]) if ctx.needs_input_grad[2] else None
        return *_operands_gradients(ctx, grad), bias_grad, None, None, None

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, b_tangent: Tensor, bias_tangent: Tensor | None, *_: None) -> Tensor:
        a, b = ctx.saved_tensors
        tangent = product(a_tangent, b, bias_tangent, ctx.precision) + product(
            a, b_tangent, None, ctx.precision
        )
        return tangent.to(ctx.out_dtype)


class _Transformable(torch.autograd.Function):
    """The operator with derivatives in the form that torch.func needs, which is slower to call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, precision: str | None) -> Tensor:
        return custom_op.operator(a, b, precision)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        a, b, ctx.precision = inputs
        ctx.shapes = a.shape, b.shape
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_operands_gradients(ctx, grad), None

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, b_tangent: Tensor, _: None) -> Tensor:
        a, b = ctx.saved_tensors
        return product(a_tangent, b, None, ctx.precision) + product(a, b_tangent, None, ctx.precision)


# An exported program calls the bare operator.
custom_op.register_derivative(_Transformable.backward, _Transformable.setup_context)


def _apply(a: Tensor, b: Tensor, precision: str | None) -> Tensor:
    return _Transformable.apply(a, b, precision)


@settings.read_while_tracing
def _prepare_compiler() -> None:
    """Under torch.func, the compiler's front end would get the derivatives wrong. Its back end does not."""
    torch.compiler.allow_in_graph(_apply)
    custom_op.prepare_for_dtensor()


def _operands_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (a_shape, b_shape) = ctx.saved_tensors, ctx.shapes
    return (
        _summed(grad, b.mH, a_shape, ctx.precision) if ctx.needs_input_grad[0] else None,
        _summed(a.mH, grad, b_shape, ctx.precision) if ctx.needs_input_grad[1] else None,
    )


def _summed(x: Tensor, y: Tensor, shape: torch.Size, precision: str | None) -> Tensor:
    """x @ y, summed over the batch dimensions along which a tensor of this shape was broadcast."""
    if len(shape) == 2 and x.ndim > 2:
        # One long sum, in place of a matrix of the weight's size for every batch.
        x, y = x.movedim(-2, 0).flatten(1), y.flatten(0, -2)
    return product(x, y, None, precision).sum_to_size(shape)
