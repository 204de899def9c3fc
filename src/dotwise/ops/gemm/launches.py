"""Turn a plan into launches: what each kernel is told, and which buffers lie between them.

A presplit operand is cut into pieces by a launch of its own, and a streamed one in registers as the product
reads it. A gathered operand is first copied into rows that run along K. With `sampled`, the split pass tries
the guard's test on a few elements, to see if the product is worth running.

The product's epilogue scales it, adds the bias, and stores it in the layout that an `Output` holds. A
mirrored product computes one triangle. With `guard_apart`, the guard follows as a launch of its own. A
launch's `Constant` is compiled in, and the compiled kernels with the sizes of one shape make a pipeline.

Some drivers encode a TMA descriptor wrongly unless it spans `LEAST_DESCRIBED` bytes. `divisor_of` gives the
number of values that a thread can move at once along a size.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Any, ClassVar, NamedTuple

import torch

from dotwise.numerics.schemes import Scheme
from dotwise.ops.gemm.kernels.fma import dotwise_fma
from dotwise.ops.gemm.kernels.guard import dotwise_guard
from dotwise.ops.gemm.kernels.presplit import dotwise_presplit
from dotwise.ops.gemm.kernels.reduce import dotwise_reduce
from dotwise.ops.gemm.kernels.streamed import dotwise_streamed
from dotwise.ops.gemm.plan import REDUCE_KERNEL, Plan, Split
from dotwise.ops.gemm.problem import MAX_DIMENSION, Epilogue, Problem
from dotwise.runtime.driver import LEAST_DESCRIBED
from dotwise.runtime.fallback import as_kernel_error
from dotwise.runtime.launch import (
    INTERPRETED,
    Argument,
    Constant,
    Descriptor,
    Launch,
    float_buffer,
    pointer_to,
)
from dotwise.runtime.pipeline import Launches
from dotwise.split.launches import gather_launch, split_launch
from dotwise.split.layout import (
    ENDS_BUFFER,
    FLAGS_AND_EPOCH,
    PIECES_BUFFER,
    STATISTICS_BUFFER,
    Layout,
    Source,
    divisor_of,
    group_arguments,
    stride_argument,
)
from dotwise.split.output import Output
from dotwise.split.plan import Block, split_blocks

GUARD_STAGES = 3
"""The stages of the guard's loops over K."""
REDUCE_BLOCKS = {16: (4, 512), 64: (32, 64), inf: (128, 32)}
"""The slices and elements that a program adds at a time, for up to this many slices. Small results need more
programs."""

_PLAIN = {Split.BEFOREHAND: dotwise_presplit, Split.ONE_IN_KERNEL: dotwise_streamed, Split.NONE: dotwise_fma}


class Blocks(NamedTuple):
    """What the launches beside the product take at a time. Unlike other sizes, these are compiled in."""

    split: tuple[Block, ...]
    """The block of each operand that is presplit."""
    reduce: tuple[int, int] | None
    """The block of the reduction, or None if K is in one slice."""


