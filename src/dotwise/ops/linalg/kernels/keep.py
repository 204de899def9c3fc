"""Let the product add to its result in place, though the guard needs the values from before.

The old values are the product's bias. The split raises a flag for each block of rows that the guard must
check, by storing the call's `epoch` there. `regions` gives the place of each operand's rows among the flags.
An `Output` holds the layout of the result.
"""

import triton
import triton.language as tl

from dotwise.split.addressing import Extent, grid_dependency_wait, row_offset
from dotwise.split.output import Output, add_bias, find_tile, locate, open_tile
from dotwise.split.statistics import any_row_flagged


@triton.jit
def dotwise_keep(
    kept: tl.tensor,
    bias: tl.tensor,
    flags: tl.tensor,
    epoch: tl.tensor,
    regions: tl.tuple,
    extent: Extent,
    out: Output,
    tiles: tl.tensor,
    SIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copy the bias of the tiles that the guard will check. Mostly there are none."""
    if PDL:
        grid_dependency_wait()
    if tl.load(flags) == epoch:
        rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
            matrix, row, column = find_tile(tile, out, SIDE, SIDE)
            a_offset = row_offset(regions[0], extent, matrix, row)
            b_offset = row_offset(regions[1], extent, matrix, column)
            if any_row_flagged(flags, epoch, a_offset) | any_row_flagged(flags, epoch, b_offset):
                out_tile = open_tile(kept, (bias, 1.0, 1.0), out, matrix, row, column)
                # Adding the bias once to zeros loads it.
                values = add_bias(
                    out_tile, out, rows, columns, tl.zeros((SIDE, SIDE), tl.float32), factor=1.0
                )
                pointers, inside = locate(out_tile, rows, columns)
                tl.store(pointers, values, mask=inside)
