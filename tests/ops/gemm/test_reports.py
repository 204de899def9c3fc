"""Inputs on which users of other libraries have reported wrong results."""

import pytest
import torch

import dotwise
from dotwise.testing import assert_matmul_close
from tests.support import DEVICE, INF, assert_same_bits

gpu = pytest.mark.gpu


@pytest.fixture(params=[("cpu", "highest"), ("cpu", "fp16x3"), ("kernels", "highest"), ("kernels", "fp16x3")])
def case(request, any_setting):
    return request.getfixturevalue(request.param[0]), request.param[1]


def is_interpreted(device, precision):
    x = torch.ones(1, device=device)
    return device.type == "cpu" and dotwise.explain(x, x, precision=precision).route == "triton"


def skip_if_interpreted(case):
    if is_interpreted(*case):
        pytest.skip("too large for Triton's interpreter")


@pytest.mark.parametrize("n", [46, 1024])
def test_the_identity_times_whole_numbers_is_exact(case, n):
    device, precision = case
    if n > 100:
        skip_if_interpreted(case)
    b = torch.arange(n * n, device=device).float().view(n, n)
    assert_same_bits(dotwise.matmul(torch.eye(n, device=device), b, precision=precision), b)


@pytest.mark.parametrize("shape", [(128, 3), (2048, 2048)])
def test_times_the_identity_keeps_every_bit(case, shape):
    device, precision = case
    if shape[1] > 100:
        skip_if_interpreted(case)
    a = torch.randn(shape, device=device)
    assert_same_bits(dotwise.matmul(a, torch.eye(shape[1], device=device), precision=precision), a)


@pytest.mark.parametrize("length", [200, 8192])
def test_rotary_angles_are_the_elementwise_product(case, length):
    device, precision = case
    if length > 200:
        skip_if_interpreted(case)
    frequencies = (10000 ** -torch.linspace(0, 1, 64, device=device))[None, :, None].expand(2, 64, 1)
    positions = torch.arange(length, device=device).float().expand(2, 1, length)
    assert_same_bits(dotwise.matmul(frequencies, positions, precision=precision), frequencies * positions)


def test_a_row_has_the_same_bits_whatever_rows_come_with_it(device):
    k = 256 if is_interpreted(device, "fp16x3") else 4096
    a, b = torch.randn(512, k, device=device), torch.randn(k, 256, device=device)
    first, *others = (dotwise.matmul(a[:m], b, precision="fp16x3")[0] for m in (1, 10, 512))
    for other in others:
        assert_same_bits(other, first)


def test_inf_times_one_is_inf(case):
    device, precision = case
    assert dotwise.matmul(*torch.tensor([[[INF]], [[1.0]]], device=device), precision=precision).item() == INF


def test_inf_inside_a_large_product_stays_inf(case):
    device, precision = case
    n = 2048 if device.type == "cuda" else 160
    a, b = torch.randn(n, n, device=device), torch.ones(n, n, device=device)
    a[77, 5] = INF
    result = dotwise.matmul(a, b, precision=precision)
    assert (result[77] == INF).all()
    assert result.isfinite().sum() == n * (n - 1)


def test_an_outlier_meeting_a_zero_keeps_the_small_term(case):
    device, precision = case
    n = 2048 if device.type == "cuda" else 160
    a, b = torch.zeros(n, n, device=device), torch.ones(n, n, device=device)
    a[:, 0], a[:, 1], b[0] = 1e12, 1.2345678, 0
    assert_same_bits(dotwise.matmul(a, b, precision=precision), torch.full_like(a, 1.2345678))


@gpu
@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
def test_a_result_of_more_than_2_to_the_31_elements_has_its_last_rows(any_setting, precision):
    a, b = torch.randn(32769, 64, device=DEVICE), torch.randn(64, 65536, device=DEVICE)
    assert_matmul_close(dotwise.matmul(a, b, precision=precision)[-130:], a[-130:], b, precision=precision)


@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("kernels", marks=gpu)])
def test_each_of_100000_batches_is_right(request, any_setting, where, precision):
    device = request.getfixturevalue(where)
    a, b = torch.randn(100_000, 3, 8, device=device), torch.randn(100_000, 8, 5, device=device)
    assert_matmul_close(dotwise.matmul(a, b, precision=precision), a, b, precision=precision)
