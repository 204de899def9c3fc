"""The emulator against the GPU at hand, over a million results in each test."""

import pytest
import torch

import dotwise
from dotwise.emulate.operands import read_operands
from dotwise.emulate.product import as_host
from dotwise.emulate.targets import MODELLED_TARGETS
from dotwise.numerics.schemes import DOT_SCHEMES, SCHEMES
from dotwise.testing import assert_matmul_close
from tests.support import DEVICE, GPU, assert_same_bits, setting

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPU, reason="needs a GPU that the emulator knows")]

SIDE = 1024
DATA = {
    "normal": lambda shape, spread: torch.randn(shape),
    "positive": lambda shape, spread: torch.rand(shape),
    "wide": lambda shape, spread: (
        torch.randn(shape) * torch.exp2(torch.randint(-spread, spread, shape).float())
    ),
}
MODES = [*((name, torch.float32) for name in DOT_SCHEMES), ("ieee", torch.float16), ("ieee", torch.bfloat16)]


def draw(data, k, dtype=torch.float32, spread=20):
    a, b = (DATA[data](shape, 12 if dtype == torch.float16 else spread) for shape in [(SIDE, k), (k, SIDE)])
    return a.to(DEVICE, dtype), b.to(DEVICE, dtype), DATA[data]((SIDE, SIDE), spread).to(DEVICE)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(("precision", "dtype"), MODES, ids=str)
def test_every_bit_of_tl_dot_in_small_and_large_tiles(precision, dtype, data):
    from tests.emulate.kernel import multiply

    a, b, c = draw(data, 64, dtype)
    expected = dotwise.emulate.matmul(a, b, c, target=GPU, precision=precision)
    for side in (32, 64):
        assert_same_bits(multiply(a, b, c, precision, side, 64), expected)


@pytest.mark.parametrize("way", ["tl_dot", "bare", "+="])
@pytest.mark.parametrize("precision", ["ieee", "tf32", "bf16x3"])
def test_every_bit_of_a_loop_along_k(precision, way):
    from tests.emulate.kernel import multiply

    if way != "tl_dot" and precision not in MODELLED_TARGETS[GPU].precisions:
        pytest.skip("tl.dot lacks this precision here")
    a, b, c = draw("normal", 96)
    expected = dotwise.emulate.matmul(a, b, c, target=GPU, precision=precision, block_k=32)
    assert_same_bits(multiply(a, b, c, precision, 64, 32, way), expected)


@pytest.mark.parametrize(
    ("precision", "data"),
    [*(("fp16x3", data) for data in DATA), *((name, "wide") for name in SCHEMES if name != "fp16x3")],
)
def test_every_bit_of_matmul_that_the_guard_does_not_recompute(precision, data):
    a, b, _ = draw(data, 200, spread=12)
    # A tenth more, so that a million are left beside those that the guard takes.
    a = torch.cat([a, a[:100].flip(1)])
    scheme = SCHEMES[precision]
    expected, redone = map(
        torch.from_numpy, as_host(read_operands(a, b, None, scheme), MODELLED_TARGETS[GPU], scheme)
    )
    actual = dotwise.matmul(a, b, precision=precision)
    assert_same_bits(actual.cpu()[~redone], expected[~redone])
    assert (~redone).sum() > 10**6 or precision == "fp16x1"
    assert_matmul_close(actual, a, b, precision=precision)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("k", [64, 8192])
def test_pytorchs_own_kernels_keep_the_statistical_bounds(data, k):
    a, b, _ = draw(data, k)
    for level in ("highest", "high"):
        with setting(level):
            assert_matmul_close(a @ b, a, b, precision=level)
    a, b = a.bfloat16(), b.bfloat16()
    assert_matmul_close(torch.mm(a, b, out_dtype=torch.float32), a, b, precision="ieee")
