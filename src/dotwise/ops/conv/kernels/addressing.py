"""The arguments of the convolution kernels, and how a program finds a pixel, a tap and a tile.

A tap is one position of the filter. The split lays an image out in **cells**, each a pixel or a zero of the
padding, and a stride deals those out to several **phases**. A **slab** is one chunk of one group's channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Divisor(NamedTuple):
    """A number, with the factor and the shift that divide by it without a division."""

    value: Any
    factor: Any
    shift: Any


class Memory(NamedTuple):
    """A tensor's sizes and strides as its caller laid it out. A filter counts as an image of taps."""

    number: Any
    """The number of images, or of filters."""
    channels: Any
    """The number of channels in a group."""
    sizes: Any
    """The number of pixels along each of the three axes, whose strides are `strides`."""
    image_stride: Any
    group_stride: Any
    channel_stride: Any
    strides: Any


class Lines(NamedTuple):
    """An operand's grid. Each field has a value for each axis.

    Along an axis, place p lies in cell p // phases, and holds pixel p * step - lead.
    """

    spans: Any
    """The cells times the phases, as a `Divisor`."""
    phases: Any
    cells: Any
    steps: Any
    leads: Any


class Region(NamedTuple):
    """An operand's rows among the pieces, by slab, phase and cell, and its place among the statistics."""

    first: Any
    """The operand's first row among the pieces."""
    cells: Any
    """The number of cells in each phase, over all images."""
    slab_rows: Any
    """The number of rows in a slab, which is its phases times its cells."""
    chunks: Any
    slabs: Any
    """The fields `chunks` and `slabs` each hold a `Divisor`."""
    amaxes: Any
    """The start of the operand's largest magnitudes: one per image of each group, or one per channel."""
    counts: Any
    """The start of the operand's counts of faint values and of nonzero ones. There is a pair for each pixel
    or filter of each group, or for each channel."""
    count_step: Any
    """The distance from one phase's counts to the next. The taps of a filter share their counts."""
    group_counts: Any
    """The number of pairs of counts in each group."""


class Tiling(NamedTuple):
    """The tiles of the forward pass or the input's gradient, counted `down` the cells and `across` the
    channels."""

    down: Any
    across: Any
    phases: Any
    """The result's phases. The fields `down`, `across` and `phases` each hold a `Divisor`."""
    cells: Any
    spreads: Any
    """How many pixels of the result a cell makes. This and `cells` hold a `Divisor` for each axis."""
    taps: Any
    """The number of entries that the table has for each phase."""


class Slicing(NamedTuple):
    """The tiles of the weight's gradient. Their rows come in **units**: one chunk of channels at one tap."""

    windows: Any
    """The number of cells to sum over, up to the last at which a window starts."""
    depth: Any
    """The number of cells in a slice."""
    units: Any
    """The number of units in a group."""
    down: Any
    across: Any
    groups: Any
    """The fields `down`, `across` and `groups` each hold a `Divisor`."""
    filters: Any
    """The number of filters in a group."""


class Tap(NamedTuple):
    """An entry of the table of taps, which the first launch writes."""

    row: Any
    """The distance from a window's cell to the row of pieces that this tap meets."""
    number: Any
    """The tap's number in the filter."""
    offset: Any
    """The tap's offset in the filter's memory."""
    z: Any
    y: Any
    x: Any
    """The fields `z`, `y` and `x` are the tap's offset from the pixel at which a window starts."""
    total: Any
    """The number of taps in this tap's phase."""


TAP_FIELDS = tl.constexpr(len(Tap._fields))

# The statistics begin with three flags: the first operand is unusual, the second is, and a sum was redone.
FLAG_COUNT = tl.constexpr(3)
REDONE_FLAG = tl.constexpr(2)


class Division(NamedTuple):
    """A quotient and a remainder, as `divmod` gives them."""

    quotient: Any
    remainder: Any


class Unravelled(NamedTuple):
    """A flat index as its place along each axis, with the part that is left over for an outer dimension."""

    left_over: Any
    places: Any


