"""Compare a result's bits with the emulator's."""

import torch
from torch import Tensor

from dotwise.emulate.operands import Operands
from dotwise.emulate.product import as_dot, as_host
from dotwise.hardware import Target
from dotwise.numerics.judge import same_values
from dotwise.numerics.schemes import FP32, Scheme


def differing_bits(
    actual: Tensor, operands: Operands, target: Target, scheme: Scheme, block_k: int | None
) -> tuple[Tensor, Tensor]:
    """Return which elements differ, and what the emulator gives. Those that the guard recomputes never
    differ.

    `tl_dot` and `dotwise.matmul` order a split scheme's products differently, and the nearer one counts.
    """

    def compare(bits: object, redone: object = False) -> tuple[Tensor, Tensor]:
        expected = torch.as_tensor(bits).to(actual)
        same = same_values(actual, expected) & ((actual.signbit() == expected.signbit()) | actual.isnan())
        return ~(same | torch.as_tensor(redone, device=actual.device)), expected

    if scheme.format.narrow:
        return compare(*as_host(operands, target, scheme))
    wrong, expected = compare(as_dot(operands, target, scheme, block_k))
    if wrong.any() and block_k is None and operands.format == FP32 and target.runs(scheme):
        return min(
            (wrong, expected), compare(*as_host(operands, target, scheme)), key=lambda x: int(x[0].sum())
        )
    return wrong, expected
