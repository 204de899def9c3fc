"""The kernels of direct convolutions, which read the operands where they lie and make no pieces.

A program **holds** a tile of pixels of one tensor, and each filter tap **reads** the other tensor at an
offset from them. fprop and wgrad hold the output's pixels, and dgrad holds the input's. A filter is taken
in **lines** along its last axis, and each line in unrolled **strips** of taps.
A depthwise weight is contiguous.

fprop is the forward pass, dgrad the input's gradient, and wgrad the weight's. `FORM` holds the options that
are compiled in. Those are the tile's `rows` of pixels, its `columns` of channels and its `filters`, the taps
in a `strip`, and the `strips` that a program of wgrad sums. `spreads` are the layer's strides in dgrad, and
otherwise 1. A line is `ragged` if its last strip reaches past the filter. `vectors` say whether the read and
the held tensor have their channels last, in aligned fours.

`lanes_down` adds offsets so that a warp's lanes lie along the first axis. `load_flat` loads a tile with those
lanes along its last axis, and `unravel` turns a number into an image and its places along the axes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.language import tl_dot
from dotwise.ops.conv.kernels.addressing import lanes_down, load_flat, unravel

REDUCED_SLICES, REDUCED_VALUES = tl.constexpr(32), tl.constexpr(32)
"""The slices and the values that a program of wgrad's last launch adds at a time."""


class Strides(NamedTuple):
    """A tensor's strides. For a weight, `image` steps between filters."""

    image: Any
    channel: Any
    axes: Any


class Window(NamedTuple):
    """On each axis, tap t of held place p reads place p * stride + start + t * dilation.

    In dgrad the dilation is negative, and that place counts only if the layer's stride divides it.
    `held_sizes` and `taps` have a number for each axis, with the factor that divides by it quickly.
    """

    pixels: Any
    """The number of held pixels in the whole batch."""
    channels: Any
    """The number of channels that are read in each group, or in all for a depthwise layer."""
    held_sizes: Any
    read_sizes: Any
    taps: Any
    lines: Any
    """The number of a filter's lines."""
    strides: Any
    starts: Any
    dilations: Any
    tap_step: Any
    """The distance in memory between what two neighbouring taps of a line read."""


@triton.jit
def load_pixels(pointers: tl.tensor, mask: tl.tensor, VECTORS: tl.constexpr) -> tl.tensor:
    """Load a tile of pixels by channels. A warp's lanes lie along the pixels, unless it loads `VECTORS`."""
    if VECTORS:
        values = tl.load(pointers, mask, 0.0)
    else:
        values = load_flat(pointers.T, tl.broadcast_to(mask, pointers.shape).T).T
    return values


@triton.jit
def store_pixels(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, VECTORS: tl.constexpr) -> None:
    """Store a tile of pixels by channels, with a warp's lanes laid as in `load_pixels`."""
    if VECTORS:
        tl.store(pointers, values, mask)
    else:
        tl.store(tl.ravel(pointers.T), tl.ravel(values.T), tl.ravel(mask.T))


@triton.jit
def offset_of(image: tl.tensor, places: tl.tuple, strides: Strides) -> tl.tensor:
    """Return the offset of an image's first channel at these places along its axes."""
    offset = image * strides.image
    for axis in tl.static_range(len(places)):
        offset += places[axis] * strides.axes[axis]
    return offset


@triton.jit
def find_place(places: tl.tuple, taps: tl.tuple, window: Window, AXIS: tl.constexpr) -> tl.tensor:
    """Return the place along one axis that these taps read for these held pixels."""
    return places[AXIS] * window.strides[AXIS] + window.starts[AXIS] + taps[AXIS] * window.dilations[AXIS]


@triton.jit
def find_pixel(place: tl.tensor, size: tl.tensor, SPREAD: tl.constexpr) -> tl.tuple:
    """Return the pixel at a place along an axis that has one at every `SPREAD` places, and if it exists."""
    place = place.to(tl.uint32)
    pixel = place // SPREAD
    # A negative place has wrapped around to a huge one.
    return pixel.to(tl.int32), (pixel < size.to(tl.uint32)) & (place % SPREAD == 0)


