"""Data for the small problems on which kernels prove themselves.

Such a problem is a probe, and its result is held against float64.
"""

import torch
from torch import Tensor

from dotwise.runtime.shapes import element_span
from dotwise.split.operand import NARROW_VECTOR


def packed_strides(sizes: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return compact strides for these sizes, in the same order.

    Each keeps its alignment, and 0 and 1 stay.
    """
    packed, end = list(strides), 2
    for axis in sorted(range(len(sizes)), key=strides.__getitem__):
        if strides[axis] > 1:
            packed[axis] = end + (strides[axis] - end) % NARROW_VECTOR
        end += (sizes[axis] - 1) * packed[axis]
    return tuple(packed)


def draw_values(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw a probe's values.

    In every other row they and their second pieces are positive, so a lost product shows.
    """
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    values[..., ::2, :] = (values[..., ::2, :].abs() * 16).ceil() / 16 * (1 + 2.0**-12)
    return values


def stored_with_gaps(values: Tensor, strides: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return memory with NaN in its gaps, and the tensor that lies in it.

    Of elements that share a place, one wins.
    """
    length = element_span(values.shape, strides)
    memory = values.new_full((length,), torch.nan)
    memory[torch.arange(length, device="cpu").as_strided(values.shape, strides)] = values
    return memory, memory.as_strided(values.shape, strides)