@triton.jit
def divide(number: tl.tensor, by: Divisor) -> Division:
    """Return the quotient and the remainder of a number from 0 to 2^31."""
    quotient = ((number.to(tl.int64) * by.factor) >> by.shift).to(tl.int32)
    return Division(quotient, number - quotient * by.value)


@triton.jit
def unravel(number: tl.tensor, sizes: tl.tuple) -> Unravelled:
    """Return the number that is left over, and the place along each axis."""
    places = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        number, place = divide(number, sizes[axis])
        places = (place,) + places
    return Unravelled(number, places)


@triton.jit
def locate(memory: Memory, group: tl.tensor, image: tl.tensor, pixel: tl.tuple) -> tl.tuple:
    """Return the offset of the group's first channel at a pixel, and whether there is such a pixel."""
    offset = image.to(tl.int64) * memory.image_stride + group.to(tl.int64) * memory.group_stride
    inside = image < memory.number
    for axis in tl.static_range(3):
        offset += pixel[axis].to(tl.int64) * memory.strides[axis]
        inside &= (pixel[axis] >= 0) & (pixel[axis] < memory.sizes[axis])
    return offset, inside


@triton.jit
def load_flat(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load with a warp's lanes along the last dimension, where Triton cannot see that neighbours lie."""
    return tl.load(tl.ravel(pointers), tl.ravel(mask), 0).reshape(pointers.shape)


@triton.jit
def lanes_down(start: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Return start + offsets, for an access in which a warp's lanes should lie along the first of two axes.

    Where Triton cannot see which neighbours lie side by side, its choice of axis depends on its version.
    The hint only settles that choice: nothing is known of these offsets' alignment, so no access is widened.
    """
    return tl.max_contiguous(start + offsets, [2, 1])


@triton.jit
def scale_cell(cell: tl.tuple, factors: tl.tuple, addends: tl.tuple) -> tl.tuple:
    """Return cell * factor + addend along each of the three axes."""
    z = cell[0] * factors[0] + addends[0]
    return z, cell[1] * factors[1] + addends[1], cell[2] * factors[2] + addends[2]


@triton.jit
def locate_outputs(
    out: Memory, tiling: Tiling, group: tl.tensor, phase: tl.tensor, rows: tl.tensor
) -> tl.tuple:
    """Return these cells' image, their place in it, the result's offset, and whether the result has that
    pixel."""
    image, cell = unravel(rows, tiling.cells)
    spreads = (tiling.spreads[0].value, tiling.spreads[1].value, tiling.spreads[2].value)
    offset, inside = locate(
        out, group, image, scale_cell(cell, spreads, unravel(phase, tiling.spreads).places)
    )
    return image, cell, offset, inside


@triton.jit
def load_tap(table: tl.tensor, place: tl.tensor) -> Tap:
    """Load one entry of the table of taps."""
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
    """Return a tile's group and phase, and its place down and across."""
    rest, across = divide(index, tiling.across)
    band, phase = divide(rest, tiling.phases)
    group, down = divide(band, tiling.down)
    # Phases differ in their taps, so a program that takes tile after tile must not stay with one.
    turn = band * tiling.phases.value * tiling.across.value // tl.num_programs(0)
    return group, divide(phase + turn, tiling.phases).remainder, down, across


@triton.jit
def find_weight_tile(index: tl.tensor, slicing: Slicing) -> tl.tuple:
    """Return a tile's slice and group, its place down and across, and the range of cells that it sums
    over."""
    rest, across = divide(index, slicing.across)
    rest, down = divide(rest, slicing.down)
    part, group = divide(rest, slicing.groups)
    start = part * slicing.depth
    return part, group, down, across, start, tl.minimum(start + slicing.depth, slicing.windows)


@triton.jit
def first_row(region: Region, group: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Return the first row of a slab's pieces."""
    return region.first + (group * region.chunks.value + chunk) * region.slab_rows


@triton.jit
def unit_row(table: tl.tensor, region: Region, group: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Return the row of pieces that the first window meets in this unit."""
    place, chunk = divide(unit, region.chunks)
    return first_row(region, group, chunk) + load_tap(table, place).row
