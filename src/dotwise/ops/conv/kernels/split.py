"""The split of a convolution's operands: one launch finds their scales, and the next cuts the pieces.

A scale must be the same over all of a sum. So each image and each filter has one, and for the weight's
gradient, wgrad, each channel. It comes from the finite values alone, so Inf and NaN spoil only the sums that
they are in. The atomic operations are on integers, and so give the same bits in any order.

An operand is read through its `Memory`, which holds its sizes and strides, a slab at a time: one chunk of one
group's channels. A place is a pixel or a zero of the padding. A stride deals the places out to several
phases, so a place's pieces go to a cell of one phase. `Lines` holds that grid of cells, axis by axis.

A `Region` is an operand's part of the statistics, and of the `Workspace`, the matrix that holds all pieces.
The largest magnitudes start at its `amaxes`, and each gives a shift, the exponent of a scale. The other
statistics count faint values, whose pieces lose bits, and terms, which are any nonzero values.
`UNKNOWN_WEIGHT` marks a row whose magnitudes have not been added up.

`SIDE` is 0 for the first operand, and 1 for the second. `FORM` holds the options that are compiled in, such
as `pdl`: programmatic dependent launch, which lets a kernel start while the one before it ends. `load_flat`
loads a tile with a warp's lanes along its last axis.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.language.rounding import INFINITY_BITS, magnitude_bits
from dotwise.ops.conv.kernels.addressing import Lines, Memory, Region, divide, load_flat, locate, unravel
from dotwise.ops.conv.kernels.storing import load_shift
from dotwise.split.addressing import Workspace, grid_dependency_wait
from dotwise.split.pieces import cut_pieces, power_of_two
from dotwise.split.statistics import UNKNOWN_WEIGHT, any_unusual, summarise_rows


class Share(NamedTuple):
    """The number of blocks in each slab of an operand, and how many programs take them in turn."""

    blocks: Any
    step: Any


@triton.jit
def find_places(block: tl.tensor, lines: Lines, ROWS: tl.constexpr) -> tl.tuple:
    """Return the image, the pixel, the phase and the cell of each place in a block."""
    image, place = unravel(block * ROWS + tl.arange(0, ROWS), lines.spans)
    cell, phase, pixel = image, 0 * image, ()
    for axis in tl.static_range(3):
        quotient, rest = divide(place[axis], lines.phases[axis])
        cell, phase = cell * lines.cells[axis] + quotient, phase * lines.phases[axis].value + rest
        pixel = pixel + (place[axis] * lines.steps[axis] - lines.leads[axis],)
    return image, pixel, phase, cell


@triton.jit
def load_block(
    x: tl.tensor,
    memory: Memory,
    region: Region,
    slab: tl.tensor,
    places: tl.tuple,
    SIDE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Load a block of places by channels, with zeros for the padding."""
    WIDTH: tl.constexpr = FORM.width
    group, chunk = divide(slab, region.chunks)
    offset, inside = locate(memory, group, places[0], places[1])
    channels = chunk * WIDTH + tl.arange(0, WIDTH)
    steps, present = channels.to(tl.int64) * memory.channel_stride, channels < memory.channels
    if FORM.readings[SIDE] == "across":
        values = load_flat(x + offset[None, :] + steps[:, None], present[:, None] & inside[None, :]).T
    elif FORM.readings[SIDE] == "along":
        values = load_flat(x + offset[:, None] + steps[None, :], inside[:, None] & present[None, :])
    else:
        values = tl.load(x + offset[:, None] + steps[None, :], inside[:, None] & present[None, :], 0.0)
    return values


@triton.jit
def finite_bits(values: tl.tensor) -> tl.tensor:
    """Return the bits of each value's magnitude, or 0 for Inf and NaN."""
    return tl.where(magnitude_bits(values) < INFINITY_BITS, magnitude_bits(values), 0)


