"""The operands of the emulator and of the test helpers: tensors or NumPy arrays, checked.

A format is `narrow` if its range is smaller than float32's.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dotwise.numerics.schemes import BF16, FP16, FP32, Format, Level, Scheme
from dotwise.ops.gemm.arguments import as_matrices, result_shape
from dotwise.runtime.shapes import broadcast_batch

Values = TypeVar("Values", Tensor, np.ndarray)

FORMATS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}


class Operands(NamedTuple):
    """The operands of a @ b + c, in float32 and on one device."""

    a: Tensor
    """The left operand. A vector counts as one row."""
    b: Tensor
    """The right operand. A vector counts as one column."""
    c: Tensor | None
    """The addend, in the shape of `matrices`."""
    format: Format
    """The format in which a and b were given. Two different ones are both widened, as by `tl_dot`."""
    shape: tuple[int, ...]
    """The result's shape, as `torch.matmul` gives it."""

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @property
    def matrices(self) -> tuple[int, ...]:
        """Return the result's shape with the dimensions that a vector drops."""
        return result_shape(self.a.shape, self.b.shape)

    def broadcast(self) -> tuple[Tensor, Tensor]:
        """Return the rows of a and the columns of b, both along K and with the whole batch."""
        batch = self.matrices[:-2]
        return self.a.expand(*batch, -1, -1), self.b.mT.expand(*batch, -1, -1)

    def to(self, device: torch.device | str) -> "Operands":
        c = None if self.c is None else self.c.to(device)
        return self._replace(a=self.a.to(device), b=self.b.to(device), c=c)

    def hand_back(self, result: Tensor, like: Values) -> Values:
        """Give a result its shape, and make it a tensor or an array as the caller's operands were."""
        result = result.reshape(self.shape)
        return result.to(like.device) if isinstance(like, Tensor) else result.cpu().numpy()


def read_operands(a: Any, b: Any, c: Any, precision: Level | Scheme) -> Operands:
    """Check the operands of a @ b + c against each other and the precision, and convert them to float32."""
    a, b = read_tensor("a", a), read_tensor("b", b)
    shape = result_shape(a.shape, b.shape)
    format = FORMATS[a.dtype] if a.dtype == b.dtype else FP32
    if format != FP32 and isinstance(precision, Scheme) and precision.format.narrow:
        raise TypeError(f"scheme {precision.name!r} takes float32, not {a.dtype}; for that, use 'ieee'")
    a, b = as_matrices(a, b)
    operands = Operands(a.float(), b.to(a.device, torch.float32), None, format, shape)
    if c is None:
        return operands
    c = read_tensor("c", c).to(a.device, torch.float32)
    if broadcast_batch(c.shape, shape) != shape:
        raise ValueError(
            f"c has shape {tuple(c.shape)}; it must be the result's, {shape}, or broadcast to it"
        )
    return operands._replace(c=c.expand(shape).reshape(operands.matrices))


def read_tensor(name: str, x: Any, *other_dtypes: torch.dtype) -> Tensor:
    """Return a tensor or an array as a dense tensor, or raise a TypeError that names the argument."""
    dtypes = {str(dtype).removeprefix("torch.") for dtype in (*FORMATS, *other_dtypes)}
    if not isinstance(x, Tensor | np.ndarray | np.generic):
        raise TypeError(f"{name} must be a torch.Tensor or a NumPy array, not {type(x).__name__}")
    dtype = str(x.dtype).removeprefix("torch.") if isinstance(x, Tensor) else x.dtype.name
    if dtype not in dtypes:
        raise TypeError(f"{name} is {dtype}; convert it to one of {', '.join(sorted(dtypes))}")
    if not isinstance(x, Tensor):
        return torch.from_numpy(np.array(x, dtype))
    if x.layout is not torch.strided or x.is_meta:
        raise TypeError(f"{name} must be a dense tensor with data, not {'meta' if x.is_meta else x.layout}")
    return x.detach().resolve_neg()
