"""Padding a tile, and taking it apart. Triton has neither concatenation nor slices."""

import triton
import triton.language as tl


@triton.constexpr_function
def resized_shape(shape: tl.tuple, axis: int, *sizes: int) -> list[int]:
    """Return the shape with these sizes in place of that of a negative axis."""
    return [*list(shape)[:axis], *sizes, *list(shape)[len(shape) + axis + 1 :]]


@triton.jit
def pad(x: tl.tensor, AXIS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Return x with zeros appended along one of its last two axes."""
    copies = tl.arange(0, SIZE // x.shape[AXIS])[:, None]
    if AXIS == -2:
        copies = copies[:, :, None]
    # As integers, since 8-bit floats have no arithmetic.
    bits = x.to(tl.core.get_int_dtype(x.dtype.primitive_bitwidth, signed=True), bitcast=True)
    bits = tl.where(copies == 0, tl.expand_dims(bits, AXIS - 1), 0)
    return tl.reshape(bits, resized_shape(x.shape, AXIS, SIZE)).to(x.dtype, bitcast=True)


@triton.jit
def first_columns(x: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Return a tile's first N columns."""
    copies = tl.arange(0, x.shape[-1] // N)[:, None]
    return tl.sum(
        tl.where(copies == 0, tl.reshape(x, resized_shape(x.shape, -1, x.shape[-1] // N, N)), 0), -2
    )


@triton.jit
def column_halves(x: tl.tensor) -> tl.tuple:
    """Return the first half of the columns, and the second."""
    return tl.split(tl.trans(tl.reshape(x, resized_shape(x.shape, -1, 2, x.shape[-1] // 2))))