@triton.jit
def open_line(
    offset: tl.tensor,
    inside: tl.tensor,
    places: tl.tuple,
    taps: tl.tuple,
    window: Window,
    read: Strides,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Move an image's offsets and their mask along all axes but the last, to what these taps read."""
    for axis in tl.static_range(len(places) - 1):
        pixel, exists = find_pixel(
            find_place(places, taps, window, axis), window.read_sizes[axis], tl.constexpr(FORM.spreads[axis])
        )
        offset, inside = offset + pixel * read.axes[axis], inside & exists
    return offset, inside


@triton.jit
def read_strip(
    start: tl.tensor,
    pixels: tl.tuple,
    taps: tl.tuple,
    window: Window,
    read: Strides,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Load what a strip of taps reads for a tile of pixels, and return the values and the pixels' masks.

    `start` points at each channel. `pixels` holds each pixel's image, its places and whether it exists.
    """
    image, places, inside = pixels
    LAST: tl.constexpr = len(places) - 1
    SPREAD: tl.constexpr = FORM.spreads[LAST]
    offset, inside = open_line(image * read.image, inside, places, taps, window, read, FORM)
    first = find_place(places, taps, window, LAST)
    values, masks = (), ()
    for tap in tl.static_range(tl.constexpr(FORM.strip)):
        pixel, exists = find_pixel(first + tap * window.dilations[LAST], window.read_sizes[LAST], SPREAD)
        if SPREAD == 1:
            # The taps share this sum, so each adds only a constant or a scalar to it.
            pointers = start + (offset + first * read.axes[LAST]) + tap * window.tap_step
        else:
            pointers = start + (offset + pixel * read.axes[LAST])
        exists &= inside
        values, masks = values + (load_pixels(pointers, exists, FORM.vectors[0]),), masks + (exists,)
    return values, masks


@triton.jit
def find_channels(block: tl.tensor, window: Window, FORM: tl.constexpr) -> tl.tuple:
    """Return a block's channels, and which exist. The others wrap around, so their loads need no mask."""
    channels = block * FORM.columns + tl.arange(0, FORM.columns)[None, :]
    return channels % window.channels, channels < window.channels


@triton.jit
def find_strip(strip: tl.tensor, width: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return the number of the first tap in a filter's strip of that number."""
    strips = tl.cdiv(width, FORM.strip)
    return strip // strips * width + strip % strips * FORM.strip


@triton.jit
def dotwise_depthwise_images(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    read: Strides,
    held: Strides,
    window: Window,
    bias_stride: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Compute a tile of fprop or dgrad as one chain of FMA. A negative `bias_stride` means no bias."""
    width, across = window.taps[len(window.taps) - 1].value, tl.cdiv(window.channels, FORM.columns)
    rows = tl.program_id(0) // across * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    channels, has_channel = find_channels(tl.program_id(0) % across, window, FORM)
    image, places = unravel(rows, window.held_sizes)
    pixels, start = (image, places, rows < window.pixels), x + channels * read.channel
    weight += channels * (window.lines * width)

    total = tl.full((FORM.rows, FORM.columns), 0, tl.float32)
    for line in tl.range(window.lines, num_stages=1):
        for first in tl.range(0, width, FORM.strip, num_stages=1):
            number = tl.cast(line * width + first, tl.int32)
            values, masks = read_strip(start, pixels, unravel(number, window.taps).places, window, read, FORM)
            for tap in tl.static_range(tl.constexpr(FORM.strip)):
                is_tap = tl.full(channels.shape, first + tap, tl.int32) < width if FORM.ragged else True
                factor = tl.load(weight + number + tap, is_tap)
                # As in PyTorch's depthwise kernels, padding is skipped, so that no Inf or NaN meets it.
                counts = masks[tap] & is_tap
                total = tl.where(counts, tl.fma(values[tap], factor, total), total)
    if bias_stride >= 0:
        total += tl.load(bias + channels * bias_stride)
    out += channels * held.channel + offset_of(image, places, held)
    store_pixels(out, total, pixels[2] & has_channel, FORM.vectors[1])


@triton.jit
def dotwise_depthwise_weight(
    x: tl.tensor,
    grad: tl.tensor,
    partials: tl.tensor,
    read: Strides,
    held: Strides,
    window: Window,
    depth: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Sum a slice of `depth` pixels for a few strips of some channels' filters."""
    width, across = window.taps[len(window.taps) - 1].value, tl.cdiv(window.channels, FORM.columns)
    strips = window.lines * tl.cdiv(width, FORM.strip)
    down = tl.cdiv(strips, FORM.strips)
    first_strip, rest = tl.program_id(0) % down * FORM.strips, tl.program_id(0) // down
    channels, has_channel = find_channels(rest % across, window, FORM)
    slice, start = rest // across, x + channels * read.channel
    end = tl.minimum((slice + 1) * depth, window.pixels)

    totals = (tl.full((FORM.rows, FORM.columns), 0, tl.float32),) * (FORM.strips * FORM.strip)
    for first in tl.range(slice * depth, end, FORM.rows, num_stages=1):
        rows = first + tl.arange(0, FORM.rows)[:, None]
        image, places = unravel(rows, window.held_sizes)
        pixels = image, places, rows < window.pixels
        factor = load_pixels(
            grad + channels * held.channel + offset_of(image, places, held), pixels[2], FORM.vectors[1]
        )
        updated = ()
        for strip in tl.static_range(tl.constexpr(FORM.strips)):
            taps = unravel(find_strip(first_strip + strip, width, FORM), window.taps).places
            values, masks = read_strip(start, pixels, taps, window, read, FORM)
            for tap in tl.static_range(tl.constexpr(FORM.strip)):
                total = totals[strip * FORM.strip + tap]
                updated = updated + (tl.where(masks[tap], tl.fma(values[tap], factor, total), total),)
        totals = updated

    partials += (slice * window.channels + channels) * (window.lines * width)
    for strip in tl.static_range(tl.constexpr(FORM.strips)):
        number = find_strip(first_strip + strip, width, FORM)
        for tap in tl.static_range(tl.constexpr(FORM.strip)):
            summed = tl.sum(totals[strip * FORM.strip + tap], 0, keep_dims=True)
            if (first_strip + strip < strips) & (number % width + tap < width):
                tl.store(partials + number + tap, summed, has_channel)


@triton.jit
def dotwise_direct_weight(
    x: tl.tensor,
    grad: tl.tensor,
    partials: tl.tensor,
    read: Strides,
    held: Strides,
    window: Window,
    depth: tl.tensor,
    filters: Strides,
    groups: tl.tensor,
    group_filters: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Sum a slice of `depth` pixels of any wgrad as an implicit GEMM, of filters by channels and taps."""
    LAST: tl.constexpr = len(window.taps) - 1
    filter_size = window.channels * window.lines * window.taps[LAST].value
    down, across = tl.cdiv(group_filters, FORM.filters), tl.cdiv(filter_size, FORM.columns)
    tile, rest = tl.program_id(0) % (down * across), tl.program_id(0) // (down * across)
    group, slice = rest % groups, rest // groups
    own = tile % down * FORM.filters + tl.arange(0, FORM.filters)[None, :]
    columns = tile // down * FORM.columns + tl.arange(0, FORM.columns)[None, :]
    channels, taps = unravel(columns, window.taps)
    x += (group * window.channels + channels) * read.channel
    grad += (group * group_filters + own) * held.channel

    total = tl.full((FORM.filters, FORM.columns), 0, tl.float64)
    for first in range(slice * depth, tl.minimum((slice + 1) * depth, window.pixels), FORM.rows):
        rows = first + tl.arange(0, FORM.rows)[:, None]
        image, places = unravel(rows, window.held_sizes)
        has_pixel = rows < window.pixels
        offset, inside = open_line(
            image * read.image, has_pixel & (columns < filter_size), places, taps, window, read, FORM
        )
        pixel, exists = find_pixel(find_place(places, taps, window, LAST), window.read_sizes[LAST], 1)
        # Flat loads would lose the swizzle in shared memory, and the kernel would take three times as long.
        values = tl.load(lanes_down(x, offset + pixel * read.axes[LAST]), inside & exists, 0.0)
        offset = offset_of(image, places, held)
        pointers = grad + offset if FORM.vectors[1] else lanes_down(grad, offset)
        factors = tl.load(pointers, has_pixel & (own < group_filters), 0.0)
        if FORM.in_float64:
            total = tl_dot(factors.T.to(tl.float64), values.to(tl.float64), "ieee", total)
        else:
            total += tl_dot(factors.T, values, "ieee")

    place = offset_of((group * group_filters + own).T, taps, filters) + channels * filters.channel
    partials += slice * (groups * group_filters * filter_size)
    tl.store(partials + place, total.to(tl.float32), (own < group_filters).T & (columns < filter_size))


@triton.jit
def dotwise_direct_reduce(partials: tl.tensor, out: tl.tensor, slices: tl.tensor, size: tl.tensor) -> None:
    """Add up wgrad's slices in a fixed order. They are many and short, so threads share them out too."""
    columns = tl.program_id(0) * REDUCED_VALUES + tl.arange(0, REDUCED_VALUES)
    total = tl.zeros((REDUCED_SLICES, REDUCED_VALUES), tl.float64)
    for first in range(0, slices, REDUCED_SLICES):
        rows = first + tl.arange(0, REDUCED_SLICES)[:, None]
        total += tl.load(partials + (rows * size + columns), (rows < slices) & (columns < size), 0.0)
    tl.store(out + columns, tl.sum(total, 0).to(tl.float32), columns < size)
