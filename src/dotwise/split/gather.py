"""Copy an operand whose neighbours in memory belong to different matrices into rows that run along K.

`einsum` makes such operands from tensors with their channels last. Read a row at a time, each value would
take a memory sector of its own.
"""

import triton
import triton.language as tl

from dotwise.split.addressing import widen


@triton.jit
def dotwise_gather(
    x: tl.tensor,
    copy: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    row_stride: tl.tensor,
    k_stride: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    """Transpose a square of one row of many matrices: read along the matrices, and write along K."""
    across, along = tl.cdiv(matrices, SIDE), tl.cdiv(depth, SIDE)
    program = tl.program_id(0)
    matrix = (program % across * SIDE + tl.arange(0, SIDE)[:, None]).to(tl.int64)
    ks = (program // across % along * SIDE + tl.arange(0, SIDE)[None, :]).to(tl.int64)
    row = (program // across // along).to(tl.int64)
    inside = (matrix < matrices) & (ks < depth)
    values = widen(tl.load(x + row * row_stride + ks * k_stride + matrix, mask=inside))
    tl.store(copy + (matrix * rows + row) * depth + ks, values, mask=inside)
