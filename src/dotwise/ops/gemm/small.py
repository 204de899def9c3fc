"""The short way to PyTorch for a product that is too small for any level, before anything is looked up.

`regions.in_use` tells whether `assign` has given any module a precision. `this_thread.wants_torch` makes our
hooks hand a call back.

A level's `settings` are those of PyTorch's that keep its promise.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from dotwise.numerics.schemes import LEVELS
from dotwise.ops.gemm.arguments import is_narrow
from dotwise.ops.gemm.rules import MIN_FLOPS, is_small
from dotwise.runtime import regions
from dotwise.runtime.bypass import this_thread
from dotwise.runtime.compat.flags import any_autocast
from dotwise.runtime.compat.tracers import forward_mode_is_on, transforms_are_active
from dotwise.runtime.dtypes import FLOATS_OF_16_BITS
from dotwise.runtime.settings import setting_in_force
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES


def hand_back(
    a: Tensor,
    b: Tensor,
    precision: str | None,
    out_dtype: object = None,
    layer: bool = False,
    bias: Tensor | None = None,
) -> Tensor | None:
    """Return PyTorch's a @ b, or for a `layer` a @ b.T + bias, or None if the call needs a closer look.

    The result is float32. A wrong call also gives None, so that our own checks raise its error.
    """
    if (
        is_dynamo_compiling()
        or type(a) not in PLAIN_TENSOR_TYPES
        or type(b) not in PLAIN_TENSOR_TYPES
        or b.is_nested
    ):
        return None
    shape = b.shape
    if len(shape) != 2 or 2 * a.numel() * shape[not layer] >= MIN_FLOPS:
        return None
    dtype = a.dtype
    are_alike = dtype is b.dtype
    upcasts = dtype is not torch.float32 or not are_alike
    # Operands of one 16-bit dtype give that dtype, unless float32 is asked for.
    gives_float32 = out_dtype is torch.float32 or (out_dtype is None and not (upcasts and are_alike))
    if not gives_float32:
        return None
    if upcasts and not (is_narrow(a, b) and is_small_with_copies(a, b, shape[not layer])):
        return None
    if regions.in_use or transforms_are_active() or any_autocast() or a.is_nested:
        return None
    if bias is not None and (
        type(bias) not in PLAIN_TENSOR_TYPES or bias.dtype is not torch.float32 or bias.shape != shape[:1]
    ):
        return None
    # PyTorch lets a tensor on "meta" meet one of any device.
    if a.is_meta is not b.is_meta or (bias is not None and bias.is_meta is not a.is_meta):
        return None
    if precision is not None and not _keeps_promise(a, b, precision):
        return None
    # This is `past_the_drop_in`, without the call that it would add to every small product.
    before, this_thread.wants_torch = this_thread.wants_torch, True
    try:
        if upcasts:
            a, b = a.float(), b.float()
        if layer:
            return linear(a, b, bias)
        # That spares a step of PyTorch's own.
        return a.mm(b) if a.ndim == 2 else a.matmul(b)
    except RuntimeError:
        return None
    finally:
        this_thread.wants_torch = before


def is_small_with_copies(a: Tensor, b: Tensor, columns: int) -> bool:
    """Return whether a level leaves this product to PyTorch, though 16-bit operands must then be upcast."""
    size = a.numel()
    return is_small(
        2 * size * columns, size * (a.dtype in FLOATS_OF_16_BITS) + b.numel() * (b.dtype in FLOATS_OF_16_BITS)
    )


def _keeps_promise(a: Tensor, b: Tensor, precision: object) -> bool:
    """Return whether the precision is a level that PyTorch's kernel meets under its present flags.

    A call that may be differentiated never counts, since its backward pass would read the flags later.
    """
    if type(precision) is not str or precision not in LEVELS or forward_mode_is_on():
        return False
    if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
        return False
    return setting_in_force("cuda" if a.is_cuda else a.device.type, precision) in LEVELS[precision].settings
