"""The inputs that scaling by rows would spoil, through each guarded kernel and the CPU path."""

import pytest
import torch

import dotwise
from dotwise.numerics.schemes import FP16X1, SCHEMES
from dotwise.testing import assert_matmul_close
from tests.support import (
    INF,
    LARGEST,
    NAN,
    assert_same_bits,
    assert_within_hosts_bound,
    get_plan,
    on_gpu,
    run_plan,
)

M, N, K = 72, 136, 200
HOPPER = ("hopper", "hopper-swapped", "hopper-both", "hopper-wide")


@pytest.fixture(
    params=["reference", "presplit", "recompute", "split-k", "streamed", "swapped", *map(on_gpu, HOPPER)]
)
def multiply(request):
    """fp16x3 by one route, on CPU tensors."""
    if request.param == "reference":
        request.getfixturevalue("cpu")
        return lambda a, b: dotwise.matmul(a, b, precision="fp16x3")
    device = request.getfixturevalue("kernels")
    return lambda a, b: run_plan(get_plan(request.param), a.to(device), b.to(device).contiguous()).cpu()


@pytest.fixture
def a():
    return torch.randn(M, K)


@pytest.fixture
def b():
    return torch.randn(K, N)


@pytest.mark.parametrize("spread", [15, 20, 60])
def test_operands_scaled_against_each_other_along_k(multiply, a, b, spread):
    scale = torch.exp2(torch.randint(-spread, spread, (K,)).float())
    a, b = a * scale, b / scale[:, None]
    assert_matmul_close(multiply(a, b), a, b, precision="fp16x3")


@pytest.mark.parametrize("place", [0, K - 1])
def test_a_huge_value_beside_tiny_ones_keeps_their_sum(multiply, a, b, place):
    a *= 1e-30
    a[:, place], b[place] = 1e30, 0
    assert_matmul_close(multiply(a, b), a, b, precision="fp16x3")


def test_a_few_outliers_meeting_zeros_are_redone_one_by_one(multiply, a, b):
    a[70, 3], b[3, [0, 77, 135]] = 1e15, 0
    b[199, 130], a[[1, 40], 199] = -1e15, 0
    assert_matmul_close(multiply(a, b), a, b, precision="fp16x3")


def test_redoing_some_elements_leaves_the_bits_of_the_others(multiply, a, b):
    b[0] = 0
    before = multiply(a, b)
    a[:3, 0] = 1e20
    assert_same_bits(multiply(a, b)[3:], before[3:])


@pytest.mark.parametrize(
    ("a_scale", "b_scale"), [(1e-42, 1e30), (1e35, 1e-43), (1e-22, 1e-20), (1e-30, 1e-30), (1e18, 1e18)]
)
def test_the_ends_of_the_range(multiply, a, b, a_scale, b_scale):
    a, b = a * a_scale, b * b_scale
    assert_matmul_close(multiply(a, b), a, b, precision="fp16x3")


def test_the_largest_float_neither_overflows_nor_hides_an_overflow(multiply, a, b):
    a[:, 0], b[0, :2], b[0, 2:] = LARGEST, torch.tensor([1, -(1 + 2**-23)]), 0.5
    result = multiply(a, b)
    assert (result[:, 0] == LARGEST).all()
    assert (result[:, 1] == -INF).all()
    assert_matmul_close(result, a, b, precision="fp16x3")


def test_two_terms_that_add_up_to_the_largest_float_stay_finite(multiply):
    a = torch.zeros(M, K)
    a[:, 0] = LARGEST * (0.5 + torch.rand(M) / 4)
    a[:, 1] = LARGEST - a[:, 0]
    assert (multiply(a, torch.ones(K, N)) == LARGEST).all()


def test_a_row_of_nothing_but_inf_stays_inf(multiply, a, b):
    a[0] = INF
    assert (multiply(a, b.abs() + 1)[0] == INF).all()


def test_inf_and_nan_land_where_ieee_puts_them_and_nowhere_else(multiply, a, b):
    a[1, 5], a[2, 150], a[3, :2], b[7, 130] = INF, NAN, torch.tensor([INF, -INF]), -INF
    b[5, 9], b[5, 10], a[50] = 0, 1e-44, 0
    result = multiply(a, b)
    assert result[1, 9].isnan()
    assert result[1, 10] == INF
    assert result[50, 130].isnan()
    assert result[4:, :130].isfinite().all()
    assert_matmul_close(result, a, b, precision="fp16x3")


