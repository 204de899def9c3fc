"""What the kernels are told of a convolution, and how they find a pixel, a tap and a tile.

`ops/conv/grid.py` explains cells and phases. A **slab** is one chunk of one group's channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Divisor(NamedTuple):
    """A number, with what divides by it in a product and a shift."""

    value: Any
    factor: Any
    shift: Any


class Memory(NamedTuple):
    """A tensor as its caller laid it out: `problem.Images`."""

    number: Any
    channels: Any
    sizes: Any
    image_stride: Any
    group_stride: Any
    channel_stride: Any
    strides: Any


class Lines(NamedTuple):
    """An operand's grid, with a value for each axis in each field."""

    spans: Any
    """Divisors: the cells times the phases."""
    phases: Any
    cells: Any
    steps: Any
    leads: Any


class Region(NamedTuple):
    """An operand's rows among the pieces, by slab, phase and cell; and its place among the statistics."""

    first: Any
    cells: Any
    slab_rows: Any
    chunks: Any
    slabs: Any
    """Both are divisors."""
    tops: Any
    """Where its largest magnitudes start: one for each image of each group, or for each channel."""
    counts: Any
    """Where its counts start: two for each pixel or filter of each group, or for each channel."""
    count_step: Any
    """From one phase's counts to the next. The taps of a filter share theirs."""
    group_counts: Any


class Tiling(NamedTuple):
    """The tiles of a result of images."""

    down: Any
    across: Any
    phases: Any
    """Those three are divisors. The phases are the result's."""
    cells: Any
    spreads: Any
    """Both have a divisor for each axis."""
    taps: Any
    """The places in the table for each phase."""


class Slicing(NamedTuple):
    """The tiles of a weight's gradient. Their rows come in **units**: one chunk of channels at one tap."""

    windows: Any
    depth: Any
    """The cells in a slice."""
    units: Any
    down: Any
    across: Any
    groups: Any
    """Those three are divisors."""
    filters: Any


class Tap(NamedTuple):
    """An entry of the table that the first launch writes."""

    row: Any
    """From a window's cell to the row of its pieces that this tap meets."""
    number: Any
    """Among the filter's."""
    offset: Any
    """In the filter's memory."""
    z: Any
    y: Any
    x: Any
    """What it adds to the pixel at which a window starts."""
    total: Any
    """Of the taps in its phase."""


TAP_FIELDS = tl.constexpr(len(Tap._fields))

# The first words of the statistics: whether the first operand is unusual, the second, and any sum redone.
FLAGS = tl.constexpr(3)
REDONE = tl.constexpr(2)


@triton.jit
def divide(number: tl.tensor, by: Divisor) -> tl.tuple:
    """The quotient and the rest, of a number from 0 to 2^31."""
    quotient = ((number.to(tl.int64) * by.factor) >> by.shift).to(tl.int32)
    return quotient, number - quotient * by.value


@triton.jit
def unravel(number: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """What is left over, and the place along each axis."""
    rest, x = divide(number, sizes[2])
    rest, y = divide(rest, sizes[1])
    rest, z = divide(rest, sizes[0])
    return rest, (z, y, x)


@triton.jit
def locate(memory: Memory, group: tl.tensor, image: tl.tensor, pixel: tl.tuple) -> tl.tuple:
    """The offset of the group's first channel there, and whether there is such a pixel."""
    offset = image.to(tl.int64) * memory.image_stride + group.to(tl.int64) * memory.group_stride
    inside = image < memory.number
    for axis in tl.static_range(3):
        offset += pixel[axis].to(tl.int64) * memory.strides[axis]
        inside &= (pixel[axis] >= 0) & (pixel[axis] < memory.sizes[axis])
    return offset, inside


@triton.jit
def scaled(cell: tl.tuple, factors: tl.tuple, addends: tl.tuple) -> tl.tuple:
    z = cell[0] * factors[0] + addends[0]
    return z, cell[1] * factors[1] + addends[1], cell[2] * factors[2] + addends[2]


@triton.jit
def locate_outputs(
    out: Memory, tiling: Tiling, group: tl.tensor, phase: tl.tensor, rows: tl.tensor
) -> tl.tuple:
    """For these cells: the image, the cell in it, the result's offset, and whether it has such a pixel."""
    image, cell = unravel(rows, tiling.cells)
    spreads = (tiling.spreads[0].value, tiling.spreads[1].value, tiling.spreads[2].value)
    offset, inside = locate(out, group, image, scaled(cell, spreads, unravel(phase, tiling.spreads)[1]))
    return image, cell, offset, inside


@triton.jit
def load_tap(table: tl.tensor, place: tl.tensor) -> Tap:
    entry = table + place * TAP_FIELDS
    return Tap(
        tl.load(entry).to(tl.int32),
        tl.load(entry + 1).to(tl.int32),
        tl.load(entry + 2),
        tl.load(entry + 3).to(tl.int32),
        tl.load(entry + 4).to(tl.int32),
        tl.load(entry + 5).to(tl.int32),
        tl.load(entry + 6).to(tl.int32),
    )


@triton.jit
def find_image_tile(index: tl.tensor, tiling: Tiling) -> tl.tuple:
    """A tile's group and phase, and its place down and across."""
    rest, across = divide(index, tiling.across)
    band, phase = divide(rest, tiling.phases)
    group, down = divide(band, tiling.down)
    # Phases differ in their taps, so a program that takes tile after tile must not stay with one.
    turn = band * tiling.phases.value * tiling.across.value // tl.num_programs(0)
    return group, divide(phase + turn, tiling.phases)[1], down, across


@triton.jit
def find_weight_tile(index: tl.tensor, slicing: Slicing) -> tl.tuple:
    """A tile's slice and group, its place down and across, and the cells that it sums over."""
    rest, across = divide(index, slicing.across)
    rest, down = divide(rest, slicing.down)
    part, group = divide(rest, slicing.groups)
    start = part * slicing.depth
    return part, group, down, across, start, tl.minimum(start + slicing.depth, slicing.windows)


@triton.jit
def first_row(region: Region, group: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Of that slab's pieces."""
    return region.first + (group * region.chunks.value + chunk) * region.slab_rows


@triton.jit
def unit_row(table: tl.tensor, region: Region, group: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """The row that the first window meets there."""
    place, chunk = divide(unit, region.chunks)
    return first_row(region, group, chunk) + load_tap(table, place).row
