"""Turn a convolution's plan into launches: what each kernel is told, and which buffers lie between them.

`Memory` holds an operand's sizes and strides. Where those allow, the split loads four values at a time. A
slab is one chunk of one group's channels, and a chunk is as many channels as one block holds. All pieces go
to one matrix, the `Workspace`. There an image lies in cells, each a pixel or a zero of the padding, and a
stride deals those out to several phases.

The product runs over taps, which are the positions of the filter. A `Tiling` describes the tiles of fprop,
the forward pass, or of dgrad, the input's gradient. In dgrad, taps that lie a `period` apart go to the same
pixels. A `Slicing` describes the tiles of wgrad, the weight's gradient.

A launch's `Constant` is compiled in. With `pdl`, programmatic dependent launch lets a kernel start while the
one before it ends. The compiled kernels with the sizes of one shape make a pipeline.

`larger` and `smaller` are `max` and `min` for sizes that may be symbolic. A problem's `images` describe its
two operands and its result, in that order. `work.chunks` counts each operand's chunks of channels. An
`Argument` takes a type, a value, and a number that is known to divide it. A `Descriptor` takes the type,
shape, strides and block of a tensor that TMA reads.

Some drivers encode a TMA descriptor wrongly unless it spans `LEAST_DESCRIBED` bytes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import ceil, prod
from operator import mul
from typing import Any, ClassVar, NamedTuple

import torch

from dotwise.numerics.schemes import Scheme
from dotwise.ops.conv.grid import Grid, Grids, find_grids
from dotwise.ops.conv.kernels import guard_images, guard_weight, prepare, reduce
from dotwise.ops.conv.kernels.addressing import (
    FLAG_COUNT,
    Divisor,
    Lines,
    Memory,
    Region,
    Slicing,
    Tap,
    Tiling,
)
from dotwise.ops.conv.kernels.portable import dotwise_conv_images, dotwise_conv_weight
from dotwise.ops.conv.kernels.split import Share, dotwise_conv_split
from dotwise.ops.conv.parameters import (
    PARTIAL_SUMS_BUFFER,
    RESULT_BUFFER,
    Reading,
    launches_of_pass,
    long_integers,
    make_divisors,
    reading_of,
    unaligned_buffer,
)
from dotwise.ops.conv.plan import Plan, Work, find_work
from dotwise.ops.conv.problem import Images, Pass, Problem
from dotwise.runtime.driver import LEAST_DESCRIBED
from dotwise.runtime.fallback import as_kernel_error
from dotwise.runtime.launch import (
    Argument,
    Constant,
    Descriptor,
    Launch,
    float_buffer,
    int_arguments,
    pointer_to,
)
from dotwise.runtime.pipeline import Launches
from dotwise.runtime.symbolic import larger, smaller
from dotwise.split.addressing import Workspace
from dotwise.split.layout import PIECES_BUFFER, STATISTICS_BUFFER
from dotwise.split.operand import VECTOR_FLOATS

SPLIT_BLOCK, SPLIT_WARPS = 4096, 4
"""The number of values that a program of the split reads, and its warps."""
GUARD_TILES, GUARD_RESIDENT = 512, 2
"""With fewer tiles of windows than `GUARD_TILES`, the guard also divides their filters among programs."""
MEASURING_PROGRAMS = 512
"""About this many programs find the scales of channels. Each ends with an atomic operation on every scale."""
REDUCE_RESIDENT = 8
"""How many programs that add up wgrad's slices share an SM."""
SHARED_REGISTERS = 128
"""Each thread's registers, where two programs of two warpgroups share an SM."""

TABLE = ("table", pointer_to(torch.int64))


class Variant(NamedTuple):
    """What is compiled in beside the plan.

    A channels-last tensor with channels in fours can be read in every way.
    """

    readings: tuple[Reading, Reading]
    channels_last: bool
    """Whether the result has its channels last. A result of images then also has them in multiples of 4."""