def test_heavy_tails_stay_within_the_bound(multiply, a, b):
    a, b = (x * (6 * torch.randn_like(x)).exp() for x in (a, b))
    assert_matmul_close(multiply(a, b), a, b, precision="fp16x3")


def test_a_row_of_nothing_but_nan_is_not_taken_for_empty(multiply, a, b):
    a[0], a[1], a[1, 9] = NAN, 0, NAN
    assert multiply(a, b).isnan().all(1).tolist() == [True, True] + [False] * (M - 2)


def test_one_hot_rows_give_float32s_product(multiply, b):
    places, weights = torch.randint(K, (M,)), torch.randn(M, 1)
    b *= torch.exp2(torch.randint(-60, 60, (K, N)).float())
    assert_same_bits(multiply(torch.eye(K)[places] * weights, b), weights * b[places])


def test_one_hot_columns_give_float32s_product(multiply, a):
    places, weights = torch.randperm(K)[:N], torch.randn(N)
    assert_same_bits(multiply(a, torch.eye(K)[:, places] * weights), a[:, places] * weights)


def test_two_equal_terms_are_not_taken_for_one(multiply, b):
    a = torch.eye(K)[:M] + torch.eye(K)[-M:]
    assert_matmul_close(multiply(a, b), a, b, precision="fp16x3")


def test_an_identity_spreads_inf_as_ieee_does(multiply, b):
    a = torch.eye(K)[:M]
    b[4, 6] = INF
    assert_matmul_close(multiply(a, b), a, b, precision="fp16x3")


def test_zero_rows_give_zero_whatever_they_meet(multiply, a, b):
    a[::2] = 0
    b[0] *= 1e30
    assert_same_bits(multiply(a, b)[::2], torch.zeros(M // 2, N))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_keeps_special_values(device, scheme):
    values = torch.tensor([INF, -INF, NAN, LARGEST, -LARGEST, 1e-40, 1.0], device=device)
    a = torch.nn.functional.pad(values[:, None], (0, 63))
    b = torch.ones(64, 3, device=device)
    result = dotwise.matmul(a, b, precision=scheme)
    assert result[3:].isfinite().all()
    assert_within_hosts_bound(result, a, b, scheme)


@pytest.mark.parametrize("name", ["presplit", "streamed"])
def test_a_large_bias_does_not_hide_what_a_faint_value_lost(kernels, name):
    a, b = torch.zeros(1, 1024, device=kernels), torch.zeros(1024, 2, device=kernels)
    a[0, 0], a[0, 1], b[1:3] = 2.0**40, 1 + 2.0**-11, 1.9
    bias = torch.tensor([2.0**11, 2.0**21], device=kernels)
    assert_matmul_close(run_plan(get_plan(name), a, b, bias), a, b, precision="fp16x3", c=bias)


def test_faint_values_count_only_as_far_as_the_other_row_weighs(device):
    # Each row has one large value and many faint ones, and the two large ones meet zeros.
    a = torch.full((2, K), 2.0**-29, device=device)
    a[:, :2] = torch.eye(2)
    for exponent, redone in ((-6, False), (-9, True)):
        # Float16 rounds this, so only a redone element is exact. By the count alone, both would be redone.
        a[:, 2] = 2.0**exponent * (1 + 2.0**-12)
        exact = (a[0].double() @ a[1].double()).float()
        assert (dotwise.matmul(a[0], a[1], precision="fp16x1") == exact) == redone


@pytest.mark.parametrize("name", ["streamed", on_gpu("hopper-both")])
def test_a_row_that_is_split_in_registers_is_weighed_too(kernels, name):
    # As above. Many large values that meet zeros make a row heavy enough for the element to be redone.
    a = torch.full((2, K), 2.0**-29, device=kernels)
    a[:, :2], a[:, 2] = torch.eye(2), 2.0**-6 * (1 + 2.0**-12)
    for large, redone in ((0, False), (1, True)):
        a[0, 3:67], a[1, 3:67] = large, 0
        result = run_plan(get_plan(name, FP16X1), a[:1], a[1:].T)
        assert (result == (a[0].double() @ a[1].double()).float()) == redone


@pytest.mark.parametrize("row", [0, 119, 120, 127, 128, 247, 248, 299])
def test_one_spoiled_row_is_found_wherever_it_lies_among_the_flags(kernels, row):
    a, b = torch.randn(300, 16, device=kernels), torch.randn(16, 8, device=kernels)
    a[row, 0], b[0] = 1e20, 0
    assert_matmul_close(run_plan(get_plan("presplit"), a, b), a, b, precision="fp16x3")
