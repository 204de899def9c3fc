"""Derivatives of a product, of any order, at the precision of the product itself.

The operator gets them as PyTorch's own do, from one kernel for the Autograd key that knows a single level of
differentiation. PyTorch's dispatcher stacks that under every transform, so none needs a rule of its own.

A route's `engine` says who runs the call, and is "torch" for PyTorch's kernel. It is `in_memory` if both
operands are plain memory. A tensor subclass is opaque, since its values need not lie in its memory. With
`mixed`, 16-bit operands count as their float32 values.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.schemes import Scheme, lookup
from dotwise.ops.gemm import arguments, custom_op
from dotwise.ops.gemm.complex import add_bias
from dotwise.ops.gemm.lookup import ROUTED_DTYPES, find_route
from dotwise.ops.gemm.nested import nested_product
from dotwise.ops.gemm.pipeline import multiply
from dotwise.ops.gemm.route import Route
from dotwise.ops.library import is_known_subclass, prepare_for_dtensor
from dotwise.runtime.compat import derivatives, flags, storage, tracers
from dotwise.runtime.dtypes import FLOATS_OF_16_BITS
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    precision: str | None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    route: Route | None = None,
    mixed: bool = False,
) -> Tensor:
    """Return a @ b + bias, checked and differentiable. A caller that has the route for a @ b passes it on.

    A `mixed` product takes 16-bit operands at their float32 values. Its bias must be float32.
    """
    if route is None:
        if needs_operator(a, b):
            return by_operator(a, b, bias, precision, out_dtype, mixed)
        route = find_route(a, b, precision, mixed=mixed)
    derivative = _needs_our_derivative(route, precision, a, b, bias)
    if route.engine != "torch" or derivative:
        if _must_be_dispatched(route, bias):
            return by_operator(a, b, bias, precision, out_dtype, mixed)
        # The kernels read memory, which knows nothing of a lazily negated view.
        if a.is_neg() or b.is_neg():
            return product(a.resolve_neg(), b.resolve_neg(), bias, precision, out_dtype, out, None, mixed)
    if not derivative:
        return multiply(route, a, b, bias, out_dtype, out)
    if a.ndim == 1 or b.ndim == 1:
        return storage.reshaped(
            product(*arguments.as_matrices(a, b), bias, precision, out_dtype, mixed=mixed), route.shape
        )
    return _Product.apply(a, b, bias, precision, partial(multiply, route, a, b, bias, out_dtype))


def needs_operator(a: Tensor, b: Tensor) -> bool:
    """Return whether the tensors stand for others, so that the route can be found only further down."""
    if torch.compiler.is_dynamo_compiling() or tracers.transforms_are_active():
        return True
    if type(a) in PLAIN_TENSOR_TYPES and type(b) in PLAIN_TENSOR_TYPES:
        return a.is_nested or b.is_nested
    return any(isinstance(x, Tensor) and (x.is_nested or is_known_subclass(x)) for x in (a, b))


def by_operator(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    precision: str | None,
    out_dtype: torch.dtype | None,
    mixed: bool = False,
) -> Tensor:
    """Compute `product` through the custom operator.

    A compiler fuses the bias and the rounding with what follows.
    """
    arguments.check_tensors(a=a, b=b)
    arguments.check_alike("a", a, "b", b, mixed)
    if a.is_nested or b.is_nested:
        result = nested_product(torch.matmul, precision, a, b)
    else:
        result = _dense_or_sparse(a, b, precision, mixed)
    result = result if bias is None else add_bias(result, bias)
    return result if out_dtype is None else result.to(out_dtype)


def is_torchs(route: Route, precision: str | None, a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    """Return whether PyTorch's own function, called as it stands, does all that `product` would."""
    if route.engine != "torch" or flags.any_autocast():
        return False
    return not _needs_our_derivative(route, precision, a, b, bias)


def _dense_or_sparse(a: Tensor, b: Tensor, precision: str | None, mixed: bool) -> Tensor:
    """Multiply by `dotwise::matmul`, or by PyTorch's function if the dtype or the layout is not routed."""
    shape, chosen = arguments.result_shape(a.shape, b.shape), None if precision is None else lookup(precision)
    if not (mixed or a.dtype in ROUTED_DTYPES) or a.layout != torch.strided or b.layout != torch.strided:
        if isinstance(chosen, Scheme):
            raise arguments.not_dense_float32(chosen.name, "sparse" if a.dtype in ROUTED_DTYPES else a.dtype)
        with torch.autocast(a.device.type, enabled=False):
            return torch.matmul(a, b)
    if torch.compiler.is_dynamo_compiling():
        prepare_for_dtensor()
    else:
        custom_op.prepare_for_modes()
    result = custom_op.operator(*arguments.as_matrices(a, b), precision)
    return storage.reshaped(result, shape) if a.ndim == 1 or b.ndim == 1 else result