@dataclass(frozen=True)
class SplitForm:
    """The options that are compiled into the split."""

    scheme: Scheme | None
    """The scheme of the pieces, or None in the launch that only finds the scales."""
    rows: int
    width: int
    by_channel: bool
    readings: tuple[Reading, Reading]
    pdl: bool

    @property
    def cutting(self) -> bool:
        return self.scheme is not None


@dataclass(frozen=True)
class Job:
    """A plan for a problem.

    Its pipeline takes the two operands and the bias, which is any tensor if there is none.
    """

    problem: Problem
    plan: Plan
    bias_stride: int | None = None
    given_variant: Variant | None = None
    """Another job's variant, given in order to get that job's kernels."""

    varying: ClassVar = ("problem", "plan", "bias_stride")
    """The fields that may differ between calls which share their compiled kernels."""

    def launches(self) -> Launches:
        """List the launches in order: the table of taps, the scales, the split, the product and the guard."""
        problem, work, tile = self.problem, self._work, self.plan.tile
        scratch = {
            PIECES_BUFFER: (self._piece_rows * tile.width, torch.float16),
            STATISTICS_BUFFER[0]: (self._statistics[-1], torch.int32),
            TABLE[0]: (self._entries * len(Tap._fields), torch.int64),
        }
        steps = [self._prepare(), self._split(None), self._split(self.plan.scheme), self._product()]
        if self.plan.is_wgrad:
            scratch[PARTIAL_SUMS_BUFFER[0]] = (
                work.slices * problem.weight.shape[0] * self._filter_pitch,
                torch.float32,
            )
            steps += [self._reduce(again=False), self._guard_weight(), self._reduce(again=True)]
        else:
            steps.append(self._guard_images())
        return launches_of_pass(problem, steps, scratch)

    @cached_property
    def variant(self) -> Variant:
        a, b, out = map(reading_of, self.problem.images)
        last = self.problem.images[2].channel_stride == 1 if self.plan.is_wgrad else out == "vectors"
        return self.given_variant or Variant((a, b), last)

    def _prepare(self) -> Launch:
        """Return the launch that writes the table of taps and clears the statistics."""
        problem, grids, words = self.problem, self._grids, self._statistics[-1]
        axes, weight = problem.axes, problem.images[2 if self.plan.is_wgrad else 1]
        filter = prepare.Filter(
            int_arguments(*weight.sizes),
            long_integers(*weight.strides),
            int_arguments(*grids.spreads),
            int_arguments(*(each.period for each in grids.reaches)),
            int_arguments(*(each.padding for each in axes)),
            int_arguments(*(each.dilation for each in axes)),
            *int_arguments(problem.kind is Pass.DGRAD, grids.first.cells, grids.taps),
        )
        name, pdl = self.plan.name("prepare"), self.plan.warp_specialised
        fixed = (*int_arguments(words, self._entries), filter, _lines(grids.first), Constant(pdl))
        programs, buffers = 1 + ceil(words / prepare.WORDS_PER_CLEAR.value), (STATISTICS_BUFFER, TABLE)
        return Launch(
            name, prepare.dotwise_conv_prepare, programs, buffers, fixed, warps=4, stages=1, pdl=pdl
        )

    def _split(self, scheme: Scheme | None) -> Launch:
        """Return the launch that cuts both operands into a scheme's pieces, or with None finds their
        scales."""
        plan, readings, grids = self.plan, self.variant.readings, self._grids[:2]
        width, pdl = plan.tile.width, plan.warp_specialised
        form = SplitForm(scheme, SPLIT_BLOCK // width, width, plan.is_wgrad, readings, pdl)
        slabs = [chunks * self.problem.window.groups for chunks in self._work.chunks]
        blocks = [ceil(grid.places / form.rows) for grid in grids]
        each = ceil(sum(map(mul, blocks, slabs)) / MEASURING_PROGRAMS) if plan.is_wgrad and not scheme else 1
        steps = [ceil(count / each) for count in blocks]
        vectors = [each == "vectors" for each in readings]
        operands = map(float_buffer, "ab", vectors)
        buffers = (*operands, (PIECES_BUFFER, pointer_to(torch.float16)), STATISTICS_BUFFER)
        memories = map(_memory, self.problem.images[:2], vectors)
        places = (*memories, tuple(map(_lines, grids)), self._regions)
        shares = tuple(Share(*int_arguments(*pair)) for pair in zip(blocks, steps, strict=True))
        fixed, programs = (*places, shares, self._space, Constant(form)), sum(map(mul, steps, slabs))
        return Launch(
            plan.name("split"),
            dotwise_conv_split,
            programs,
            buffers,
            fixed,
            warps=SPLIT_WARPS,
            stages=1,
            pdl=pdl,
        )

    def _product(self) -> Launch:
        """Return the launch of the kernel that multiplies the pieces."""
        plan, work, tile = self.plan, self._work, self.plan.tile
        name, constants = plan.name("product"), (Constant(plan.scheme), Constant(tile))
        stored: tuple
        if plan.is_wgrad:
            stored = (PARTIAL_SUMS_BUFFER,)
            places = self._regions, self._slicing(work.down, work.across), self._space
        else:
            out = _memory(self.problem.images[2], self.variant.channels_last, dense=True)
            stored = (RESULT_BUFFER, unaligned_buffer("bias"))
            places = (
                self._bias_stride,
                out,
                self._regions,
                self._tiling(work.down, work.across),
                self._space,
            )  # type: ignore[assignment]
        if not plan.warp_specialised:
            kernel = dotwise_conv_weight if plan.is_wgrad else dotwise_conv_images
            buffers = (*stored, (PIECES_BUFFER, pointer_to(torch.float16)), STATISTICS_BUFFER, TABLE)
            layout = () if plan.is_wgrad else (Constant(not self.variant.channels_last),)
            fixed = (*places, Argument("fp32", 1.0), *constants, *layout)
            return Launch(name, kernel, work.tiles, buffers, fixed, tile.warps, tile.stages)

        # Gluon is experimental, so another version of Triton may lack what these import and call.
        with as_kernel_error(name):
            from dotwise.ops.conv.kernels import hopper
            from dotwise.split.hopper.rings import THREAD_REGISTERS, block_layout

            blocks = [(rows, tile.width) for rows in ((tile.k,) if plan.is_wgrad else (tile.m, tile.n))]
            layouts = [block_layout(block, "fp16") for block in blocks]
        matrix = Descriptor("fp16", (self._piece_rows, tile.width), (tile.width, 1), block=())
        pieces = (
            (PIECES_BUFFER, replace(matrix, block=x, layout=y)) for x, y in zip(blocks, layouts, strict=True)
        )
        kernel = (
            hopper.dotwise_conv_weight_specialised
            if plan.is_wgrad
            else hopper.dotwise_conv_images_specialised
        )
        buffers = *stored, *pieces, STATISTICS_BUFFER, TABLE
        fixed = *places, Argument("i32", work.tiles), *constants
        registers = THREAD_REGISTERS if tile.programs_per_sm == 1 else SHARED_REGISTERS
        return Launch(
            name,
            kernel,
            work.tiles,
            buffers,
            fixed,
            warps=tile.warps,
            stages=1,
            programs_per_sm=tile.programs_per_sm,
            pdl=True,
            registers=registers,
        )

    def _guard_images(self) -> Launch:
        """Return the launch of the guard of fprop or dgrad."""
        problem, grids, side = self.problem, self._grids, guard_images.TILE_SIDE.value
        down = ceil(grids.windows / guard_images.BAND_WINDOWS.value)
        columns = ceil(problem.images[2].channels / side)
        bands = down * problem.window.groups * prod(grids.spreads)
        span = ceil(columns / smaller(ceil(GUARD_TILES / bands), columns))
        is_dgrad, across = problem.kind is Pass.DGRAD, ceil(columns / span)
        strides = int_arguments(*(1 if is_dgrad else each.stride for each in problem.axes))
        buffers = (
            unaligned_buffer("a"),
            unaligned_buffer("b"),
            RESULT_BUFFER,
            unaligned_buffer("bias"),
            STATISTICS_BUFFER,
            TABLE,
        )
        places = (
            self._bias_stride,
            *map(_memory, problem.images),
            self._regions,
            self._tiling(down, across),
            strides,
        )
        fixed = (
            *places,
            *int_arguments(is_dgrad, problem.k, span * side, bands * across),
            Constant(self.plan.scheme),
        )
        return self._guard(guard_images.dotwise_conv_guard_images, bands * across, buffers, fixed)

    def _guard_weight(self) -> Launch:
        """Return the launch of the guard of wgrad."""
        problem, width = self.problem, self.plan.tile.width
        down = self._filter_pitch // width
        across = ceil(problem.images[1].channels / guard_weight.TILE_FILTERS.value)
        tiles = self._work.slices * problem.window.groups * down * across
        buffers = (
            unaligned_buffer("a"),
            unaligned_buffer("b"),
            RESULT_BUFFER,
            PARTIAL_SUMS_BUFFER,
            STATISTICS_BUFFER,
            TABLE,
        )
        places = (*map(_memory, problem.images), self._regions, self._slicing(down, across), self._cells)
        sizes = (int_arguments(*(each.stride for each in problem.axes)), *int_arguments(problem.k, tiles))
        fixed = (*places, *sizes, Constant(self.plan.scheme), Constant(width))
        return self._guard(guard_weight.dotwise_conv_guard_weight, tiles, buffers, fixed)

    def _guard(self, kernel: Any, tiles: int, buffers: tuple, fixed: tuple) -> Launch:
        name, pdl = self.plan.name("guard"), self.plan.warp_specialised
        return Launch(
            name,
            kernel,
            tiles,
            buffers,
            (*fixed, Constant(pdl)),
            warps=4,
            stages=2,
            programs_per_sm=GUARD_RESIDENT,
            pdl=pdl,
        )

    def _reduce(self, again: bool) -> Launch:
        """Return the launch that adds up wgrad's slices."""
        number = self.problem.weight.shape[0]
        weight = self.problem.images[2]
        pdl = self.plan.warp_specialised
        width = self.plan.tile.width
        blocks = (
            ceil(weight.pixels / reduce.BLOCK_TAPS.value),
            ceil(weight.channels / reduce.BLOCK_CHANNELS.value),
        )
        sizes, pitch = int_arguments(number, weight.pixels, weight.channels), self._work.chunks[0] * width
        filters = reduce.Filters._make([*sizes, Argument("i32", pitch, divisor=16), *make_divisors(*blocks)])
        fixed = (
            filters,
            *int_arguments(self._work.slices, again),
            Constant(self.variant.channels_last),
            Constant(pdl),
        )
        name = self.plan.name("reduce")
        kernel = reduce.dotwise_conv_reduce
        buffers = PARTIAL_SUMS_BUFFER, RESULT_BUFFER, STATISTICS_BUFFER
        return Launch(
            name,
            kernel,
            number * prod(blocks),
            buffers,
            fixed,
            warps=4,
            stages=1,
            programs_per_sm=REDUCE_RESIDENT,
            pdl=pdl,
        )

    @cached_property
    def _grids(self) -> Grids:
        return find_grids(self.problem)

    @cached_property
    def _work(self) -> Work:
        return find_work(self.problem, self._grids, self.plan)

    @property
    def _piece_rows(self) -> int:
        """The rows of the pieces, with spare ones that make their descriptor large enough for a direct
        launch."""
        return larger(
            self.plan.scheme.pieces * sum(self._work.rows), LEAST_DESCRIBED // (2 * self.plan.tile.width)
        )

    @property
    def _space(self) -> Workspace:
        return Workspace(
            Argument("i32", sum(self._work.rows)), Argument("i32", self.plan.tile.width, divisor=16)
        )

    @property
    def _entries(self) -> int:
        """The number of entries in the table of taps."""
        return prod(self._grids.spreads) * self._grids.taps

    @property
    def _filter_pitch(self) -> int:
        """The number of partial sums for each filter."""
        return self.problem.taps * self._work.chunks[0] * self.plan.tile.width

    @cached_property
    def _counted(self) -> tuple[tuple[int, int], ...]:
        """For one group of each operand, how many scales and how many pairs of counts it has."""
        if self.plan.is_wgrad:
            return tuple((each * self.plan.tile.width,) * 2 for each in self._work.chunks)
        (a, b, _), first = self.problem.images, self._grids.first
        return (a.number, first.phases * first.cells), (b.number, b.number)

    @cached_property
    def _statistics(self) -> list[int]:
        """Where each operand's scales and counts start among the statistics, and where the last ones end."""
        sizes = (
            self.problem.window.groups * each
            for amaxes, counts in self._counted
            for each in (amaxes, 2 * counts)
        )
        return list(accumulate(sizes, initial=FLAG_COUNT.value))

    @cached_property
    def _regions(self) -> tuple[Region, ...]:
        """Where each operand's pieces and statistics lie in the buffers that both share."""

        def region(side: int, grid: Grid) -> Region:
            chunks, (amaxes, counts) = self._work.chunks[side], self._statistics[2 * side : 2 * side + 2]
            return Region._make(
                [
                    *int_arguments(self._work.rows[0] * side, grid.cells, grid.phases * grid.cells),
                    *make_divisors(chunks, chunks * self.problem.window.groups),
                    *int_arguments(amaxes, counts, grid.cells * (side == 0), self._counted[side][1]),
                ]
            )

        return region(0, self._grids.first), region(1, self._grids.second)

    @property
    def _cells(self) -> tuple[Divisor, ...]:
        return make_divisors(*(each.cells for each in self._grids.first.lines))

    @property
    def _bias_stride(self) -> Argument:
        return Argument("i64", -1 if self.bias_stride is None else self.bias_stride)

    def _tiling(self, down: int, across: int) -> Tiling:
        """Return the kernels' description of the given number of tiles of fprop or dgrad."""
        grids = self._grids
        counts = make_divisors(down, across, prod(grids.spreads))
        return Tiling._make([*counts, self._cells, make_divisors(*grids.spreads), *int_arguments(grids.taps)])

    def _slicing(self, down: int, across: int) -> Slicing:
        """Return the kernels' description of the given number of tiles of wgrad."""
        sizes = int_arguments(
            self._grids.windows, self._work.depth, self._filter_pitch // self.plan.tile.width
        )
        counts = make_divisors(down, across, self.problem.window.groups)
        return Slicing._make([*sizes, *counts, *int_arguments(self.problem.images[1].channels)])


def _memory(x: Images, vectors: bool = False, dense: bool = False) -> Memory:
    """Describe a tensor for a kernel. A `dense` one's channel stride fits 32 bits, which saves arithmetic."""
    divisor = VECTOR_FLOATS if vectors else 1
    image, *strides = (
        Argument("i64", stride * (size > 1), divisor)
        for size, stride in zip((x.number, *x.sizes), (x.image_stride, *x.strides), strict=True)
    )
    channel = Constant(1) if vectors else Argument("i32" if dense else "i64", x.channel_stride)
    counts = Argument("i32", x.number), Argument("i32", x.channels, divisor), int_arguments(*x.sizes)
    return Memory(*counts, image, Argument("i64", x.group_stride, divisor), channel, tuple(strides))


def _lines(grid: Grid) -> Lines:
    """Return an operand's grid as the kernels take it."""
    cells, phases, steps, leads = zip(*grid.lines, strict=True)
    spans = make_divisors(*(line.cells * line.phases for line in grid.lines))
    return Lines(
        spans, make_divisors(*phases), int_arguments(*cells), int_arguments(*steps), int_arguments(*leads)
    )