@triton.jit
def measure(
    program: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    memory: Memory,
    lines: Lines,
    region: Region,
    share: Share,
    SIDE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Raise the largest magnitudes by those of one slab's blocks, in few atomic operations."""
    ROWS: tl.constexpr = FORM.rows
    WIDTH: tl.constexpr = FORM.width
    first, slab = divide(program, region.slabs)
    if FORM.by_channel:
        amax = tl.zeros((ROWS, WIDTH), tl.int32)
        for block in tl.range(first, share.blocks, share.step, num_stages=1):
            values = load_block(x, memory, region, slab, find_places(block, lines, ROWS), SIDE, FORM)
            amax = tl.maximum(amax, finite_bits(values))
        tl.atomic_max(
            statistics + region.amaxes + slab * WIDTH + tl.arange(0, WIDTH), tl.max(amax, 0), sem="relaxed"
        )
    else:
        places = find_places(first, lines, ROWS)
        amax = tl.max(finite_bits(load_block(x, memory, region, slab, places, SIDE, FORM)), 1)
        amaxes = statistics + region.amaxes + divide(slab, region.chunks).quotient * memory.number
        # Most blocks lie in one image.
        image, leader = places[0], unravel(first * ROWS, lines.spans).left_over
        tl.atomic_max(
            amaxes + leader, tl.max(tl.where(image == leader, amax, 0)), leader < memory.number, "relaxed"
        )
        tl.atomic_max(amaxes + image, amax, (amax > 0) & (image != leader), "relaxed")


@triton.jit
def cut_block(
    program: tl.tensor,
    x: tl.tensor,
    buffers: tl.tuple,
    memory: Memory,
    lines: Lines,
    region: Region,
    space: Workspace,
    SIDE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Store a block's pieces, and add to the counts of its faint values and its terms."""
    pieces, statistics = buffers
    ROWS: tl.constexpr = FORM.rows
    WIDTH: tl.constexpr = FORM.width
    SCHEME: tl.constexpr = FORM.scheme
    block, slab = divide(program, region.slabs)
    places = find_places(block, lines, ROWS)
    lanes = tl.arange(0, WIDTH)
    group = divide(slab, region.chunks).quotient
    values = load_block(x, memory, region, slab, places, SIDE, FORM)
    image, _, phase, cell = places
    if FORM.by_channel:
        shift = load_shift(statistics, region, slab * WIDTH + lanes, lanes < WIDTH)
        scaled = values * power_of_two(shift)[None, :]
    else:
        shift = load_shift(statistics, region, group * memory.number + image, image < memory.number)
        scaled = values * power_of_two(shift)[:, None]
    rows = region.first + slab * region.slab_rows + phase * region.cells + cell
    parts = cut_pieces(scaled, SCHEME)
    for piece in tl.static_range(len(parts)):
        start = pieces + (rows + piece * space.rows).to(tl.int64) * WIDTH
        tl.store(start[:, None] + lanes[None, :], parts[piece], (cell < region.cells)[:, None])

    # Inf and NaN count as faint, so that the guard looks at their sums.
    strong = (magnitude_bits(values) < INFINITY_BITS) & (tl.abs(scaled) >= SCHEME.faint)
    faint, counts = ((values != 0) & ~strong).to(tl.int32), statistics + region.counts
    if FORM.by_channel:
        found = 0 * shift
        if tl.max(tl.max(faint, 1)) > 0:
            found = tl.sum(faint, 0)
        record(statistics + SIDE, counts + 2 * (slab * WIDTH + lanes), shift, found, 0 * shift)
    else:
        counts += 2 * (group * region.group_counts + phase * region.count_step + cell)
        both = tl.where(cell < region.cells, tl.sum(faint * 65536 + (values != 0).to(tl.int32), 1), 0)
        record(statistics + SIDE, counts, shift, both >> 16, both & 65535)


@triton.jit
def record(flag: tl.tensor, counts: tl.tensor, shift: tl.tensor, faint: tl.tensor, terms: tl.tensor) -> None:
    """Add to the counts of faint values and of terms, and raise the guard's flag if a row is unusual."""
    tl.atomic_add(counts, faint, faint > 0, "relaxed")
    tl.atomic_add(counts + 1, terms, terms > 0, "relaxed")
    if any_unusual(summarise_rows(shift, faint, terms == 0, terms == 1, UNKNOWN_WEIGHT)):
        tl.store(flag, 1)


@triton.jit
def dotwise_conv_split(
    a: tl.tensor,
    b: tl.tensor,
    pieces: tl.tensor,
    statistics: tl.tensor,
    a_memory: Memory,
    b_memory: Memory,
    lines: tl.tuple,
    regions: tl.tuple,
    shares: tl.tuple,
    space: Workspace,
    FORM: tl.constexpr,
) -> None:
    """Split both operands. One launch finds their scales, and a second, `FORM.cutting`, writes pieces."""
    if FORM.pdl:
        grid_dependency_wait()
    # The second launch goes backwards: what was read last is likeliest to be in the cache still.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if FORM.cutting else tl.program_id(0)
    later, buffers = program - shares[0].step * regions[0].slabs.value, (pieces, statistics)
    if FORM.cutting:
        if later < 0:
            cut_block(program, a, buffers, a_memory, lines[0], regions[0], space, 0, FORM)
        else:
            cut_block(later, b, buffers, b_memory, lines[1], regions[1], space, 1, FORM)
    elif later < 0:
        measure(program, a, statistics, a_memory, lines[0], regions[0], shares[0], 0, FORM)
    else:
        measure(later, b, statistics, b_memory, lines[1], regions[1], shares[1], 1, FORM)
