"""The epilogue of the convolution kernels. Rows and columns are indices that broadcast together.

The split has scaled each image, filter or channel by a power of two, whose exponent is its **shift**. The
shift follows from the largest magnitude. In an operand's `Region` of the statistics, the largest magnitudes
start at `amaxes`. The epilogue undoes the scales. It divides the corrections, which are the products with a
low piece, by the scheme's `low_piece_scale`. It also gives back `TILE.shrinkage`, the share of a sum that the
tensor cores' truncation is expected to take.

A `Tiling` describes the tiles of fprop, the forward pass, or of dgrad, the input's gradient, where a stride
deals the pixels out to several phases. A `Slicing` describes those of wgrad, the weight's gradient. A unit of
its rows is one chunk of channels at one position of the filter. `Memory` holds the result's sizes and
strides.

`lanes_down` adds offsets so that a warp's lanes lie along the first axis.
"""

import triton
import triton.language as tl

from dotwise.ops.conv.kernels.addressing import (
    Memory,
    Region,
    Slicing,
    Tiling,
    divide,
    lanes_down,
    locate_outputs,
)
from dotwise.split.pieces import shift_for, unscale


@triton.jit
def close_sums(
    main: tl.tensor, corrections: tl.tensor, SCHEME: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Add the corrections to the main sum, and give back what truncation took, unless the total may be
    exact."""
    total = main + corrections * (1 / SCHEME.low_piece_scale)
    if TILE.shrinkage > 0:
        lost = (total - main) * -SCHEME.low_piece_scale + corrections
        # Scaled, any loss that matters is the larger. A comparison would take twice the instructions.
        total = tl.fma(total, tl.minimum(tl.abs(lost), TILE.shrinkage), total)
    return total


@triton.jit
def load_shift(statistics: tl.tensor, region: Region, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load the shifts at these places among an operand's statistics."""
    return shift_for(tl.load(statistics + region.amaxes + index, mask, 0))


@triton.jit
def load_bias(bias: tl.tuple, out: Memory, group: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Load the columns' bias. `bias` holds its address and its stride, which is negative if there is none."""
    channels = (group * out.channels + columns).to(tl.int64)
    return tl.load(bias[0] + channels * bias[1], columns < tl.where(bias[1] >= 0, out.channels, 0), 0.0)


@triton.jit
def load_filters(
    buffers: tl.tuple, out: Memory, region: Region, group: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    """Load the shift and the bias of each of these filters."""
    _, bias, statistics = buffers
    shift = load_shift(statistics, region, group * out.channels + columns, columns < out.channels)
    return shift, load_bias(bias, out, group, columns)


@triton.jit
def store_images(
    buffers: tl.tuple,
    out: Memory,
    region: Region,
    tiling: Tiling,
    place: tl.tuple,
    indices: tl.tuple,
    filters: tl.tuple,
    sums: tl.tensor,
    LANES_DOWN: tl.constexpr,
) -> None:
    """Unscale and store a tile of fprop or dgrad. `filters` is what `load_filters` gives for its columns.

    With `LANES_DOWN`, a warp stores neighbouring pixels, which lie side by side if the channels come first.
    """
    result, _, statistics = buffers
    group, phase = place
    rows, columns = indices
    image, _cell, offset, inside = locate_outputs(out, tiling, group, phase, rows)
    shift = load_shift(statistics, region, group * out.number + image, inside)
    values = unscale(sums, shift, filters[0][None, :]) + filters[1][None, :]
    steps = columns.to(tl.int64) * out.channel_stride
    stored = lanes_down(result, offset + steps) if LANES_DOWN else result + offset + steps
    tl.store(stored, values, inside & (columns < out.channels))


@triton.jit
def locate_partials(
    slicing: Slicing, place: tl.tuple, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """Return the offsets of partial sums and a mask. They lie by slice, group, filter, unit and channel."""
    part, group = place
    filters = (part * slicing.groups.value + group).to(tl.int64) * slicing.filters + columns
    offsets = filters * (slicing.units * WIDTH) + rows
    return offsets, (rows < slicing.units * WIDTH) & (columns < slicing.filters)


@triton.jit
def store_partials(
    buffers: tl.tuple,
    regions: tl.tuple,
    slicing: Slicing,
    place: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Unscale and store a tile of wgrad's partial sums."""
    partials, statistics = buffers
    a, b = regions
    channels = (place[1] * a.chunks.value + divide(rows // WIDTH, a.chunks).remainder) * WIDTH + rows % WIDTH
    a_shift = load_shift(statistics, a, channels, rows < slicing.units * WIDTH)
    b_shift = load_shift(
        statistics, b, place[1] * b.chunks.value * WIDTH + columns, columns < slicing.filters
    )
    offsets, inside = locate_partials(slicing, place, rows, columns, WIDTH)
    tl.store(partials + offsets, unscale(sums, a_shift, b_shift), inside)
