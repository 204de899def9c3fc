"""The shapes of what callers pass, and the checks that run before anything is written.

`UP_TO_FLOAT32` holds float32 and the 16-bit dtypes.
"""

from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.schemes import Scheme, lookup
from dotwise.runtime.dtypes import FLOATS_OF_16_BITS, UP_TO_FLOAT32
from dotwise.runtime.shapes import broadcast_batch

_FLOAT32 = torch.finfo(torch.float32)


def is_normal(factor: float) -> bool:
    """Return whether float32 holds a factor as a normal number, as the kernels need."""
    return _FLOAT32.tiny <= abs(factor) <= _FLOAT32.max


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")


def check_tensors(**values: object) -> None:
    for name, value in values.items():
        check_tensor(name, value)


def check_alike(name: str, x: Any, other_name: str, other: Any, mixed: bool = False) -> None:
    """Raise unless two named tensors share a device and, unless they may be `mixed`, a dtype."""
    if x.device != other.device:
        raise ValueError(
            f"{name} is on {x.device} but {other_name} is on {other.device}; move one with .to()"
        )
    if x.dtype != other.dtype and not mixed:
        raise TypeError(f"{name} is {x.dtype} but {other_name} is {other.dtype}; convert one with .to()")


def is_narrow(a: Tensor, b: Tensor) -> bool:
    """Return whether one operand is float16 or bfloat16, and the other is one of those or float32."""
    first, second = a.dtype, b.dtype
    return (
        (first in FLOATS_OF_16_BITS or second in FLOATS_OF_16_BITS)
        and first in UP_TO_FLOAT32
        and second in UP_TO_FLOAT32
    )


def dtype_if_mixed(
    precision: str | None, out_dtype: torch.dtype | None, **operands: Tensor | None
) -> torch.dtype | None:
    """Return the result's dtype if 16-bit operands need our float32 sums, and None if PyTorch's will do."""
    dtypes = [x.dtype for x in operands.values() if isinstance(x, Tensor)]
    if torch.bfloat16 not in dtypes and torch.float16 not in dtypes:
        return None
    is_mixed = len(set(dtypes)) > 1
    if not is_mixed and out_dtype in (None, dtypes[0]) and not _is_scheme(precision):
        return None
    for name, x in operands.items():
        if x is not None or name != "bias":
            check_tensor(name, x)
        if x is not None and x.dtype not in UP_TO_FLOAT32:
            raise TypeError(
                f"{name} is {x.dtype}, which does not mix with 16-bit floats; convert it with .to()"
            )
    dtype = (torch.float32 if is_mixed else dtypes[0]) if out_dtype is None else out_dtype
    check_out_dtype(dtype, torch.float32)
    return dtype


def _is_scheme(precision: str | None) -> bool:
    return precision is not None and isinstance(lookup(precision), Scheme)


def not_dense_float32(scheme: str | None, kind: object) -> TypeError:
    """Return the error for operands of a kind that a scheme cannot take."""
    return TypeError(
        f"scheme {scheme!r} takes dense torch.float32, bfloat16, float16 or complex64 operands, not {kind}; "
        "convert them, or use a level"
    )


def result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """Return the result's shape by the rules of `torch.matmul`, or raise if there is none."""
    if len(a) == len(b) == 2 and a[1] == b[0]:
        return a[0], b[1]
    if not a or not b:
        fault = "each needs at least one dimension"
    elif a[-1] != b[-2:][0]:
        fault = f"the inner sizes {a[-1]} and {b[-2:][0]} differ"
    elif (batch := broadcast_batch(a[:-2], b[:-2])) is None:
        fault = "the batch dimensions do not broadcast"
    else:
        return (*batch, *a[-2:-1], *b[1:][-1:])
    raise ValueError(f"cannot multiply shapes {tuple(a)} and {tuple(b)}: {fault}")


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the operands as matrices: a first vector becomes a row, and a second one a column."""
    return a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]


def check_out_dtype(out_dtype: object, dtype: torch.dtype) -> None:
    """Raise unless a product of operands in `dtype` can be returned as `out_dtype`."""
    if out_dtype == dtype:
        return
    if out_dtype not in UP_TO_FLOAT32:
        choices = ", ".join(map(str, UP_TO_FLOAT32))
        raise TypeError(f"unsupported out_dtype {out_dtype!r}; use one of {choices}")
    if not dtype.is_floating_point:
        raise TypeError(f"out_dtype {out_dtype} needs real floating-point operands, not {dtype}")


def check_out(out: Tensor, a: Tensor, b: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Raise unless `out` can take a result of that shape and dtype. An empty one is resized later."""
    check_tensor("out", out)
    if out.device != a.device:
        raise ValueError(f"out is on {out.device} but the operands are on {a.device}")
    if out.dtype != dtype:
        raise TypeError(f"out is {out.dtype} but the result is {dtype}; out_dtype sets the result's type")
    if out.shape != shape and out.numel():
        raise ValueError(f"out has shape {tuple(out.shape)} but the result has shape {shape}")
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
        raise ValueError("a tensor requires grad, but out= has no derivative; drop it or use torch.no_grad()")


def check_linear(x: Any, weight: Any, bias: Any, mixed: bool = False) -> None:
    """Check a layer's arguments, which may be anything with a shape, a dtype and a device."""
    check_alike("x", x, "weight", weight, mixed)
    sizes = weight.shape
    if len(sizes) not in (1, 2) or x.shape[-1:] != sizes[-1:]:
        raise ValueError(
            f"x of shape {tuple(x.shape)} does not fit a weight of shape {tuple(sizes)}; "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    if bias is None:
        return
    check_alike("x", x, "bias", bias, mixed)
    if bias.shape != sizes[:-1]:
        shape = (*x.shape[:-1], *sizes[:-1])
        if broadcast_batch(bias.shape, shape) != shape:
            raise ValueError(f"a bias of shape {tuple(bias.shape)} does not fit the result's shape {shape}")
