"""Products of nested tensors, which have no one shape and so stay PyTorch's.

A level's `settings` are those of PyTorch's that keep its promise. `past_the_drop_in` runs a function on
PyTorch's own kernels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dotwise.numerics.schemes import Scheme, lookup
from dotwise.ops.gemm.arguments import not_dense_float32
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.settings import torch_fp32_precision


def needs_float64(x: Tensor, precision: str | None) -> bool:
    """Return whether PyTorch is set too coarse for the level. A scheme raises an error."""
    if precision is None:
        return False
    if isinstance(chosen := lookup(precision), Scheme):
        raise not_dense_float32(chosen.name, "a nested tensor")
    return x.dtype is torch.float32 and torch_fp32_precision(x.device) not in chosen.settings


def nested_product(function: Callable[..., Tensor], precision: str | None, *tensors: Tensor) -> Tensor:
    """Run PyTorch's own `matmul` or `linear` on nested tensors, at that precision."""
    first = tensors[0]
    if needs_float64(first, precision):
        tensors = tuple(x.double() for x in tensors)
    with torch.autocast(first.device.type, enabled=False):
        if torch.compiler.is_dynamo_compiling():
            return function(*tensors).to(first.dtype)
        return past_the_drop_in(function, *tensors).to(first.dtype)
