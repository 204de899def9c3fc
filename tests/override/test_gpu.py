"""The drop-in at a level, which routes only on a GPU."""

import subprocess
import sys

import pytest
import torch

import dotwise
from dotwise.testing import assert_matmul_close
from tests.support import DEVICE, assert_same_bits, setting

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fast")]


def test_large_products_are_routed_and_small_ones_keep_pytorchs_bits(taken):
    a, b = torch.randn(2, 2048, 2048, device=DEVICE)
    small = a[:64] @ b
    dotwise.enable()
    assert_same_bits(a[:64] @ b, small)
    assert_matmul_close(a @ b, a, b, precision="highest")
    assert taken == [("mm", "fp16x3")]


def test_no_precision_follows_the_setting_at_each_call_and_a_level_holds_against_it(taken):
    a, b = torch.randn(2, 2048, 2048, device=DEVICE)
    with setting("high"):
        coarse = a @ b
        with dotwise.enabled():
            assert_same_bits(a @ b, coarse)
        with dotwise.enabled("highest"):
            for x in (a, a[:8]):
                assert_matmul_close(x @ b, x, b, precision="highest")
    assert len(taken) == 2


def test_enabling_before_cuda_starts_takes_effect_when_it_does():
    program = """
import torch, dotwise
dotwise.enable()
assert not torch.cuda.is_initialized()
a = torch.randn(2048, 2048, device="cuda")
assert torch.equal(a @ a, dotwise.matmul(a, a, precision="fp16x3"))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_torch_compile_with_cuda_graphs_reaches_it(taken):
    layer, x = torch.nn.Linear(2048, 2048, device=DEVICE), torch.randn(2048, 2048, device=DEVICE)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with dotwise.enabled(), torch.no_grad():
        for _ in range(3):
            result = compiled(x).clone()
    assert taken
    assert_matmul_close(result, x, layer.weight.T, precision="highest", c=layer.bias)


@pytest.mark.parametrize("channels", [128, 130])
def test_a_triangle_multiplication_is_routed_within_the_bound(taken, channels):
    left, right = torch.randn(384, 384, 2 * channels, device=DEVICE).chunk(2, -1)
    with dotwise.enabled():
        result = torch.einsum("ikc,jkc->cij", left, right)
    assert taken == [("bmm", "fp16x3")]
    assert_matmul_close(result, left.permute(2, 0, 1), right.permute(2, 1, 0), precision="highest")
