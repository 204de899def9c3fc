"""Convolutions under each of the flags that PyTorch's own kernels read, and in traced models."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import dotwise
from dotwise.numerics.bounds import U
from dotwise.numerics.judge import normwise
from dotwise.ops.conv import route
from dotwise.ops.conv.arguments import describe_layer
from tests.ops.conv.test_route import H100, LARGE, ways
from tests.support import DEVICE

needs_tracer = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace"
)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

FLOAT32 = 64 * U
"""Over float32's usual error for a few thousand terms, and a hundredth of TF32's."""


@pytest.mark.parametrize(
    ("baseline", "cudnn", "matmul", "scheme"),
    [
        ("blas", "tf32", "ieee", "fp16x3"),
        ("blas", "ieee", "tf32", "fp16x1"),
        ("plain", "tf32", "tf32", "fp16x3"),
        ("cudnn", "ieee", "tf32", "fp16x3"),
    ],
)
def test_with_no_precision_it_follows_the_flag_that_pytorchs_kernel_reads(baseline, cudnn, matmul, scheme):
    layer = describe_layer(LARGE.arguments(*LARGE.draw("meta"))[0], forecast=True)._replace(baseline=baseline)
    request = route.Request(layer, torch.device("cuda"), None, cudnn, matmul, None, card=H100)
    assert route.find_route(request).scheme.name == scheme


@pytest.mark.parametrize("scheme", ["ieee", "tf32x3", "bf16x6", "bf16x3"])
def test_a_scheme_that_is_finer_than_tf32_leaves_no_pass_to_it(scheme):
    assert ways(LARGE, scheme, tf32=True) == ["float32", "float32", "direct"]
    assert ways(LARGE, scheme, tf32=False) == ways(LARGE, "tf32", tf32=True) == ["torch"] * 3


@needs_tracer
@pytest.mark.parametrize("traced_first", [False, True])
def test_a_traced_layer_is_taken_whenever_it_was_traced(cpu, traced_first):
    layer, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 9, 9)
    traced = torch.jit.trace(layer, x) if traced_first else None
    with dotwise.enabled("fp16x1"):
        traced = traced or torch.jit.trace(layer, x)
        expected = layer(x[:1])
        assert torch.equal(traced(x[:1]), expected)
    assert torch.equal(traced(x), layer(x))
    assert not torch.equal(traced(x[:1]), expected)


def error_of(model, layer, x):
    with torch.no_grad():
        exact = nn.functional.conv2d(x.double(), layer.weight.double(), layer.bias.double(), padding=1).relu()
        return normwise([model(x)], [exact])


@pytest.mark.gpu
@needs_tracer
@pytest.mark.parametrize("side", [8, 32])
@pytest.mark.parametrize("frozen", [False, True])
def test_highest_holds_for_a_model_that_was_traced_with_tf32_allowed(side, frozen):
    model = nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU()).to(DEVICE).eval()
    x = torch.randn(side // 2, 256, side, side, device=DEVICE)
    traced = torch.jit.trace(model, x)
    traced = torch.jit.optimize_for_inference(traced) if frozen else traced
    assert error_of(traced, model[0], x) > FLOAT32
    with dotwise.enabled("highest"):
        assert error_of(traced, model[0], x) < FLOAT32
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert error_of(traced, model[0], x) < FLOAT32


@pytest.mark.gpu
@needs_tracer
def test_a_model_that_was_traced_in_float32_stays_so_with_no_precision(fast):
    model = nn.Sequential(nn.Conv2d(512, 512, 3, padding=1), nn.ReLU()).to(DEVICE)
    x = torch.randn(16, 512, 32, 32, device=DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        traced = torch.jit.trace(model, x)
    with dotwise.enabled():
        assert error_of(traced, model[0], x) < FLOAT32


@pytest.mark.gpu
def test_the_fused_sum_and_relu_of_a_frozen_model_is_taken_too():
    x, z = torch.randn(2, 4, 64, 8, 8, device=DEVICE)
    weight, bias = torch.randn(64, 64, 3, 3, device=DEVICE), torch.randn(64, device=DEVICE)
    exact = (nn.functional.conv2d(x.double(), weight.double(), bias.double(), padding=1) + 3 * z).relu()
    with dotwise.enabled("highest"):
        found = torch.cudnn_convolution_add_relu(x, weight, z, 3, bias, (1, 1), (1, 1), (1, 1), 1)
    assert normwise([found], [exact]) < FLOAT32


@pytest.mark.gpu
def test_highest_holds_without_triton_and_in_a_backward_pass_after_its_block():
    program = f"""
import sys
sys.modules["triton"] = None
import torch, dotwise
from torch.nn import functional
torch.set_float32_matmul_precision("high")

def results(x, weight):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    with dotwise.enabled("highest"):
        out = functional.conv2d(x, weight).flatten(2)
        out = functional.scaled_dot_product_attention(out, out, out, scale=1e-4) @ x.flatten(2)[..., :196].mT
    return out, *torch.autograd.grad(out, (x, weight), torch.ones_like(out))

x, weight = torch.randn(8, 128, 16, 16, device="cuda"), torch.randn(128, 128, 3, 3, device="cuda") / 34
for cudnn in (True, False):
    torch.backends.cudnn.enabled = cudnn
    for found, exact in zip(results(x, weight), results(x.double(), weight.double())):
        assert (found - exact).norm() < {FLOAT32} * exact.norm()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
