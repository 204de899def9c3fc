"""The product for skinny shapes, which splits the large operand, A, in registers as it reads it.

A row's shift is the exponent of the power of two by which the split scales it. A row is unusual if it is
huge, has a single term, or has values whose pieces lose bits. The guard then reviews the tile. A panel is the
rows of an operand that one program reads, and `regions` gives each operand's place in the workspace.

A `View` holds an operand's sizes and strides, and is `across` if neighbours in memory belong to different
rows. An `Extent` holds the sizes that both operands share, and an `Output` the layout of the result. Each row
has four statistics.
"""

import triton
import triton.language as tl

from dotwise.ops.gemm.kernels.guard import review_strips
from dotwise.ops.gemm.kernels.metadata import describe_product
from dotwise.split.addressing import Extent, View, Workspace, open_panel, row_offset
from dotwise.split.output import Output, find_tile, open_tile, store_tile
from dotwise.split.pieces import unscale
from dotwise.split.statistics import STATISTICS_FIELDS, any_unusual, load_statistics, store_statistics
from dotwise.split.streaming import multiply_streamed

SEARCH_DEPTH = tl.constexpr(32)
"""The values of K that are read at a time, to find the only nonzero value of a row."""


@triton.jit(launch_metadata=describe_product)
def dotwise_streamed(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    a_view: View,
    b_view: View,
    regions: tl.tuple,
    extent: Extent,
    space: Workspace,
    out: Output,
    SCHEME: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> None:
    """Compute, store and guard one tile. A is split in registers, and B's pieces come from the split pass."""
    matrix, row, column = find_tile(tl.program_id(0), out, TILE_M, TILE_N)
    a_offset = row_offset(regions[0], extent, matrix, row)
    b_offset = row_offset(regions[1], extent, matrix, column)
    a_panel = open_panel(a, a_view, extent, matrix, row)
    b_panel = open_panel(b, b_view, extent, matrix, column)

    total, a_rows = multiply_streamed(
        a_panel, pieces, space, b_offset, SCHEME, TILE_M, TILE_N, TILE_K, a_view.across, DESCRIPTORS
    )

    a_statistics = statistics + a_offset * STATISTICS_FIELDS
    b_statistics = statistics + b_offset * STATISTICS_FIELDS
    b_rows = load_statistics(b_statistics, b_panel, tl.arange(0, TILE_N))
    out_tile = open_tile(c, (bias, alpha, beta), out, matrix, row, column)
    store_tile(out_tile, out, unscale(total, a_rows.shift[:, None], b_rows.shift[None, :]), mask=True)
    if any_unusual(a_rows) | any_unusual(b_rows):
        # Programs that share rows store the same statistics.
        store_statistics(a_statistics, a_panel, a_rows, SEARCH_DEPTH)
        review_strips(out_tile, out, a_panel, b_panel, a_statistics, b_statistics, SCHEME, TILE_M, TILE_N)
