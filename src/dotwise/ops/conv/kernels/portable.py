"""The products of a convolution's pieces, for any card and for the interpreter.

A `Tiling` describes the tiles of fprop, the forward pass, or of dgrad, the input's gradient. A `Slicing`
describes those of wgrad, the weight's gradient. `TILE` has m windows by n filters, chunks of `width`
channels, and blocks of k terms. `Memory` holds a tensor's sizes and strides, and a scheme's `steps` is None
if it has a single product.

The split has written each operand's pieces to its `Region` of one matrix, the `Workspace`. There an image
lies in cells, each a pixel or a zero of the padding, and a stride deals those out to several phases. A tap is
one position of the filter. `table` lists each phase's taps, with their `total` number and the row of the
pieces at which each starts. A unit of wgrad's rows is one chunk at one tap.
"""

import triton
import triton.language as tl

from dotwise.ops.conv.kernels.addressing import (
    Memory,
    Slicing,
    Tiling,
    divide,
    find_image_tile,
    find_weight_tile,
    first_row,
    load_tap,
    unit_row,
)
from dotwise.ops.conv.kernels.storing import close_sums, load_filters, store_images, store_partials
from dotwise.split.addressing import Workspace
from dotwise.split.pieces import add_corrections, load_pieces, multiply


@triton.jit
def add_block(x: tl.tuple, y: tl.tuple, sums: tl.tuple, one: tl.tensor, SCHEME: tl.constexpr) -> tl.tuple:
    """Add x @ y.T to the main sum and to the corrections, which are the products of the lower pieces.

    Tensor cores truncate as they add, so the main product starts from zero and joins its sum by a rounded
    addition. `one` is 1.0, given at run time so that Triton cannot fold that addition back into the dot.
    """
    if SCHEME.steps is None:
        sums = (multiply(x[0], y[0], sums[0], SCHEME), sums[1])
    else:
        block = multiply(x[0], y[0], total=None, SCHEME=SCHEME)
        corrections = add_corrections(x, y, sums[1], SCHEME)
        sums = (tl.fma(block, one, sums[0]), corrections)
    return sums


@triton.jit
def dotwise_conv_images(
    result: tl.tensor,
    bias: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    bias_stride: tl.tensor,
    out: Memory,
    regions: tl.tuple,
    tiling: Tiling,
    space: Workspace,
    one: tl.tensor,
    SCHEME: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
) -> None:
    """Compute one tile of fprop or dgrad, as a sum over the taps and the chunks of channels."""
    a, b = regions
    TILE_M: tl.constexpr = TILE.m
    TILE_N: tl.constexpr = TILE.n
    WIDTH: tl.constexpr = TILE.width
    group, phase, down, across = find_image_tile(tl.program_id(0), tiling)
    sums = (tl.zeros((TILE_M, TILE_N), tl.float32), tl.zeros((TILE_M, TILE_N), tl.float32))
    for unit in range(load_tap(table, phase * tiling.taps).total * a.chunks.value):
        place, chunk = divide(tl.cast(unit, tl.int32), a.chunks)
        tap = load_tap(table, phase * tiling.taps + place)
        a_row = first_row(a, group, chunk) + tap.row + down * TILE_M
        b_row = first_row(b, group, chunk) + tap.number * b.cells + across * TILE_N
        x = load_pieces(
            pieces, space, a_row.to(tl.int64), k=0, SCHEME=SCHEME, ROWS=TILE_M, DEPTH=WIDTH, DESCRIPTORS=False
        )
        y = load_pieces(
            pieces, space, b_row.to(tl.int64), k=0, SCHEME=SCHEME, ROWS=TILE_N, DEPTH=WIDTH, DESCRIPTORS=False
        )
        sums = add_block(x, y, sums, one, SCHEME)
    rows, columns = down * TILE_M + tl.arange(0, TILE_M), across * TILE_N + tl.arange(0, TILE_N)
    buffers, total = (result, (bias, bias_stride), statistics), close_sums(sums[0], sums[1], SCHEME, TILE)
    filters = load_filters(buffers, out, b, group, columns)
    indices = rows[:, None], columns[None, :]
    store_images(buffers, out, a, tiling, (group, phase), indices, filters, total, CHANNELS_FIRST)


@triton.jit
def fetch_transposed(
    pieces: tl.tensor, space: Workspace, row: tl.tensor, SCHEME: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Load a block of pieces, transposed to channels by cells."""
    TILE_K: tl.constexpr = TILE.k
    WIDTH: tl.constexpr = TILE.width
    blocks = load_pieces(
        pieces, space, row.to(tl.int64), k=0, SCHEME=SCHEME, ROWS=TILE_K, DEPTH=WIDTH, DESCRIPTORS=False
    )
    turned = ()
    for piece in tl.static_range(len(blocks)):
        turned = turned + (blocks[piece].T,)
    return turned


@triton.jit
def dotwise_conv_weight(
    partials: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    regions: tl.tuple,
    slicing: Slicing,
    space: Workspace,
    one: tl.tensor,
    SCHEME: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Compute wgrad's partial sums. A tile is one unit by one chunk of filters."""
    WIDTH: tl.constexpr = TILE.width
    part, group, unit, chunk, start, end = find_weight_tile(tl.program_id(0), slicing)
    a_row, b_row = unit_row(table, regions[0], group, unit), first_row(regions[1], group, chunk)
    sums = (tl.zeros((WIDTH, WIDTH), tl.float32), tl.zeros((WIDTH, WIDTH), tl.float32))
    for cell in range(start, end, tl.constexpr(TILE.k)):
        x = fetch_transposed(pieces, space, a_row + cell, SCHEME, TILE)
        y = fetch_transposed(pieces, space, b_row + cell, SCHEME, TILE)
        sums = add_block(x, y, sums, one, SCHEME)
    rows, columns = unit * WIDTH + tl.arange(0, WIDTH), chunk * WIDTH + tl.arange(0, WIDTH)
    buffers, total = (partials, statistics), close_sums(sums[0], sums[1], SCHEME, TILE)
    store_partials(buffers, regions, slicing, (part, group), rows[:, None], columns[None, :], total, WIDTH)
