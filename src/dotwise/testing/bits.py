"""Compare a result's bits with the emulator's.

The emulator's `as_dot` gives the bits of `tl_dot`, whose plan says which of Triton's modes it takes, and
whether it cuts the pieces by hand. `as_host` gives those of `dotwise.matmul`, where the guard recomputes in
float64 each element that the pieces cannot give within its bound.

A scheme's `corrections` are its products with a low piece, and its format is `narrow` if its range is smaller
than float32's.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dotwise.emulate.dot import could_overflow
from dotwise.emulate.operands import Operands
from dotwise.emulate.product import as_dot, as_host, as_planned, tile_of
from dotwise.hardware import Target, toolchain
from dotwise.hardware.dot_plan import plan_dot, plans_for
from dotwise.numerics.judge import same_values
from dotwise.numerics.schemes import FP32, Level, Scheme


def differing_bits(
    actual: Tensor, operands: Operands, target: Target, precision: Level | Scheme, block_k: int | None
) -> tuple[Tensor, Tensor]:
    """Return which elements differ, and what the emulator gives. Those that a guard recomputes never differ.

    Of several right results, the nearest counts. `tl_dot` and `dotwise.matmul` order a split scheme's
    products differently, and a level's dot depends on the kernel's tile.
    """

    triton, tile = toolchain.table_version(), tile_of(operands, block_k)

    def compare(bits: object, redone: object = False) -> tuple[Tensor, Tensor]:
        expected = torch.as_tensor(bits).to(actual)
        same = same_values(actual, expected) & ((actual.signbit() == expected.signbit()) | actual.isnan())
        return ~(same | torch.as_tensor(redone, device=actual.device)), expected

    def candidates() -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(precision, Level):
            for plan in reversed(plans_for(precision, target, triton, tile)):
                # Which tiles go to FMA depends on where the kernel's tiles begin.
                redone = plan.guarded and could_overflow(operands.a.cpu().numpy(), operands.b.cpu().numpy())
                yield compare(as_planned(operands, target, plan, block_k), redone)
            return
        if not precision.format.narrow:
            yield compare(as_dot(operands, target, precision, block_k))
            # A tile that is too small for the tensor cores goes to FMA.
            plan = plan_dot(target, triton, "fp32", precision, tile)
            if plan.instruction(target, triton) is None and (plan.mode is None or not precision.corrections):
                yield compare(as_planned(operands, target, replace(plan, mode=None), block_k))
        if precision.format.narrow or (
            block_k is None and operands.format == FP32 and target.runs(precision)
        ):
            yield compare(*as_host(operands, target, precision))

    found = []
    for wrong, expected in candidates():
        if not wrong.any():
            return wrong, expected
        found.append((wrong, expected))
    return min(found, key=lambda each: int(each[0].sum()))
