"""The split of a convolution's operands: one launch finds their scales, and the next cuts the pieces.

A scale must be the same over all of a sum. So each image and each filter has one, and for a weight's gradient
each channel. It comes from the finite values alone, so Inf and NaN spoil only the sums that they are in. The
atomic operations are on integers, and give the same in any order.
"""

import triton
import triton.language as tl

from dotwise.ops.conv.kernels.addressing import Lines, Memory, Region, divide, locate, unravel
from dotwise.split.addressing import Workspace, wait_for_earlier_launch
from dotwise.split.pieces import cut, magnitude_bits, power_of_two, shift_for
from dotwise.split.statistics import UNWEIGHED, any_unusual, summarise

INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def load_flat(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """With a warp's lanes along the last dimension. Triton cannot see that neighbours lie there."""
    return tl.load(tl.ravel(pointers), tl.ravel(mask), 0.0).reshape(pointers.shape)


@triton.jit
def split_block(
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
    """Some places of one slab."""
    pieces, statistics = buffers
    ROWS: tl.constexpr = FORM.rows
    WIDTH: tl.constexpr = FORM.width
    block, slab = divide(program, region.slabs)
    group, chunk = divide(slab, region.chunks)
    places, lanes = block * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    image, place = unravel(places, lines.spans)
    cell, phase, pixel = image, 0 * image, ()
    for axis in tl.static_range(3):
        quotient, rest = divide(place[axis], lines.phases[axis])
        cell, phase = cell * lines.cells[axis] + quotient, phase * lines.phases[axis].value + rest
        pixel = pixel + (place[axis] * lines.steps[axis] - lines.leads[axis],)
    offset, inside = locate(memory, group, image, pixel)
    channels = chunk * WIDTH + lanes
    steps, present = channels.to(tl.int64) * memory.channel_stride, channels < memory.channels
    if FORM.readings[SIDE] == "across":
        values = load_flat(x + offset[None, :] + steps[:, None], present[:, None] & inside[None, :]).T
    elif FORM.readings[SIDE] == "along":
        values = load_flat(x + offset[:, None] + steps[None, :], inside[:, None] & present[None, :])
    else:
        values = tl.load(x + offset[:, None] + steps[None, :], inside[:, None] & present[None, :], 0.0)
    finite = magnitude_bits(values) < INFINITY

    if FORM.by_channel:
        tops = statistics + region.tops + slab * WIDTH + lanes
    else:
        tops = statistics + region.tops + group * memory.number
    if FORM.cutting:
        if FORM.by_channel:
            shift = shift_for(tl.load(tops))
            scaled = values * power_of_two(shift)[None, :]
        else:
            shift = shift_for(tl.load(tops + image, inside, 0))
            scaled = values * power_of_two(shift)[:, None]
        rows = region.first + slab * region.slab_rows + phase * region.cells + cell
        SCHEME: tl.constexpr = FORM.scheme
        parts = cut(scaled, SCHEME)
        for piece in tl.static_range(len(parts)):
            start = pieces + (rows + piece * space.rows).to(tl.int64) * WIDTH
            tl.store(start[:, None] + lanes[None, :], parts[piece], (cell < region.cells)[:, None])
        # Inf and NaN count as faint, so that the guard looks at their sums.
        faint = ((values != 0) & ~(finite & (tl.abs(scaled) >= SCHEME.faint))).to(tl.int32)
        if FORM.by_channel:
            counts = statistics + region.counts + 2 * (slab * WIDTH + lanes)
            if tl.max(tl.max(faint, 1)) > 0:
                record(statistics + SIDE, counts, shift, tl.sum(faint, 0), 0 * shift)
            else:
                record(statistics + SIDE, counts, shift, 0 * shift, 0 * shift)
        else:
            counts = (
                statistics
                + region.counts
                + 2 * (group * region.group_counts + phase * region.count_step + cell)
            )
            both = tl.where(cell < region.cells, tl.sum(faint * 65536 + (values != 0).to(tl.int32), 1), 0)
            record(statistics + SIDE, counts, shift, both >> 16, both & 65535)
    elif FORM.by_channel:
        top = tl.max(tl.where(finite, magnitude_bits(values), 0), 0)
        tl.atomic_max(tops, top, top > tl.load(tops, volatile=True), "relaxed")
    else:
        top = tl.max(tl.where(finite, magnitude_bits(values), 0), 1)
        # Atomic operations on one address queue up, and most blocks lie in one image.
        leader = unravel(block * ROWS, lines.spans)[0]
        tl.atomic_max(
            tops + leader, tl.max(tl.where(image == leader, top, 0)), leader < memory.number, "relaxed"
        )
        tl.atomic_max(tops + image, top, inside & (image != leader), "relaxed")


@triton.jit
def record(flag: tl.tensor, counts: tl.tensor, shift: tl.tensor, faint: tl.tensor, terms: tl.tensor) -> None:
    tl.atomic_add(counts, faint, faint > 0, "relaxed")
    tl.atomic_add(counts + 1, terms, terms > 0, "relaxed")
    if any_unusual(summarise(shift, faint, terms == 0, terms == 1, UNWEIGHED)):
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
    space: Workspace,
    a_programs: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    if FORM.early:
        wait_for_earlier_launch()
    # The second launch goes backwards: what was read last is likeliest to be in the cache still.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if FORM.cutting else tl.program_id(0)
    buffers = (pieces, statistics)
    if program < a_programs:
        split_block(program, a, buffers, a_memory, lines[0], regions[0], space, 0, FORM)
    else:
        split_block(program - a_programs, b, buffers, b_memory, lines[1], regions[1], space, 1, FORM)
