"""Run a plan on tensors: allocate, split, multiply, and add up the slices."""

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dotwise.gemm.kernels.notes import Notes
from dotwise.gemm.kernels.split import dotwise_split
from dotwise.gemm.plan import Plan
from dotwise.gemm.problem import Problem
from dotwise.gemm.schedule import schedule
from dotwise.schemes import BF16, FP16, Format

INTERPRETED = not isinstance(dotwise_split, triton.JITFunction)


def piece_type(format: Format) -> torch.dtype:
    # Triton's interpreter cannot multiply bfloat16. Float32 holds the same values.
    if format == BF16 and not INTERPRETED:
        return torch.bfloat16
    return torch.float16 if format == FP16 else torch.float32


class Pipeline:
    """The compiled launches of one plan, for one problem, on the current device."""

    def __init__(
        self, problem: Problem, plan: Plan, device: torch.device, out_type: torch.dtype, bias: bool
    ) -> None:
        self.plan, self.device, self.piece_type = plan, device, piece_type(plan.scheme.format)
        self.schedule = steps = schedule(problem, plan, self.piece_type, out_type, bias)
        self.split = steps.split and steps.split.bind(device.index)
        self.product = steps.product.bind(device.index)
        self.reduce = steps.reduce and steps.reduce.bind(device.index)

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor) -> None:
        """Write a @ b + bias to c, which is contiguous and aligned. All memory is taken before c is touched."""
        operands = (b, a) if self.plan.swapped else (a, b)
        workspace = self._split(operands) if self.plan.scheme.pieces else ()
        if bias is None:
            bias = a  # Never read, but the kernels take a pointer.
        if self.reduce:
            partials = torch.empty(self.schedule.slices * c.numel(), dtype=torch.float32, device=self.device)
            self.product(*operands, partials, bias, *workspace)
            self.reduce(partials, c, bias)
        else:
            self.product(*operands, c, bias, *workspace)

    def _split(self, operands: tuple[Tensor, Tensor]) -> tuple:
        """Run the split pass if there is one, and return the product kernel's arguments for pieces and notes."""
        plan, steps = self.plan, self.schedule
        notes = torch.empty(len(Notes._fields) * steps.noted_rows, dtype=torch.int32, device=self.device)
        if not self.split:
            return None, notes
        shape = [plan.scheme.pieces * steps.split_rows, steps.pitch]
        pieces = torch.empty(shape, dtype=self.piece_type, device=self.device)
        self.split(operands[steps.presplit[0]], operands[steps.presplit[-1]], pieces, notes)
        if not steps.descriptors:
            return *(pieces for _ in plan.presplit), notes
        blocks = ([plan.tile.height(side), plan.tile.depth] for side in plan.presplit)
        return *(TensorDescriptor(pieces, shape, [steps.pitch, 1], block) for block in blocks), notes
