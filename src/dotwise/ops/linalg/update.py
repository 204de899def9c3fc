"""The product's own launches, aimed at a block of a larger matrix, to which they add in place.

Those launches are the split of the operands in `presplit`, the product and the guard. The guard recomputes
the tiles that the split has flagged, and needs their values from before the product. A `Job` is a plan of
kernels with its problem. An `Output` gives the kernels the strides of the result and the bias, and an
`Epilogue` says how they apply the bias, alpha and beta.

A launch's `Constant` is compiled in. With `pdl`, programmatic dependent launch lets a kernel start while the
one before it ends.

`smaller` is `min` for sizes that may be symbolic. An `Operand` takes its rows, its strides along the rows, K
and the batch, and whether it is aligned. `divisor_of` gives the number of values that a thread can move at
once along a size.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from dotwise.ops.gemm.launches import Blocks, Job
from dotwise.ops.gemm.plan import Plan
from dotwise.ops.gemm.problem import Epilogue, Problem
from dotwise.ops.linalg.kernels.keep import dotwise_keep
from dotwise.ops.linalg.plan import KEEP_KERNEL
from dotwise.ops.linalg.problem import Matrices
from dotwise.runtime.launch import Argument, Constant, Launch, float_buffer
from dotwise.runtime.pipeline import Launches
from dotwise.runtime.symbolic import smaller
from dotwise.split.layout import FLAGS_AND_EPOCH, divisor_of
from dotwise.split.operand import Operand
from dotwise.split.output import Output
from dotwise.split.plan import split_blocks

KEPT = "kept"
"""The name of the scratch buffer that holds the block's old values for the guard."""
SHORT, LONG = 512, 8192
"""The split pass is compiled for these two depths, and not for each of the many that one solve has."""


@dataclass(frozen=True)
class Update(Job):
    """A product whose block is both its bias and its result. The block's rows are contiguous."""

    in_place: bool = True
    """Whether the result is the block. A probe has a contiguous result of its own."""
    programs: int | None = None
    """A limit on the product kernel's programs, which would otherwise take every SM until they are done."""

    varying: ClassVar = (*Job.varying, "programs")
    """The fields that may differ between calls which share their compiled kernels."""

    @property
    def sampled(self) -> bool:
        """Return False: only flagged tiles are kept for the guard, which therefore cannot recompute the
        others."""
        return False

    def launches(self) -> Launches:
        """List the product's launches, with one more before it that copies what the guard may need."""
        whole, block = super().launches(), self.epilogue.bias_strides
        split, product, guard = whole.steps
        assert block is not None
        kept = (self.problem.a.rows * self.problem.b.rows, self.problem.b.rows, 1)
        result = block if self.in_place else kept
        product = _storing(product, self._strided(result, block))
        if product.programs_per_sm and self.programs:
            product = replace(product, programs=smaller(product.programs, self.programs))
        buffers = tuple((KEPT if name == "bias" else name, kind) for name, kind in guard.buffers)
        guard = replace(_storing(guard, self._strided(result, kept)), buffers=buffers)
        steps = split, self._keep(guard, self._strided(kept, block)), product, guard
        scratch = whole.scratch | {KEPT: (self.problem.results, torch.float32)}
        return replace(whole, steps=steps, scratch=scratch)

    def _keep(self, guard: Launch, out: Output) -> Launch:
        """Return the launch that copies the old values of the tiles which the guard will check."""
        buffers = (float_buffer(KEPT), float_buffer("bias"), *FLAGS_AND_EPOCH)
        places = (self._regions, self._layout.extent(), out, Argument("i32", guard.programs))
        fixed = (*places, Constant(self.plan.tile.m), Constant(guard.pdl))
        return replace(guard, name=KEEP_KERNEL, kernel=dotwise_keep, buffers=buffers, fixed=fixed, stages=1)

    def _strided(self, result: tuple[int, ...], bias: tuple[int, ...]) -> Output:
        """Return the kernels' description of a result and a bias with these strides."""
        divisor = min(map(divisor_of, (self.problem.b.rows, *(self.epilogue.bias_strides or ())[:2])))
        matrix, row, bias_matrix, bias_row = (Argument("i64", x, divisor) for x in (*result[:2], *bias[:2]))
        return self._output._replace(
            columns=Argument("i32", self.problem.b.rows, divisor),
            row_stride=row,
            matrix_stride=matrix,
            bias_row_stride=bias_row,
            bias_matrix_stride=bias_matrix,
        )


def make_update(plan: Plan, c: Matrices, a: Matrices, b: Matrices, programs: int | None) -> Update:
    """Make the job for c += a @ b.T."""
    assert c.aligned
    assert c.strides[2] == 1
    operands = [Operand(x.shape[1], x.strides[1], x.strides[2], x.strides[:1], x.aligned) for x in (a, b)]
    k = a.shape[2]
    split = split_blocks([operands[side] for side in plan.presplit], SHORT if k <= 2 * SHORT else LONG)
    problem = Problem(c.shape[:1], k, operands[0], operands[1])
    # The block itself is the bias.
    epilogue = Epilogue(bias_strides=c.strides, bias_aligned=True, scaled=True)
    return Update(
        problem, plan, c.shape, torch.float32, epilogue, Blocks(split, reduce=None), programs=programs
    )


def _storing(launch: Launch, out: Output) -> Launch:
    """Return the launch with another description of its result."""
    return replace(launch, fixed=tuple(out if isinstance(x, Output) else x for x in launch.fixed))
