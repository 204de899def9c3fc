"""The launches of the split pass, and of the copy that may come before it.

An operand is read `across` if neighbours in memory belong to different rows.

A `Source` is an operand with the buffer that holds it, and a `Layout` is the scratch memory for the operands'
pieces. A kernel's `Constant` is compiled in.

`divisor_of` gives the number of values that a thread can move at once along a size.
"""

from collections.abc import Iterable
from math import prod

from dotwise.runtime.launch import Argument, Constant, Launch, float_buffer, pointer_to
from dotwise.split.gather import dotwise_gather
from dotwise.split.kernel import dotwise_split
from dotwise.split.layout import (
    FLAGS_AND_EPOCH,
    PIECES_BUFFER,
    STATISTICS_BUFFER,
    Layout,
    Source,
    divisor_of,
    group_arguments,
)
from dotwise.split.plan import GATHER_KERNEL, Block, split_kernel
from dotwise.split.statistics import SAMPLE_COUNT

SPLIT_WARPS = 8
GATHER_SIDE = 64
"""The matrices, and the values of K, that a program of the copy takes."""


def split_launch(layout: Layout, blocks: Iterable[tuple[Source, Block]], sampled: bool = False) -> Launch:
    """Return the launch that writes the pieces, statistics and flags of one or two operands.

    If it is `sampled`, its first programs also sample the product, to learn early what the guard will find.
    """
    # Programs that read across rows are few and long, so they start first.
    order = sorted(blocks, key=lambda each: not each[0].operand.across)
    programs = [prod(layout.own_batch(x)) * -(-x.operand.rows // block.rows) for x, block in order]
    (x, x_block), (y, y_block) = order[0], order[-1]
    ends, grouped = group_arguments("k" if layout.runs_of_k else "")
    buffers = (
        x.buffer,
        y.buffer,
        (PIECES_BUFFER, pointer_to(layout.piece_type)),
        STATISTICS_BUFFER,
        *FLAGS_AND_EPOCH,
        ends,
    )
    places = (
        layout.view(x),
        layout.view(y),
        tuple(layout.region(each) for each, _ in order),
        layout.extent(),
        layout.space(),
    )
    name, samples = split_kernel(layout.scheme), SAMPLE_COUNT.value * sampled
    constants = map(Constant, (layout.scheme, x_block, y_block))
    fixed = (*places, Argument("i32", samples), Argument("i32", programs[0]), *constants, grouped)
    return Launch(name, dotwise_split, samples + sum(programs), buffers, fixed, warps=SPLIT_WARPS, stages=1)


def gather_launch(source: Source, copy: str, count: int, k: int) -> Launch:
    """Return the launch that copies interleaved matrices into the buffer `copy`, as rows along K."""
    x = source.operand
    sizes = (
        Argument("i32", count, divisor_of(count)),
        Argument("i32", x.rows),
        Argument("i32", k, divisor_of(k)),
    )
    strides = (Argument("i64", stride, divisor_of(stride)) for stride in (x.row_stride, x.k_stride))
    programs = x.rows * -(-count // GATHER_SIDE) * -(-k // GATHER_SIDE)
    buffers = source.buffer, float_buffer(copy)
    fixed = *sizes, *strides, Constant(GATHER_SIDE)
    return Launch(GATHER_KERNEL, dotwise_gather, programs, buffers, fixed, warps=4, stages=1)
