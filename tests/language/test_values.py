"""What each precision and type does to particular values."""

import pytest
import torch

from dotwise.numerics.bounds import dot_bound
from dotwise.numerics.schemes import DOT_SCHEMES
from tests.language.running import dot, draw
from tests.support import INF, LARGEST, NAN, assert_same_bits

pytestmark = pytest.mark.oldest_triton


def floats(*bits):
    return torch.tensor(bits, dtype=torch.int64).to(torch.int32).view(torch.float32)


def times_one(values, precision, depth=1):
    """Each value times 1 as the first operand, and as the second."""
    x = torch.nn.functional.pad(values[:, None], (0, depth - 1))
    one = torch.eye(1, depth)
    return dot(x, one.T, precision)[:, 0], dot(one, x.T, precision)[0]


def normwise_error(precision, a, b):
    exact = a.double() @ b.double()
    return ((dot(a, b, precision) - exact).norm() / exact.norm()).item()


@pytest.mark.usefixtures("like_nvidia")
def test_ieee_is_more_accurate_than_tf32rn_and_that_than_tf32():
    a, b = torch.randn(2, 64, 64)
    error = {precision: normwise_error(precision, a, b) for precision in DOT_SCHEMES}
    assert (
        max(error["ieee"], error["tf32x3"], error["bf16x6"])
        < error["bf16x3"]
        < error["tf32rn"]
        < error["tf32"]
    )
    # Each operand's rounding is uniform in half a unit either way, or in a whole unit one way.
    assert error["tf32rn"] == pytest.approx(2.9e-4, rel=0.05)
    assert error["tf32"] == pytest.approx(7.8e-4, rel=0.05)


@pytest.mark.usefixtures("like_nvidia")
@pytest.mark.parametrize("depth", [1, 8, 32])
def test_tf32rn_rounds_to_nearest_with_ties_away_at_any_depth(depth):
    given = floats(0x3F800FFF, 0x3F801000, 0xBF801000, 0x3F803000, 0x3FFFF000, 0x00801000, 0, 0x3F802000)
    rounded = floats(0x3F800000, 0x3F802000, 0xBF802000, 0x3F804000, 0x40000000, 0x00802000, 0, 0x3F802000)
    for result in times_one(given, "tf32rn", depth):
        assert_same_bits(result, rounded)


def assert_keeps_nan_and_the_largest_floats(precision):
    nans = floats(
        0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800FFF, 0x7FFFF000, 0x7F801000, 0xFFC00001
    )
    assert all(result.isnan().all() for result in times_one(nans, precision))
    large = floats(
        0x7F7FFFFF, 0xFF7FFFFF, 0x7F7FF000, 0x7F7FEFFF, 0x7F7FE000, 0x7F7F8000, 0x7F7F7FFF, 0x7F7F0001
    )
    for result in times_one(large, precision):
        assert ((result.double() - large).abs() <= dot_bound(DOT_SCHEMES[precision], 1) * large.abs()).all()


def test_tf32rn_keeps_nan_and_the_largest_floats():
    assert_keeps_nan_and_the_largest_floats("tf32rn")


@pytest.mark.parametrize("precision", ["tf32", "tf32rn"])
@pytest.mark.parametrize("target", ["sm_75", "gfx950", "pvc"])
def test_the_steps_for_other_targets_keep_nan_and_the_largest_floats(interpret_as, target, precision):
    interpret_as(target)
    assert_keeps_nan_and_the_largest_floats(precision)


@pytest.mark.parametrize("precision", DOT_SCHEMES)
@pytest.mark.parametrize("depth", [2, 16])
def test_inf_and_nan_land_where_ieee_puts_them(precision, depth):
    a, b = torch.zeros(4, depth), torch.zeros(depth, 4)
    a[:, :2] = torch.tensor([[INF, 1], [INF, -INF], [NAN, 1], [2, 3]])
    b[:2] = torch.tensor([[1, 0, -1.5, 1], [1, 1, 1, INF]])
    torch.testing.assert_close(
        dot(a, b, precision), (a[:, :, None] * b).sum(1), rtol=0, atol=0, equal_nan=True
    )


def test_ieee_keeps_the_largest_float_and_subnormals():
    values = torch.tensor([LARGEST, -LARGEST, 2.0**-149, 3 * 2.0**-140])
    for result in times_one(values, "ieee"):
        assert_same_bits(result, values)


@pytest.mark.parametrize("out", ["fp16", "bf16"])
@pytest.mark.parametrize("type", ["fp16", "bf16", "fp32"])
def test_a_16_bit_result_is_the_float32_sum_rounded_once(type, out):
    a, b, acc = draw(type, 32, 64), draw(type, 64, 32), draw(out, 32, 32)
    assert_same_bits(dot(a, b, "tf32", acc, out), dot(a, b, "tf32", acc.float()).to(acc.dtype))


def test_a_float16_result_survives_partial_sums_that_float16_cannot_hold():
    a = torch.tensor([[60000.0] * 32 + [-60000.0] * 31 + [1.0]]).half()
    assert dot(a, torch.ones(64, 1).half(), "ieee", out="fp16").item() == 60000


@pytest.mark.parametrize("depth", [1, 2, 128])
def test_int8_sums_in_int32(depth):
    a, acc = torch.full((2, depth), -128, dtype=torch.int8), torch.full((2, 2), 2**30 + 1, dtype=torch.int32)
    assert_same_bits(dot(a, a.T, "tf32", acc), acc + depth * 2**14)


def test_float16_with_bfloat16_keeps_the_bits_of_one_and_the_range_of_the_other():
    a, b = torch.tensor([[1 + 2.0**-10]]).half(), torch.tensor([[2.0**100]]).bfloat16()
    assert dot(a, b, "ieee").item() == (1 + 2.0**-10) * 2.0**100


def test_float64_passes_through_whatever_the_precision():
    a = torch.tensor([[1 + 2.0**-40]], dtype=torch.float64)
    assert dot(a, torch.ones(1, 1, dtype=torch.float64), "tf32").item() == 1 + 2.0**-40


def test_8_bit_floats_pass_through():
    a, b = draw("fp8e5", 64, 64), draw("fp8e5", 64, 64)
    assert_same_bits(dot(a, b, "ieee"), dot(a, b, "ieee", bare=True))


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_a_shallow_ieee_dot_has_the_bits_of_tl_dot_on_a_padded_tile(depth):
    a, b, acc = draw("fp32", 16, depth), draw("fp32", 16, depth), draw("fp32", 16, 16)
    x, y = (torch.nn.functional.pad(each, (0, 16 - depth)) for each in (a, b))
    assert_same_bits(dot(a, b.T, "ieee", acc), dot(x, y.T, "ieee", acc, bare=True))
