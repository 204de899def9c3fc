"""`matmul` and `linear`."""

import torch
from torch import Tensor

from dotwise import arguments, autograd, dispatch
from dotwise.schemes import Level, Scheme, lookup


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
        a, b: Tensors of one dtype on one device. A level hands dtypes other than float32 to PyTorch.
        precision: A level ("highest", "high", "medium"), which promises an error bound and takes the fastest
            route within it, or a scheme such as "fp16x3", which fixes the arithmetic. Either holds, gradients
            included, under autocast and whatever PyTorch's flags say. None follows both.
        out_dtype: The result's type. Sums are taken in float32 and rounded once to float16 or bfloat16.
        out: A tensor of the result's shape and type, or an empty one, to write to.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(matmul)(a, b, precision=precision, out_dtype=out_dtype, out=out)
    chosen = None if precision is None else lookup(precision)
    arguments.check_tensor("a", a)
    arguments.check_tensor("b", b)
    arguments.check_shapes(a.shape, b.shape)
    if out_dtype is None and out is None and follows_autocast(a, chosen):
        return torch.matmul(a, b)
    arguments.check_alike("a", a, "b", b)
    arguments.check_scheme_input(chosen, a, b)
    if out_dtype is None:
        out_dtype = a.dtype
    else:
        arguments.check_out_dtype(out_dtype, a.dtype)
        if out_dtype != a.dtype and a.dtype.itemsize < 4:
            a, b = a.float(), b.float()
    if out is None:
        return _product(a, b, None, chosen, out_dtype, None)

    arguments.check_out(out, a, b, out_dtype)
    result = _product(a, b, None, chosen, out_dtype, out if out.numel() else None)
    if result is not out:
        (out if out.numel() else out.resize_(result.shape)).copy_(result)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, precision: str | None = None) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`, with the `precision` of `matmul`."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(linear)(x, weight, bias, precision=precision)
    chosen = None if precision is None else lookup(precision)
    arguments.check_tensor("x", x)
    arguments.check_tensor("weight", weight)
    if bias is not None:
        arguments.check_tensor("bias", bias)
    arguments.check_linear(x, weight, bias)
    if follows_autocast(x, chosen):
        return torch.nn.functional.linear(x, weight, bias)
    arguments.check_alike("x", x, "weight", weight)
    arguments.check_scheme_input(chosen, x, weight)
    if bias is not None:
        arguments.check_alike("x", x, "bias", bias)
        if weight.ndim == 1 or bias.shape != weight.shape[:1]:
            return _product(x, weight.t(), None, chosen, x.dtype, None) + bias
    return _product(x, weight.t(), bias, chosen, x.dtype, None)


def follows_autocast(a: Tensor, precision: Level | Scheme | None) -> bool:
    if precision is not None or not torch._C._is_any_autocast_enabled():
        return False
    return torch.amp.is_autocast_available(a.device.type) and torch.is_autocast_enabled(a.device.type)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """With a first vector as a row and a second as a column."""
    return a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]


def _product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    precision: Level | Scheme | None,
    out_dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    if dispatch.surely_torch(a, b, precision):
        # PyTorch's own derivative would follow its flags as they stand by then.
        if precision is None or a.dtype != torch.float32 or not autograd.is_traced(a, b, bias):
            return dispatch.run_torch(a, b, bias, out_dtype)
    if a.ndim > 1 and b.ndim > 1:
        return autograd.product(a, b, bias, precision, out_dtype, out)
    result = autograd.product(*as_matrices(a, b), bias, precision, out_dtype)
    return result.view(arguments.result_shape(a.shape, b.shape))
