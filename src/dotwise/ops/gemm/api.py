"""The public functions `matmul`, `linear` and `explain`.

A mixed product takes 16-bit operands at their float32 values, and adds in float32. `hand_back` gives a small
call straight to PyTorch. A route says who runs any other, and cannot be found yet if the tensors are traced
or wrapped, so those go through the operator `dotwise::matmul`. `torch.compile` takes the result of a
`read_while_tracing` function as a constant.

`past_the_drop_in` runs a function on PyTorch's own kernels. `is_torchs` tells whether PyTorch's own function
can take a call as it stands.
"""

import torch
from torch import Tensor

from dotwise.hardware import devices
from dotwise.numerics.schemes import level_of
from dotwise.ops.explanation import Explanation, explain_call
from dotwise.ops.gemm import arguments
from dotwise.ops.gemm.autograd import by_operator, is_torchs, needs_operator, product
from dotwise.ops.gemm.call import MixedProduct, Product
from dotwise.ops.gemm.complex import add_bias
from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.nested import needs_float64, nested_product
from dotwise.ops.gemm.small import hand_back
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.compat import dynamo, flags
from dotwise.runtime.settings import torch_fp32_precision


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    precision: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product of two tensors, with the shapes and broadcasting of `torch.matmul`.

    Args:
        a, b: Tensors on one device, of one dtype or any mix of float32, bfloat16 and float16.
        precision: A level ("highest", "high", "medium"), which promises an error bound and takes the fastest
            route within it, or a scheme such as "fp16x3", which fixes the arithmetic. Either holds, gradients
            included, under autocast and whatever PyTorch's flags say. None follows both.
        out_dtype: The result's type, by default the operands', or float32 if they differ. Sums are taken in
            float32 and rounded once.
        out: A tensor of the result's shape and type, or an empty one, to write to.
    """
    if out is None:
        if (result := hand_back(a, b, precision, out_dtype)) is not None:
            return result
        if out_dtype is None and follows_autocast(a, precision):
            return torch.matmul(a, b)
    mixed = False
    if dtype := arguments.dtype_if_mixed(precision, out_dtype, a=a, b=b):
        (a, b, mixed), out_dtype = _as_mixed(a, b), dtype
    if out_dtype is None and out is None:
        return product(a, b, bias=None, precision=precision)

    if needs_operator(a, b):
        arguments.check_tensors(a=a, b=b)
        route = None
    else:
        route = find_route(a, b, precision, mixed=mixed)
    if out_dtype is None:
        out_dtype = a.dtype
    elif not mixed:
        arguments.check_out_dtype(out_dtype, a.dtype)
        # PyTorch has no plain product of 8-bit floats.
        if out_dtype != a.dtype and a.dtype.itemsize == 1:
            return matmul(a.float(), b.float(), precision=precision, out_dtype=out_dtype, out=out)
    if out is None:
        return product(a, b, bias=None, precision=precision, out_dtype=out_dtype, route=route, mixed=mixed)
    if a.is_nested or b.is_nested:
        raise TypeError("out= cannot take the product of nested tensors; leave it out")
    shape = route.shape if route else arguments.result_shape(a.shape, b.shape)
    arguments.check_out(out, a, b, shape, out_dtype)
    fitting = out if out.shape == shape else None
    result = product(
        a, b, bias=None, precision=precision, out_dtype=out_dtype, out=fitting, route=route, mixed=mixed
    )
    if fitting is None:
        return out.resize_(shape).copy_(result)
    return out if result is out else out.copy_(result)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    precision: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute `x @ weight.T + bias` as `torch.nn.functional.linear` does, with the options of `matmul`."""
    if (result := hand_back(x, weight, precision, out_dtype, layer=True, bias=bias)) is not None:
        return result
    if out_dtype is None and follows_autocast(x, precision):
        return torch.nn.functional.linear(x, weight, bias)
    if dtype := arguments.dtype_if_mixed(precision, out_dtype, x=x, weight=weight, bias=bias):
        x, weight, mixed = _as_mixed(x, weight)
        return _linear(x, weight, None if bias is None else bias.float(), precision, dtype, mixed)
    if out_dtype is not None:
        arguments.check_tensor("x", x)
        arguments.check_out_dtype(out_dtype, x.dtype)
    return _linear(x, weight, bias, precision, out_dtype, mixed=False)


