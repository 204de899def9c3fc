"""The last pass of split-K: add the slices' partial sums, always in the same order, and round once."""

import triton
import triton.language as tl

from dotwise.split.addressing import grid_dependency_wait


@triton.jit
def dotwise_reduce(
    partials: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    slices: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    bias_strides: tl.tuple,
    BIAS: tl.constexpr,
    SLICES: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add `partials`, of shape (matrices, slices, size), into `c`, of shape (matrices, size)."""
    if PDL:
        grid_dependency_wait()
    blocks = tl.cdiv(size, ELEMENTS)
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    elements = (tl.program_id(0) % blocks).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    total = tl.zeros((SLICES, ELEMENTS), tl.float64)
    for first in range(0, slices, SLICES):
        index = first + tl.arange(0, SLICES)[:, None]
        pointers = partials + (matrix * slices + index) * size + elements[None, :]
        total += tl.load(pointers, mask=(index < slices) & (elements < size)[None, :], other=0.0).to(
            tl.float64
        )
    values = tl.sum(total, 0).to(tl.float32) * alpha
    if BIAS:
        bias += matrix * bias_strides[0] + elements // columns * bias_strides[1]
        values += tl.load(bias + elements % columns * bias_strides[2], mask=elements < size, other=0.0) * beta
    tl.store(c + matrix * size + elements, values, mask=elements < size)
