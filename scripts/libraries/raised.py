"""Unedited kernels of three libraries, in TF32 and under `enable("highest")`. check.py runs these tests."""

import runpy
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import dotwise

FLOAT32_ERROR, TF32_ERROR = 1e-6, 1e-4
"""The normwise error of a result or a gradient is under the first in float32, and over the second in TF32."""

Program = tuple[Callable[..., Tensor], Callable[..., Tensor], list[Tensor]]
"""A library's function, the same in plain PyTorch, and their inputs."""


def gated_delta_rule_of_fla() -> Program:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def plain(*inputs: Tensor) -> Tensor:
        state, outputs = inputs[0].new_zeros(32, 32), []
        for q, k, v, gate, beta in zip(*(x[0, :, 0] for x in inputs), strict=True):
            state = state * gate.exp()
            state = state + torch.outer(k, beta * (v - k @ state))
            outputs.append(q @ state / 32**0.5)
        return torch.stack(outputs)[None, :, None]

    q, k, v = torch.randn(3, 1, 128, 1, 32)
    gate, beta = torch.randn(2, 1, 128, 1)
    inputs = [F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, -gate.abs() / 50, beta.sigmoid()]
    return lambda *x: chunk_gated_delta_rule(*x)[0], plain, inputs


def experts_of_liger() -> Program:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    chosen = torch.rand(16, 4, device="cuda").topk(2).indices

    def fused(x: Tensor, up: Tensor, down: Tensor, shares: Tensor) -> Tensor:
        return LigerFusedMoEFunction.apply(x, up, down, chosen.int(), shares)

    def plain(x: Tensor, up: Tensor, down: Tensor, shares: Tensor) -> Tensor:
        gate, value = torch.einsum("th,tkih->tki", x, up[chosen]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * value, down[chosen], shares)

    return fused, plain, list(map(torch.randn, [(16, 32), (4, 64, 32), (4, 32, 32), (16, 2)]))


def attention_of_openfold() -> Program:
    # The package's own imports need half of structural biology, and this file needs none of them.
    package = find_spec("openfold3")
    assert package is not None
    attention = runpy.run_path(str(Path(package.origin).parent / "core/kernels/triton/evoformer.py"))

    def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return attention["EvoformerAttention"].apply(q, k, v, q.new_zeros(1, 2, 1, 1, 64), bias)

    def plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        scores = torch.einsum("bsihd,bsjhd->bshij", q, k) / 32**0.5 + bias
        return torch.einsum("bshij,bsjhd->bsihd", scores.softmax(-1), v)

    return fused, plain, [*torch.randn(3, 1, 2, 64, 2, 32), torch.randn(1, 1, 2, 64, 64)]


def both_passes(function: Callable[..., Tensor], given: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    inputs = [each.to("cuda", dtype, copy=True).requires_grad_() for each in given]
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output.square().sum(), inputs)]


@pytest.mark.parametrize("program", [gated_delta_rule_of_fla, experts_of_liger, attention_of_openfold])
def test_a_library_errs_as_tf32_by_default_and_as_float32_under_highest(
    program: Callable[[], Program],
) -> None:
    torch.manual_seed(0)
    fused, plain, inputs = program()
    exact = both_passes(plain, inputs, torch.float64)

    def worst_error() -> float:
        pairs = zip(both_passes(fused, inputs, torch.float32), exact, strict=True)
        return max(((actual - expected).norm() / expected.norm()).item() for actual, expected in pairs)

    before = worst_error()
    with dotwise.enabled("highest"):
        raised = worst_error()
    print(f"\n{program.__name__} errs by {before:.1e}, and raised by {raised:.1e}")
    assert raised <= FLOAT32_ERROR < TF32_ERROR <= before