def _as_mixed(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Return the operands, and whether they make a mixed product. Sparse and nested ones become float32."""
    if a.layout is b.layout is torch.strided and not (a.is_nested or b.is_nested):
        return a, b, arguments.is_narrow(a, b)
    return a.float(), b.float(), False


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    precision: str | None,
    out_dtype: torch.dtype | None,
    mixed: bool,
) -> Tensor:
    """Compute a linear layer, once `linear` has settled the result's dtype."""
    if needs_operator(x, weight):
        arguments.check_tensors(x=x, weight=weight, bias=x if bias is None else bias)
        if not (x.is_nested or weight.is_nested):
            arguments.check_linear(x, weight, bias, mixed)
            return by_operator(x, weight.t(), bias, precision, out_dtype, mixed)
        result = nested_product(
            torch.nn.functional.linear, precision, x, weight, *(() if bias is None else (bias,))
        )
    else:
        route = find_route(x, weight, precision, layer=True, bias=bias, mixed=mixed)
        if weight.ndim == 2 and is_torchs(route, precision, x, weight, bias):
            x, weight = (x.float(), weight.float()) if mixed else (x, weight)
            result = past_the_drop_in(torch.nn.functional.linear, x, weight, bias)
        elif bias is None or (weight.ndim == 2 and bias.shape == weight.shape[:1]):
            return product(x, weight.t(), bias, precision, out_dtype, route=route, mixed=mixed)
        else:
            plain = product(x, weight.t(), bias=None, precision=precision, route=route, mixed=mixed)
            result = add_bias(plain, bias)
    return result if out_dtype is None else result.to(out_dtype)


def explain(
    a: Tensor,
    b: Tensor,
    *,
    precision: str | None = None,
    out_dtype: torch.dtype | None = None,
    target: str | None = None,
) -> Explanation:
    """Tell what `matmul` would do with these arguments. Nothing is computed or compiled.

    With a `target` such as "sm_90" it answers for that GPU, wherever the tensors are, "meta" included.
    """
    arguments.check_tensors(a=a, b=b)
    card = None if target is None else devices.predicted_card(target)
    call = f"nested tensors, {a.dtype} on {a.device}" if a.is_nested or b.is_nested else str(Product(a, b))
    if out_dtype is None and follows_autocast(a, precision):
        return _left_to_pytorch("autocast", "no precision was given", call)
    if not (a.is_nested or b.is_nested):
        is_mixed = arguments.dtype_if_mixed(precision, out_dtype, a=a, b=b)
        return explain_call((MixedProduct if is_mixed else Product)(a, b), precision, card)
    why = "nested tensors are not routed" + ", and are widened to float64" * needs_float64(a, precision)
    return _left_to_pytorch(precision or level_of(torch_fp32_precision(a.device)).name, why, call)


def _left_to_pytorch(precision: str, reason: str, call: str) -> Explanation:
    """Explain a call that is PyTorch's without having been routed."""
    return Explanation(precision, route="torch", scheme=None, reason=reason, bound=None, _call=call)


def follows_autocast(a: Tensor, precision: str | None) -> bool:
    """Return whether a call names no precision under autocast, and so is PyTorch's to cast and run."""
    if precision is not None or not flags.any_autocast() or not isinstance(a, Tensor):
        return False
    return _has_autocast(a.device.type) and torch.is_autocast_enabled(a.device.type)


@dynamo.read_while_tracing
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)