@dataclass(frozen=True)
class Job:
    """A plan for a problem, with all else that its launches depend on.

    Its pipeline takes the tensors a, b and bias, and the numbers alpha and beta. The bias is any tensor if
    the epilogue has none. A grouped product also takes the ends of its groups.
    """

    problem: Problem
    plan: Plan
    shape: tuple[int, ...]
    """The result's shape."""
    out_type: torch.dtype = torch.float32
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    given_blocks: Blocks | None = None
    """Another job's blocks, given in order to get that job's kernels."""
    layout: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """The shape and strides that the caller gets for the result's memory, if they differ from `shape`."""

    varying: ClassVar[tuple[str, ...]] = ("problem", "plan", "shape", "epilogue", "layout")
    """The fields that may differ between calls which share their compiled kernels."""

    def launches(self) -> Launches:
        """List the launches in order: any gathering, the split, the product, the guard and split-K's sum."""
        problem, plan, layout = self.problem, self.plan, self._layout
        scratch, steps = layout.scratch() if plan.scheme.pieces else {}, []
        for side in plan.gathered:
            source = Source("ab"[side], (problem.a, problem.b)[side])
            scratch[f"{source.name} copy"] = (problem.elements(source.operand), torch.float32)
            steps.append(gather_launch(source, f"{source.name} copy", problem.matrices, problem.k))
        if plan.presplit:
            sources = (self._sources[side] for side in plan.presplit)
            steps.append(split_launch(layout, zip(sources, self.blocks.split, strict=True), self.sampled))
        steps.append(self._specialised() if plan.warp_specialised else self._product())
        if plan.guard_apart:
            steps.append(self._guard())
        if self.blocks.reduce:
            scratch["partial sums"] = (layout.slices * problem.results, torch.float32)
            steps.append(self._reduce(*self.blocks.reduce))
        outputs, layouts = {"c": (self.shape, self.out_type)}, (self.layout,) if self.layout else ()
        inputs = ("a", "b", "bias", ENDS_BUFFER) if problem.grouped else ("a", "b", "bias")
        return Launches(tuple(steps), inputs, ("alpha", "beta"), outputs, scratch, layouts)

    @cached_property
    def blocks(self) -> Blocks:
        """The blocks of the split pass and of split-K's sum."""
        slices, operands = self._layout.slices, [self._sources[side].operand for side in self.plan.presplit]
        reduce = (
            next(block for most, block in REDUCE_BLOCKS.items() if slices <= most) if slices > 1 else None
        )
        # The host does not know the depth of a group.
        depth = MAX_DIMENSION if self.problem.grouped == "k" else self._layout.slice_k
        split = split_blocks(operands, depth, self.plan.split is Split.ONE_IN_KERNEL)
        return self.given_blocks or Blocks(split, reduce)

    @property
    def sampled(self) -> bool:
        return self.plan.can_sample

    @cached_property
    def _sources(self) -> tuple[Source, ...]:
        """The operands that the product reads, in its kernel's order."""
        gathered = self.plan.gathered
        problem = self.problem.gathered(gathered)
        sources = tuple(
            Source(f"{name} copy" if side in gathered else name, x)
            for side, (name, x) in enumerate((("a", problem.a), ("b", problem.b)))
        )
        return sources[::-1] if self.plan.swap_ab else sources

    @cached_property
    def _layout(self) -> Layout:
        """Where the operands' pieces and statistics lie in the scratch memory."""
        problem, plan = self.problem, self.plan
        sides = (1,) if plan.mirrored else (1, 0)
        presplit = tuple(self._sources[side] for side in sides if side in plan.presplit)
        streamed = tuple(self._sources[side] for side in sides if side not in plan.presplit)
        # B is often tiny there. Spare rows make its pieces' descriptor one that can be launched directly.
        least = LEAST_DESCRIBED if plan.describes_operands and presplit else 0
        return Layout(
            plan.scheme,
            problem.batch,
            problem.k,
            plan.slice_k(problem.k),
            presplit,
            streamed,
            least,
            problem.grouped == "k",
        )

    def _product(self) -> Launch:
        """Return the launch of the portable product kernel."""
        plan, layout, tile = self.plan, self._layout, self.plan.tile
        buffers = *self._operands, *self._stored
        sizes = map(Constant, (tile.m, tile.n, tile.k))
        fixed: tuple
        if plan.split is Split.NONE:
            fixed = (*self._views, layout.extent(), self._output, *sizes)
        else:
            described = layout.describe_pieces(tile.n, tile.k)
            buffers += (
                (PIECES_BUFFER, described if plan.descriptors else pointer_to(layout.piece_type)),
                STATISTICS_BUFFER,
            )
            places = (*self._views, self._regions, layout.extent(), layout.space(), self._output)
            constants = (Constant(self._scheme), *sizes, Constant(plan.descriptors))
            if plan.split is Split.BEFOREHAND:
                ends, grouped = self._groups
                buffers += (FLAGS_AND_EPOCH[0], ends)
                options = map(Constant, (not plan.guard_apart, self.sampled))
                fixed = (*places, Argument("fp32", 1.0), *constants, *options, grouped)
            else:
                fixed = (*places, *constants)
        tiles = plan.tiles(self.problem) * layout.slices
        return Launch(plan.product_kernel, _PLAIN[plan.split], tiles, buffers, fixed, tile.warps, tile.stages)

    def _specialised(self) -> Launch:
        """Return the launch of the warp-specialised product kernel, which is written in Gluon."""
        plan, layout, tile = self.plan, self._layout, self.plan.tile
        # Gluon is experimental, so another version of Triton may lack what these import and call.
        with as_kernel_error(plan.product_kernel):
            from dotwise.split.hopper.rings import THREAD_REGISTERS, block_layout
            from dotwise.split.hopper.storing import stored_layout

            if plan.split is Split.BEFOREHAND:
                from dotwise.ops.gemm.kernels.presplit_specialised import (
                    dotwise_presplit_specialised as kernel,
                )
            else:
                from dotwise.ops.gemm.kernels.streamed_specialised import (
                    dotwise_streamed_specialised as kernel,
                )

        def in_gluon(name: str, descriptor: Descriptor) -> tuple[str, Descriptor]:
            with as_kernel_error(plan.product_kernel):
                shared = block_layout(descriptor.block, descriptor.element)
            return name, replace(descriptor, layout=shared)

        def pieces(rows: int) -> tuple[str, Descriptor]:
            return in_gluon(PIECES_BUFFER, layout.describe_pieces(rows, tile.k))

        def halves(source: Source) -> tuple[str, Descriptor]:
            return in_gluon(source.name, layout.describe(source, tile.m // 2, tile.k))

        constants: tuple
        if plan.split is Split.BEFOREHAND:
            warps, views, (ends, grouped) = tile.warps, (), self._groups
            buffers = (
                *self._stored,
                pieces(tile.m),
                pieces(tile.n),
                STATISTICS_BUFFER,
                *FLAGS_AND_EPOCH,
                ends,
            )
            constants = (plan.scheme, tile.m, tile.n, tile.k, tile.stages, self.sampled, grouped.value)
        else:
            (a, b), both = self._sources, plan.split is Split.BOTH_IN_KERNEL
            warps, views = tile.warps // 2, self._views
            described = (halves(a), halves(b) if both else pieces(tile.m))
            buffers = (*self._operands, *self._stored, *described, STATISTICS_BUFFER, *FLAGS_AND_EPOCH)
            constants = (self._scheme, tile.k, tile.stages, both, tile.n, plan.a_in_smem)
        with as_kernel_error(plan.product_kernel):
            stored = stored_layout(warps, self._stored_vector, plan.swap_ab)
        tiles = plan.tiles(self.problem) * layout.slices
        places = (*views, self._regions, layout.extent(), layout.space(), self._output)
        fixed = (*places, Argument("i32", tiles), *map(Constant, (*constants, stored)))
        options: dict[str, Any] = {"programs_per_sm": 1, "pdl": True, "registers": THREAD_REGISTERS}
        return Launch(plan.product_kernel, kernel, tiles, buffers, fixed, warps=warps, stages=1, **options)

    def _guard(self) -> Launch:
        """Return the launch of the guard, for a plan that gives it one of its own."""
        plan, side, pdl = self.plan, self.plan.tile.m, self.plan.warp_specialised
        tiles = plan.tiles(self.problem, side) * self._layout.slices
        recompute = plan.recompute and replace(plan.recompute, interpreted=INTERPRETED)
        ends, grouped = self._groups
        buffers = (*self._operands, *self._stored, STATISTICS_BUFFER, *FLAGS_AND_EPOCH, ends)
        places = (*self._views, self._regions, self._layout.extent(), self._output)
        numbers = Argument("i32", tiles), Argument("i32", int(self.sampled))
        fixed = (*places, *numbers, *map(Constant, (self._scheme, side, pdl, recompute)), grouped)
        options: dict[str, Any] = {"programs_per_sm": 1, "pdl": pdl}
        return Launch(
            plan.guard_kernel, dotwise_guard, tiles, buffers, fixed, plan.tile.warps, GUARD_STAGES, **options
        )

    def _reduce(self, slices: int, elements: int) -> Launch:
        """Return the launch that adds up the slices of K, in blocks of `slices` by `elements`."""
        n, bias, pdl = self.problem.b.rows, self.epilogue.bias_strides, self.plan.warp_specialised
        size = self.problem.a.rows * n
        sizes = (
            Argument("i32", self._layout.slices),
            Argument("i64", size, divisor_of(n)),
            Argument("i32", n),
        )
        strides = tuple(map(stride_argument, bias or (0, 0, 0)))
        fixed = (*sizes, strides, *map(Constant, (bias is not None, slices, elements, pdl)))
        programs = self.problem.matrices * -(-size // elements)
        buffers = (float_buffer("partial sums"), *_result("c", self.out_type, self.epilogue))
        return Launch(REDUCE_KERNEL, dotwise_reduce, programs, buffers, fixed, warps=4, stages=1, pdl=pdl)

    @property
    def _scheme(self) -> Scheme:
        return self.plan.scheme_for(self.problem)

    @property
    def _groups(self) -> tuple:
        """The kernels' `ends` and `GROUPED`. For groups of columns, a plan swaps A and B."""
        return group_arguments("rows" if self.problem.shares_result else self.problem.grouped)

    @property
    def _operands(self) -> tuple:
        return tuple(each.buffer for each in self._sources)

    @property
    def _views(self) -> tuple:
        return tuple(map(self._layout.view, self._sources))

    @property
    def _regions(self) -> tuple:
        return tuple(self._layout.region(self._sources[side]) for side in (int(self.plan.mirrored), 1))

    @property
    def _stored(self) -> tuple:
        """The buffers in which the product stores its tiles. Those of a slice are stored with no epilogue."""
        if self.blocks.reduce:
            return _result("partial sums", torch.float32, Epilogue())
        return _result("c", self.out_type, self.epilogue)

    @property
    def _stored_vector(self) -> int:
        """The number of values that a thread stores at once."""
        return divisor_of(self.problem.b.rows, self.out_type.itemsize == 2 and not self.blocks.reduce)

    @property
    def _output(self) -> Output:
        """The sizes and strides of the result and the bias, as the kernel sees them after any swap."""
        m, n, step = self.problem.a.rows, self.problem.b.rows, -1 if self.plan.swap_ab else 1
        divisor = divisor_of(n, is_narrow=True)
        sizes = [Argument("i32", m), Argument("i32", n, divisor)][::step]
        strides = [Argument("i64", n, divisor), Constant(1)][::step]
        bias_strides = None if self.blocks.reduce else self.epilogue.bias_strides
        matrix, *inner = bias_strides or (0, 0, 0)
        down, across = inner[::step]
        axis = -1 if bias_strides is None else 2 if down and across else int(not down)
        bias = [Constant(axis), *map(stride_argument, (down, across, matrix))]
        matrix_stride = Argument("i64", 0 if self.problem.shares_result else m * n, divisor)
        return Output._make([*sizes, *strides, matrix_stride, *bias, Constant(self.plan.mirrored)])


def _result(name: str, out_type: torch.dtype, epilogue: Epilogue) -> tuple:
    """Return the buffers of a kernel's epilogue: the result, the bias, alpha and beta."""
    factor = Argument("fp32") if epilogue.scaled else Constant(1.0)
    bias = pointer_to(torch.float32, epilogue.bias_aligned)
    return (name, pointer_to(out_type)), ("bias", bias), ("alpha", factor), ("beta", factor)
