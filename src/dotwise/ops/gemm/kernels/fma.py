"""The `ieee` scheme: one chain of float32 fused multiply-adds along K.

A `Panel` is the rows of A, or the columns of B, that one tile needs. A `View` holds an operand's sizes and
strides. An `Extent` holds the sizes that both operands share. An `Output` holds the layout of the result.
"""

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import Extent, Panel, View, load_block, open_panel
from dotwise.split.output import Output, find_tile, open_tile, store_tile


@triton.jit
def multiply_by_fma(
    a: Panel, b: Panel, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    """Return one tile of the product, as a chain of float32 FMA along K."""
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k in range(0, a.depth, TILE_K):
        x, y = load_block(a, k, TILE_M, TILE_K), load_block(b, k, TILE_N, TILE_K)
        total = tl_dot(x, y.T, "ieee", total)
    return total


@triton.jit(launch_metadata=describe_product)
def dotwise_fma(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    a_view: View,
    b_view: View,
    extent: Extent,
    out: Output,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Compute and store one tile of the scheme `ieee`."""
    matrix, row, column = find_tile(tl.program_id(0), out, TILE_M, TILE_N)
    a_panel = open_panel(a, a_view, extent, matrix, row)
    b_panel = open_panel(b, b_view, extent, matrix, column)
    total = multiply_by_fma(a_panel, b_panel, TILE_M, TILE_N, TILE_K)
    store_tile(open_tile(c, (bias, alpha, beta), out, matrix, row, column), out, total, mask=True)
