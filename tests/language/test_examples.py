import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from dotwise.numerics.bounds import U, dot_bound
from dotwise.numerics.schemes import DOT_SCHEMES
from tests.support import DEVICE, INF, LAYOUTS, assert_same_bits, setting

attention, tf32_matmul = import_module("examples.attention"), import_module("examples.tf32_matmul")
WAYS = {"descriptors": False} | ({"block-pointers": True} if tf32_matmul.BLOCK_POINTERS else {})


@pytest.mark.usefixtures("like_nvidia")
@pytest.mark.parametrize(("name", "lines"), [("tf32_matmul", 4), ("attention", 2)])
def test_an_example_runs_as_a_program(cpu, name, lines):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    assert subprocess.check_output([sys.executable, script], text=True).count(f" on {DEVICE.type}") == lines


@pytest.mark.usefixtures("like_nvidia")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (65, 3, 33), (64, 128, 96)])
@pytest.mark.parametrize(
    "layouts", [("plain", "transposed"), ("transposed", "plain"), ("offset", "stepped")], ids=str
)
@pytest.mark.oldest_triton
def test_the_matmul_is_within_its_bound_at_odd_sizes_and_strides(way, m, n, k, layouts):
    # An absolute tolerance would pass anything at this scale.
    a, b = torch.randn(m, k, device=DEVICE) * 1e-10, torch.randn(k, n, device=DEVICE) * 1e-10
    c = tf32_matmul.matmul(LAYOUTS[layouts[0]](a), LAYOUTS[layouts[1]](b), WAYS[way])
    assert tf32_matmul.share_of_bound(c, a, b) <= 1


def test_the_matmuls_check_fails_a_product_that_is_not_tf32():
    a, b = torch.randn(64, 53) * 1e-10, torch.randn(53, 64) * 1e-10
    assert tf32_matmul.share_of_bound(a @ b, a, b) > 1


def attention_bound(q, k, v, bias, precision):
    """A score's error moves each weight by a factor, and the weights then meet v in dots of KEYS terms."""
    q, k, v, bias = (x.cpu().double() for x in (q, k, v, bias))
    scheme, (length, channels) = DOT_SCHEMES[precision], q.shape[-2:]
    products, blocks = q.abs() @ k.abs().mT * channels**-0.5, -(-length // attention.KEYS.value)
    size = (products + bias.nan_to_num(neginf=0).abs()).amax(-1, keepdim=True)
    # Three roundings make a score. Three more make an exponent, of up to twice its size, for each block.
    exponent = (dot_bound(scheme, channels) + 3 * U) * size + (blocks + 1) * (6 * size + 5) * U
    sums = blocks * dot_bound(scheme, attention.KEYS.value, exact_operands=True) + (length + 4) * U
    weights = (q @ k.mT * channels**-0.5 + bias).softmax(-1)
    return torch.expm1(2 * exponent + sums + dot_bound(scheme, attention.KEYS.value)) * (weights @ v.abs())


@pytest.mark.parametrize("precision", DOT_SCHEMES)
@pytest.mark.parametrize(("length", "channels"), [(70, 8), (33, 32)])
def test_the_attention_is_within_its_bound_with_masked_keys(precision, length, channels):
    q, k, v = torch.randn(3, 2, 2, length, channels, device=DEVICE)
    bias = torch.randn(2, length, length, device=DEVICE)
    bias[0, :, :32] = -INF
    error = attention.attention(q, k, v, bias, precision).cpu() - attention.reference(q, k, v, bias)
    assert (error.abs() <= attention_bound(q, k, v, bias, precision)).all()


def inputs():
    return *torch.randn(3, 1, 2, 40, 16, device=DEVICE), torch.randn(2, 40, 40, device=DEVICE)


@pytest.mark.usefixtures("like_nvidia")
def test_the_attention_follows_pytorchs_setting():
    given, results = inputs(), []
    for level in ("highest", "high"):
        with setting(level):
            results.append(attention.attention(*given))
        assert_same_bits(results[-1], attention.attention(*given, level))
    assert not torch.equal(*results)


@pytest.mark.gpu
def test_the_attention_follows_pytorchs_setting_under_torch_compile():
    compiled, given = torch.compile(attention.attention, fullgraph=True), inputs()
    for level in ("highest", "high", "highest"):
        with setting(level):
            assert_same_bits(compiled(*given), attention.attention(*given))
