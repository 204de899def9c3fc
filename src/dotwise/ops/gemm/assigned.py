"""Run an assigned module's plain products on its 16-bit tensors as they are, with no float32 copies.

Each function takes a precision, and the positional arguments of PyTorch's function of the same name. The
tensors must be plain, of no subclass that could change an operator. The product is `mixed`, so 16-bit
operands count as their float32 values.

A function returns the float32 result if our kernels take the call, and otherwise None. A wrong call gets None
too, so that PyTorch raises its own error. `UP_TO_FLOAT32` holds float32 and the 16-bit dtypes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.schemes import LEVELS
from dotwise.ops.gemm.arguments import is_narrow
from dotwise.ops.gemm.autograd import needs_operator, product
from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.small import is_small_with_copies
from dotwise.runtime.dtypes import UP_TO_FLOAT32
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES


def _linear(precision: str, x: Any = None, weight: Any = None, bias: Any = None) -> Tensor | None:
    return _multiply(precision, x, weight.t(), bias) if _may_gain(precision, x, weight, 0) else None


def _mm(precision: str, a: Any = None, *rest: Any) -> Tensor | None:
    return _matmul(precision, a, *rest) if _is_dense(a) and a.ndim == 2 else None


def _matmul(precision: str, a: Any = None, b: Any = None, *rest: Any) -> Tensor | None:
    """Return a @ b, or None if the call has a further argument, such as the `out_dtype` of `torch.mm`."""
    return _multiply(precision, a, b, None) if not rest and _may_gain(precision, a, b, 1) else None


def _may_gain(precision: str, a: Any, b: Any, axis: int) -> bool:
    """Return whether the kernels may take this product, whose columns lie along that axis of the matrix b."""
    if not (_is_dense(a) and _is_dense(b) and b.ndim == 2 and is_narrow(a, b)):
        return False
    return not (precision in LEVELS and is_small_with_copies(a, b, b.shape[axis]))


def _multiply(precision: str, a: Tensor, b: Tensor, bias: Any) -> Tensor | None:
    """Return a @ b + bias by our kernels, or None if the call is wrong or is routed to PyTorch."""
    if a.ndim < 2 or a.shape[-1] != len(b) or a.device != b.device or needs_operator(a, b):
        return None
    if bias is not None and not (_is_dense(bias) and bias.device == a.device and bias.shape == b.shape[1:]):
        return None
    if (route := find_route(a, b, precision, mixed=True)).plan is None:
        return None
    return product(a, b, None if bias is None else bias.float(), precision, route=route, mixed=True)


def _is_dense(x: Any) -> bool:
    """Return whether this is a plain, dense tensor of float32 or a 16-bit float."""
    return (
        type(x) in PLAIN_TENSOR_TYPES
        and x.layout is torch.strided
        and not x.is_nested
        and x.dtype in UP_TO_FLOAT32
    )


WITHOUT_CASTS: dict[str, Callable[..., Tensor | None]] = {
    "linear": _linear,
    "mm": _mm,
    "matmul": _matmul,
    "__matmul__": _matmul,
}
