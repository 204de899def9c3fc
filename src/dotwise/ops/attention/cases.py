"""The calls of attention that `bench` and `calibrate` run, and the ways to run them on a device.

A `Contender` is one way to run a case. A trial gives a small call and its route on our kernels, and a judge
holds a call's exact values in float64. `Saved` holds what a backward pass needs besides the operands.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dotwise.hardware import toolchain
from dotwise.numerics.attention import ATTENTION_SCHEMES
from dotwise.ops.attention.api import scaled_dot_product_attention
from dotwise.ops.attention.call import Attention
from dotwise.ops.attention.operands import Operands, Saved
from dotwise.ops.base import Benchmark, Case, Contender, Trial

SHAPES = [
    ((8, 16, 1024, 64), "causal"),
    ((4, 16, 4096, 64), ""),
    ((1, 32, 4096, 128), "causal"),
    ((384, 4, 384, 32), "bias"),
]
"""Batch, heads, length and size. The bias is one for all of the batch, as a protein model's pair bias is."""
CPU_SHAPES = [((1, 2, 128, 64), "causal"), ((3, 2, 64, 32), "bias")]


def _load(shape: tuple[int, ...], kind: str, backward: bool, device: torch.device) -> tuple[Any, ...]:
    """Return the query, key, value, bias and gradient, and whether the call is causal.

    In memory the tokens come before the heads, as they do after a model's projections.
    """
    batch, heads, length, size = shape
    torch.manual_seed(0)
    query, key, value, grad = torch.randn(4, batch, length, heads, size, device=device).transpose(2, 3)
    bias = torch.randn(1, heads, length, length, device=device) if kind == "bias" else None
    return query, key, value, bias, grad if backward else None, kind == "causal"


def _suite() -> list[Case]:
    """List a forward and a backward case for each shape. A machine with no GPU gets small shapes."""
    return [
        Case(
            f"{shape[0] * shape[1]}x{shape[2]}x{shape[3]} {kind} {name}".replace("  ", " "),
            partial(_load, shape, kind, name == "backward"),
        )
        for shape, kind in (SHAPES if torch.cuda.is_available() else CPU_SHAPES)
        for name in ("forward", "backward")
    ]


def _call(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, grad: Tensor | None, causal: bool
) -> Attention:
    """Return the call whose FLOPs, route and judge the benchmark needs. None of those reads the output."""
    saved = None if grad is None else Saved(grad, grad, grad, bias is not None)
    return Attention(
        Operands(query, key, value, bias, causal=causal), saved, tokens_first=True, against="fused"
    )


def _prepare(attend: Callable[..., Tensor], dtype: torch.dtype, *operands: Any) -> Callable[[], Any]:
    """Return a function that runs one pass. The backward pass runs by itself, through autograd."""
    *given, grad, causal = operands
    leaves = [x.detach().to(dtype).requires_grad_(grad is not None) for x in given if x is not None]
    if grad is None:
        return lambda: (attend(*leaves, is_causal=causal),)
    return partial(
        torch.autograd.grad, attend(*leaves, is_causal=causal), leaves, grad.to(dtype), retain_graph=True
    )


def _on(backend: SDPBackend, *arguments: Any, **options: Any) -> Tensor:
    """Run attention by this one of PyTorch's kernels."""
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def contenders(device: torch.device, level: str = "highest", peers: bool = True) -> list[Contender]:
    """List the ways to run attention.

    The `peers` are PyTorch's unfused path, and its fastest float16 kernel.
    """
    theirs, single = torch.nn.functional.scaled_dot_product_attention, torch.float32
    found = [Contender("PyTorch fused", partial(_prepare, theirs, single))]
    if peers:
        found.append(Contender("PyTorch unfused", partial(_prepare, partial(_on, SDPBackend.MATH), single)))
    if peers and device.type == "cuda":
        found.append(Contender("PyTorch float16", partial(_prepare, theirs, torch.float16)))
    precisions = {"dotwise": level}
    precisions |= (
        {"dotwise fp16x3": "fp16x3"} if device.type == "cpu" and not toolchain.interpreting() else {}
    )
    return found + [
        Contender(
            name,
            partial(_prepare, partial(scaled_dot_product_attention, precision=each), single),
            setting=level,
        )
        for name, each in precisions.items()
    ]


def trials(device: torch.device) -> list[Trial]:
    """List a small forward and backward pass for each scheme, which `dotwise calibrate` checks."""

    def trial(scheme: str, backward: bool) -> tuple[Attention, Any]:
        query, key, value, _, grad, _ = _load((1, 2, 160, 64), "", backward=True, device=device)
        # A huge value that only the last query sees leaves the others faint, so the guard redoes that head.
        value[0, 1, -1] = 2.0**60
        call = Attention(Operands(query, key, value, causal=True), tokens_first=True)
        if backward:
            out, lse = call.run(call.route(scheme))
            call = Attention(call.x, Saved(out, lse, grad, bias_grad=False), tokens_first=True)
        return call, call.route(scheme)

    return [partial(trial, scheme, backward) for scheme in ATTENTION_SCHEMES for backward in (False, True)]


BENCHMARK = Benchmark(_call, {"attention": _suite}, contenders)
