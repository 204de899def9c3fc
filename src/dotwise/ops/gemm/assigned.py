"""Run an assigned module's plain products on its 16-bit tensors as they are, with no float32 copies.

Each function takes a precision, and the positional arguments of PyTorch's function of the same name. It
returns the float32 result if our kernels take the call, and otherwise None. A wrong call gets None too, so
that PyTorch raises its own error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.schemes import LEVELS
from dotwise.ops.gemm.arguments import OUT_DTYPES, is_narrow
from dotwise.ops.gemm.autograd import needs_operator, product
from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.rules import MIN_FLOPS, MIN_NARROW
from dotwise.runtime.signature import PLAIN


def _linear(precision: str, x: Any = None, weight: Any = None, bias: Any = None) -> Tensor | None:
    return _matmul(precision, x, weight.t(), bias) if _is_dense(weight) and weight.ndim == 2 else None


def _mm(precision: str, a: Any = None, b: Any = None, out_dtype: Any = None) -> Tensor | None:
    return _matmul(precision, a, b) if _is_dense(a) and a.ndim == 2 and out_dtype is None else None


def _matmul(precision: str, a: Any = None, b: Any = None, bias: Any = None) -> Tensor | None:
    tensors = (a, b) if bias is None else (a, b, bias)
    if not all(_is_dense(x) and x.device == a.device for x in tensors) or needs_operator(a, b):
        return None
    fits = (
        a.ndim > 1 and b.ndim == 2 and a.shape[-1] == len(b) and (bias is None or bias.shape == b.shape[1:])
    )
    if not (fits and is_narrow(a, b)):
        return None
    is_small = 2 * a.numel() * b.shape[1] < MIN_FLOPS and a.numel() + b.numel() < MIN_NARROW
    if (is_small and precision in LEVELS) or (route := find_route(a, b, precision, mixed=True)).plan is None:
        return None
    return product(a, b, None if bias is None else bias.float(), precision, route=route, mixed=True)


def _is_dense(x: Any) -> bool:
    return type(x) in PLAIN and x.layout is torch.strided and not x.is_nested and x.dtype in OUT_DTYPES


WITHOUT_CASTS: dict[str, Callable[..., Tensor | None]] = {
    "linear": _linear,
    "mm": _mm,
    "matmul": _matmul,
    "__matmul__": _matmul,
}