def _needs_our_derivative(
    route: Route, precision: str | None, a: Tensor, b: Tensor, bias: Tensor | None
) -> bool:
    """Return whether the call may be differentiated, and PyTorch's derivative would not keep its
    precision."""
    # PyTorch's own derivative follows its flags as they stand by then, which only None allows.
    if route.problem is None or (precision is None and route.engine == "torch"):
        return False
    backward = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    return (backward and torch.is_grad_enabled()) or tracers.forward_mode_is_on()


def _must_be_dispatched(route: Route, bias: Tensor | None) -> bool:
    """Return whether a tracer, forward mode or a wrapper around a tensor must see the operator."""
    watched = tracers.count_dispatch_modes() > 0 or tracers.jit_is_tracing()
    if route.in_memory:
        return watched or tracers.forward_mode_is_on() or (bias is not None and not storage.has_memory(bias))
    # A subclass may not know the operator, and no kernel is given its memory.
    return not route.request.has_opaque_subclass or (watched and route.engine != "torch")


class _Product(torch.autograd.Function):
    """The autograd function that makes the result of `compute` differentiable as a @ b + bias."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        precision: str | None,
        compute: Callable[[], Tensor],
    ) -> Tensor:
        # A missing tangent is no term at all. Zeros in its place would turn Inf into NaN.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(a, b)
        result = compute()
        ctx.precision, ctx.result = precision, (result.shape, result.dtype)
        ctx.operands = [(x.shape, x.dtype) for x in (a, b)]
        ctx.b_is_transposed = b.ndim == 2 and b.stride(0) == 1
        # Autograd forbids in-place changes to a view that was made in here.
        return result.detach() if storage.is_view(result) else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        (a_shape, a_dtype), (b_shape, b_dtype) = ctx.operands
        of_a = _summed(grad, b.mH, a_shape, a_dtype, ctx.precision) if wanted[0] else None
        of_b = None
        if wanted[1] and ctx.b_is_transposed:
            # A layer's weight then gets a gradient in its own strides, which autograd need not copy.
            of_b = _summed(grad.mT, a.conj(), b_shape[::-1], b_dtype, ctx.precision).mT
        elif wanted[1]:
            of_b = _summed(a.mH, grad, b_shape, b_dtype, ctx.precision)
        of_bias = (
            (grad if grad.is_complex() else grad.float()).sum_to_size(b_shape[-1:]) if wanted[2] else None
        )
        return of_a, of_b, of_bias, None, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor | None, of_b: Tensor | None, of_bias: Tensor | None, *_: None) -> Tensor:
        shape, dtype = ctx.result
        with derivatives.primals(*ctx.saved_tensors) as (a, b):
            pairs = ((of_a, b), (a, of_b))
            terms = [
                product(x, y, None, ctx.precision, mixed=arguments.is_narrow(x, y))
                for x, y in pairs
                if x is not None and y is not None
            ]
            terms += [] if of_bias is None else [of_bias.expand(shape).clone()]
            return sum(terms[1:], terms[0]).to(dtype)


def _differentiate(keys: Any, a: Tensor, b: Tensor, precision: str | None) -> Tensor:
    """Run `dotwise::matmul` for the dispatcher's Autograd key."""
    custom_op.prepare_for_modes()
    # Inside `forward` gradients would be off for torch.func's further levels too.
    result = derivatives.below_autograd(custom_op.operator, keys, a, b, precision)
    return derivatives.apply_at_this_level(_Product, a, b, None, precision, lambda: result)


custom_op.library.impl("matmul", _differentiate, "Autograd", with_keyset=True)


def _summed(x: Tensor, y: Tensor, shape: torch.Size, dtype: torch.dtype, precision: str | None) -> Tensor:
    """Return x @ y, summed over the batch dimensions along which a tensor of this shape was broadcast.

    Only the whole sum is rounded to `dtype`.
    """
    if len(shape) == 2 and x.ndim > 2 and tracers.can_flatten(x):
        # One long sum, in place of a matrix of the weight's size for every batch.
        depth = prod(y.shape[:-1])
        x, y = x.movedim(-2, 0).reshape(shape[0], depth), y.reshape(depth, shape[1])
    out_dtype = dtype if dtype in FLOATS_OF_16_BITS and x.ndim == y.ndim == 2 else None
    return (
        product(x, y, None, precision, out_dtype, mixed=arguments.is_narrow(x, y))
        .sum_to_size(shape)
        .to(dtype)
    )
