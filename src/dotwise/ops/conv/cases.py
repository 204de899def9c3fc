"""The convolutions that `bench` and `calibrate` run, and the ways to run them on a device.

A `Contender` is one way to run a case, with PyTorch's matmul precision at its `setting`. A trial gives a
small call, and its route on our kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import toolchain
from dotwise.ops.base import Benchmark, Case, Contender, Trial
from dotwise.ops.conv.arguments import Arguments
from dotwise.ops.conv.call import Convolution
from dotwise.ops.conv.rules import SCHEMES

LAYERS = [
    (64, 64, 56),
    (64, 128, 28),
    (128, 256, 14),
    (128, 512, 7),
    (8, 128, 256),
    (16, 256, 64),
    (16, 512, 32),
    (16, 1280, 16),
]
"""Batch, channels and side. Each has as many 3x3 filters as channels, and keeps its size."""
CPU_LAYERS = [(2, 32, 8)]
PASSES = {"forward": (), "input gradient": (True, False, False), "weight gradient": (False, True, False)}


def _load(layer: tuple[int, int, int], wanted: tuple[bool, ...], device: torch.device) -> tuple[Any, ...]:
    """Return a layer's input, weight, the output's gradient if one is `wanted`, and which gradients are."""
    batch, channels, side = layer
    torch.manual_seed(0)
    input, grad = (torch.randn(batch, channels, side, side, device=device) for _ in range(2))
    return (
        input.relu_(),
        torch.randn(channels, channels, 3, 3, device=device),
        grad if wanted else None,
        wanted,
    )


def _suite() -> list[Case]:
    """List a case for each pass of each layer. A machine with no GPU gets small layers."""
    return [
        Case("{0}x{1}x{2}x{2} ".format(*layer) + name, partial(_load, layer, wanted))
        for name, wanted in PASSES.items()
        for layer in (LAYERS if torch.cuda.is_available() else CPU_LAYERS)
    ]


def _call(input: Tensor, weight: Tensor, grad: Tensor | None, wanted: tuple[bool, ...]) -> Convolution:
    return Convolution(
        Arguments(
            input,
            weight,
            bias=None,
            stride=[1, 1],
            padding=[1, 1],
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=1,
            grad=grad,
            wanted=wanted,
        )
    )


def _prepare(*operands: Any) -> Callable[[], Any]:
    return _call(*operands).run_pytorch


def contenders(device: torch.device, level: str = "highest", peers: bool = True) -> list[Contender]:
    """List the ways to run a pass. All make the same call of PyTorch's, under different settings."""
    ours = Contender("dotwise", _prepare, setting=level, drop_in=level)
    if device.type == "cuda":
        return [Contender("cuDNN float32", _prepare), Contender("cuDNN TF32", _prepare, setting="high"), ours]
    pieces = [] if toolchain.interpreting() else [Contender("dotwise fp16x3", _prepare, drop_in="fp16x3")]
    return [Contender("PyTorch float32", _prepare), ours, *pieces]


def trials(device: torch.device) -> list[Trial]:
    """List a small call for each scheme and pass, which `dotwise calibrate` checks."""

    def trial(scheme: str, wanted: tuple[bool, ...]) -> tuple[Convolution, Any]:
        input, weight, grad, _ = _load((2, 64, 8), wanted, device)
        # A huge value costs the others of its image and channel their bits, so the guard redoes their sums.
        (input if grad is None else grad)[1, 0, 0, 0] = 2.0**50
        call = _call(input, weight, grad, wanted)
        return call, call.route(scheme)

    return [partial(trial, scheme.name, wanted) for scheme in SCHEMES for wanted in PASSES.values()]


BENCHMARK = Benchmark(_call, {"convolution": _suite}, contenders)
