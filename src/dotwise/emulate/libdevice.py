"""The usual functions of `libdevice`, which Triton's interpreter lacks. Each is rounded once from float64."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_MODULES = ("libdevice", "cuda.libdevice", "hip.libdevice")
_AS_IN_TORCH = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp
    exp2 expm1 floor fmod hypot isinf isnan lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt
    tan tanh trunc"""

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    **{f"fast_{name}f": getattr(torch, name) for name in ("cos", "exp", "log", "log2", "pow", "sin", "tanh")},
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("div_rn", "fast_dividef"), torch.div),
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "sqrt_rn": torch.sqrt,
}


@contextmanager
def interpreted_libdevice() -> Iterator[None]:
    """Give `libdevice` working functions, for the kernels that are imported inside this block."""
    with ExitStack() as stack:
        for module in (import_module(f"triton.language.extra.{name}") for name in _MODULES):
            for name in _FUNCTIONS.keys() & vars(module).keys():
                stack.enter_context(patch.object(module, name, partial(_apply, _FUNCTIONS[name])))
        yield


def _apply(function: Callable[..., torch.Tensor], *operands: Any) -> tl.tensor:
    """Apply one of PyTorch's functions to interpreted tensors in float64, and round to the first one's
    type."""
    given = [getattr(each, "value", each) for each in operands]
    tensors = [each for each in given if isinstance(each, tl.tensor)]
    if narrow := [each.dtype for each in tensors if each.dtype.primitive_bitwidth < 32]:
        raise TypeError(f"libdevice takes no {narrow[0]}; convert with .to(tl.float32)")
    values = (each.handle.data if isinstance(each, tl.tensor) else each for each in given)
    result = function(*(torch.from_numpy(np.array(each, np.float64, ndmin=1)) for each in values)).numpy()
    type = tl.int1 if result.dtype == bool else tensors[0].dtype if tensors else tl.float32
    if type != tl.int1:
        with np.errstate(over="ignore"):
            result = result.astype(tensors[0].handle.data.dtype if tensors else np.float32)
    is_block = any(each.type.is_block() for each in tensors)
    whole = tl.block_type(type, list(result.shape)) if is_block else type
    return tl.tensor(TensorHandle(result, type), whole)
