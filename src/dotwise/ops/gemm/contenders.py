"""The ways to multiply float32 matrices that exist on a device.

`dotwise bench` times them side by side.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dotwise.hardware import devices, toolchain
from dotwise.numerics.schemes import BF16, TF32
from dotwise.ops.base import Contender
from dotwise.ops.gemm.api import matmul

Run = Callable[[], Tensor]


def contenders(device: torch.device, level: str = "highest", peers: bool = True) -> list[Contender]:
    """List the ways to multiply, with PyTorch's float32 first as the baseline.

    The `peers` are Triton's split modes.
    """
    found = [Contender("PyTorch float32", partial(partial, torch.matmul))]
    unit = devices.matrix_unit(device)
    formats = unit.formats if unit else ()
    if TF32 in formats:
        found.append(Contender("PyTorch TF32", partial(partial, torch.matmul), setting="high"))
    if peers and not toolchain.triton_shortfall():
        modes = {"tf32x3": TF32 in formats and not torch.version.hip, "bf16x6": BF16 in formats}
        found += [
            Contender(f"Triton {mode}", partial(_triton, mode)) for mode, exists in modes.items() if exists
        ]
    found.append(Contender("dotwise", lambda a, b: partial(matmul, a, b, precision=level), setting=level))
    if device.type == "cpu" and not toolchain.interpreting():
        found.append(Contender("dotwise fp16x3", lambda a, b: partial(matmul, a, b, precision="fp16x3")))
    return found


def _triton(mode: str, a: Tensor, b: Tensor) -> Run | None:
    """Return a tuned kernel in one of Triton's own split modes, or None for complex operands."""
    from dotwise.ops.gemm import triton_peer

    if a.is_complex():
        return None
    if b.ndim == 2:
        a = a.flatten(0, -2)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return triton_peer.tuned(a, b, mode, devices.describe_gpu(a.device).target.descriptors)
