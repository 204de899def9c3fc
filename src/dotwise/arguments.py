"""The checks on what callers pass. They run before anything is written."""

import torch
from torch import Tensor

from dotwise.gemm.problem import broadcast_batch
from dotwise.schemes import Level, Scheme

OUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")


def check_alike(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if x.device != other.device:
        raise ValueError(
            f"{name} is on {x.device} but {other_name} is on {other.device}; move one with .to()"
        )
    if x.dtype != other.dtype:
        raise TypeError(f"{name} is {x.dtype} but {other_name} is {other.dtype}; convert one with .to()")


def check_shapes(a: torch.Size, b: torch.Size) -> None:
    if not a or not b:
        fault = "each needs at least one dimension"
    elif a[-1] != b[-2 if len(b) > 1 else 0]:
        fault = f"the inner sizes {a[-1]} and {b[-2 if len(b) > 1 else 0]} differ"
    elif len(a) > 2 and len(b) > 2 and a[:-2] != b[:-2] and broadcast_batch(a, b) is None:
        fault = "the batch dimensions do not broadcast"
    else:
        return
    raise ValueError(f"cannot multiply shapes {tuple(a)} and {tuple(b)}: {fault}")


def result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    batch = broadcast_batch(a, b) if len(a) > 1 and len(b) > 1 else a[:-2] + b[:-2]
    return (*(batch or ()), *a[-2:-1], *b[1:][-1:])


def check_scheme_input(precision: Level | Scheme | None, a: Tensor, b: Tensor) -> None:
    if not isinstance(precision, Scheme):
        return
    if a.dtype != torch.float32:
        raise TypeError(
            f"scheme {precision.name!r} multiplies torch.float32, not {a.dtype}; convert, or use a level"
        )
    for x in (a, b):
        if x.layout != torch.strided:
            raise TypeError(
                f"scheme {precision.name!r} multiplies dense tensors, not {x.layout}; use a level"
            )


def check_out_dtype(out_dtype: object, dtype: torch.dtype) -> None:
    if out_dtype == dtype:
        return
    if out_dtype not in OUT_DTYPES:
        raise TypeError(f"unsupported out_dtype {out_dtype!r}; use one of {', '.join(map(str, OUT_DTYPES))}")
    if not dtype.is_floating_point:
        raise TypeError(f"out_dtype {out_dtype} needs real floating-point operands, not {dtype}")


def check_out(out: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> None:
    check_tensor("out", out)
    if out.device != a.device:
        raise ValueError(f"out is on {out.device} but the operands are on {a.device}")
    if out.dtype != dtype:
        raise TypeError(f"out is {out.dtype} but the result is {dtype}; out_dtype sets the result's type")
    shape = result_shape(a.shape, b.shape)
    if out.shape != shape and out.numel():
        raise ValueError(f"out has shape {tuple(out.shape)} but the result has shape {shape}")
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
        raise ValueError(
            "out= cannot be differentiated, but a tensor requires grad; drop out= or use torch.no_grad()"
        )


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.ndim not in (1, 2) or x.ndim == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"x of shape {tuple(x.shape)} does not fit a weight of shape {tuple(weight.shape)}; "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        shape = (*x.shape[:-1], *weight.shape[:-1])
        sizes = zip(reversed(bias.shape), reversed(shape), strict=False)
        if bias.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
            raise ValueError(
                f"a bias of shape {tuple(bias.shape)} does not broadcast to the result's shape {shape}"
            )
