"""Tests of both libraries' autotuned kernels, for `pytest --dotwise-target`. check.py runs them."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from triton.runtime.autotuner import Autotuner

from dotwise.testing import assert_matmul_close

FEWEST_AUTOTUNED = 5
ROOM = 2.0**-7
"""The normwise error that is allowed to a chain of a few dots in TF32, each of which may err by 2^-9."""


@pytest.fixture
def autotuned() -> Iterator[set[str]]:
    """The names of the autotuned kernels that have run."""
    names, run = set(), Autotuner.run

    def noting(tuner: Autotuner, *arguments: Any, **keywords: Any) -> Any:
        names.add(tuner.base_fn.__name__)
        return run(tuner, *arguments, **keywords)

    torch.manual_seed(0)
    with patch.object(Autotuner, "run", noting):
        yield names
    print(f"\n{len(names)} autotuned kernels ran: {', '.join(sorted(names))}")


def assert_same_with_gradients(
    ours: Callable[..., Tensor], exact: Callable[..., Tensor], *given: Tensor
) -> None:
    results = []
    for function, dtype in ((ours, torch.float32), (exact, torch.float64)):
        inputs = [each.to("cuda", dtype, copy=True).requires_grad_() for each in given]
        output = function(*inputs)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= ROOM * expected.norm()


def test_gated_linear_attention_of_fla(autotuned: set[str]) -> None:
    from fla.ops.gla import chunk_gla

    def exact(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        decay = gate.cumsum(1)
        scores = torch.einsum("bihd,bjhd->bhij", q * decay.exp(), k / decay.exp()).tril()
        return torch.einsum("bhij,bjhd->bihd", scores, v) / q.shape[-1] ** 0.5

    q, k, v, gate = torch.randn(4, 1, 128, 1, 32)
    assert_same_with_gradients(lambda *x: chunk_gla(*x)[0], exact, q, k, v, F.logsigmoid(gate) / 16)
    assert len(autotuned) >= FEWEST_AUTOTUNED


def test_experts_of_liger(autotuned: set[str]) -> None:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    chosen = torch.rand(16, 4).topk(2).indices

    def ours(x: Tensor, up: Tensor, down: Tensor, shares: Tensor) -> Tensor:
        return LigerFusedMoEFunction.apply(x, up, down, chosen.int(), shares)

    def exact(x: Tensor, up: Tensor, down: Tensor, shares: Tensor) -> Tensor:
        gate, value = torch.einsum("th,tkih->tki", x, up[chosen]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * value, down[chosen], shares)

    assert_same_with_gradients(ours, exact, *map(torch.randn, [(16, 32), (4, 64, 32), (4, 32, 32), (16, 2)]))
    assert len(autotuned) >= FEWEST_AUTOTUNED


def test_float32_product_of_fla(autotuned: set[str]) -> None:
    from fla.ops.common.chunk_scaled_dot_kkt import chunk_scaled_dot_kkt_fwd

    keys = torch.randn(64, 32, device="cuda")
    below = chunk_scaled_dot_kkt_fwd(keys[None, :, None], beta=torch.ones(1, 64, 1))[0, 32:, 0, :32]
    assert autotuned
    assert_matmul_close(below, keys[32:], keys[:32].T, precision="ieee")


def test_float32_product_of_liger(autotuned: set[str]) -> None:
    from liger_kernel.ops.mlp import gemm_swiglu

    x, gate, up = torch.randn(3, 32, 32, device="cuda")
    assert_matmul_close(gemm_swiglu(x[None], gate, up, 1.0)[0][0, :, 64:], x, up.T, precision="ieee")
    assert autotuned
