"""Run a plan on tensors: allocate, split, multiply, and add up the slices."""

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dotwise import toolchain
from dotwise.gemm.kernels.notes import Notes
from dotwise.gemm.kernels.split import dotwise_split
from dotwise.gemm.plan import Plan
from dotwise.gemm.problem import Epilogue, Problem
from dotwise.gemm.schedule import schedule
from dotwise.schemes import BF16, FP16, Format

INTERPRETED = not isinstance(dotwise_split, triton.JITFunction)


def piece_type(format: Format) -> torch.dtype:
    # On its own, Triton's interpreter cannot multiply bfloat16. Float32 holds the same values.
    if format == BF16 and (not INTERPRETED or toolchain.imitation.emulated):
        return torch.bfloat16
    return torch.float16 if format == FP16 else torch.float32


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Valid by construction, and checking that takes as long as a launch."""


class Pipeline:
    """The compiled launches of one plan, for one problem, on the current device."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        device: int,
        out_type: torch.dtype,
        epilogue: Epilogue,
        aligned: tuple[bool, bool],
    ) -> None:
        self.plan, self.piece_type = plan, piece_type(plan.scheme.format)
        self.sizes = problem.elements(problem.a), problem.elements(problem.b)
        self.schedule = steps = schedule(problem, plan, self.piece_type, out_type, epilogue, aligned)
        self.gathers = {side: launch.bind(device) for side, launch in steps.gathers.items()}
        self.split = steps.split.bind(device) if steps.split else None
        self.product = steps.product.bind(device)
        self.reduce = steps.reduce.bind(device) if steps.reduce else None

    def __call__(
        self, a: Tensor, b: Tensor, c: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> None:
        """Write alpha * a @ b + beta * bias to c, which is contiguous, aligned and none of the others.

        Memory is taken before c is touched.
        """
        if self.gathers:
            a, b = self._gather(0, a), self._gather(1, b)
        operands = (b, a) if self.plan.swapped else (a, b)
        workspace = self._split(operands) if self.split else ()
        # Without a bias the kernels take a pointer all the same, and never read it.
        epilogue = (a if bias is None else bias, alpha, beta)
        if self.reduce:
            partials = a.new_empty(self.schedule.slices * c.numel())
            self.product(*operands, partials, a, 1.0, 1.0, *workspace)
            self.reduce(partials, c, *epilogue)
        else:
            self.product(*operands, c, *epilogue, *workspace)

    def _gather(self, side: int, x: Tensor) -> Tensor:
        if side not in self.gathers:
            return x
        copy = x.new_empty(self.sizes[side])
        self.gathers[side](x, copy)
        return copy

    def _split(self, operands: tuple[Tensor, Tensor]) -> tuple[Tensor | TensorDescriptor, Tensor]:
        """Run the split pass, and return the pieces and the notes as the product kernel takes them."""
        plan, steps = self.plan, self.schedule
        shape = [plan.scheme.pieces * steps.split_rows, steps.pitch]
        pieces = operands[0].new_empty(shape, dtype=self.piece_type)
        notes = operands[0].new_empty(len(Notes._fields) * steps.noted_rows, dtype=torch.int32)
        assert self.split is not None
        self.split(operands[steps.presplit[0]], operands[steps.presplit[-1]], pieces, notes)
        if steps.descriptors:
            return _Descriptor(pieces, shape, [steps.pitch, 1], [plan.tile.columns, plan.tile.depth]), notes
        return pieces, notes
