"""Tiles with many spoiled elements, which a level redoes on the tensor cores."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

from dotwise.hardware import TARGETS, Gpu
from dotwise.numerics.bounds import U, relative_bound
from dotwise.numerics.schemes import BF16X6, FP16X3, LEVELS
from dotwise.numerics.units import TRITON_UNITS
from dotwise.ops.gemm.cases import DATA
from dotwise.ops.gemm.launches import Job
from dotwise.ops.gemm.pipeline import run
from dotwise.ops.gemm.problem import Addition, describe
from dotwise.ops.gemm.route import route_problem
from dotwise.runtime import selfcheck
from dotwise.runtime.machine import Machine
from dotwise.runtime.shapes import Strided
from tests.support import INF, NAN, assert_same_bits, assert_within_hosts_bound, forced, get_plan, run_plan

M, N, K = 136, 72, 200


@pytest.fixture
def pair(kernels):
    return torch.randn(M, K, device=kernels), torch.randn(K, N, device=kernels)


def in_float64(a, b):
    return (a.double() @ b.double()).float()


@pytest.mark.oldest_triton
def test_recomputed_tiles_keep_the_bound_without_float64(pair):
    a, b = DATA["hostile"](*pair)
    result = run_plan(get_plan("recompute"), a, b)
    assert_within_hosts_bound(result, a, b, "fp16x3")
    # Float64 would leave one rounding.
    assert (result != in_float64(a, b)).float().mean() > 0.25
    assert_same_bits(run_plan(get_plan("presplit"), a, b), in_float64(a, b))


def test_a_sharp_softmax_against_a_sparse_matrix_keeps_even_its_subnormal_elements(pair):
    a, b = (30 * pair[0]).softmax(-1), pair[1] * (torch.rand_like(pair[1]) < 0.02)
    exact = in_float64(a, b).abs()
    assert ((exact > 0) & (exact < 2.0**-126)).any()
    assert_within_hosts_bound(run_plan(get_plan("recompute"), a, b), a, b, "fp16x3")


@pytest.mark.parametrize("rows", [1, M], ids=["few", "many"])
def test_what_bfloat16_pieces_would_lose_is_left_to_float64(pair, rows):
    a, b = DATA["hostile"](*pair)
    # Scaled by their huge first values, these rows' and columns' other terms underflow.
    a[:rows], b[:, :8] = pair[0][:rows], pair[1][:, :8]
    a[:, :2], b[:2] = 0, 0
    a[:rows, 0], b[1, :8] = 2.0**120, 2.0**120
    result = run_plan(get_plan("recompute"), a, b)
    assert_same_bits(result[:rows, :8], in_float64(a, b)[:rows, :8])
    assert_within_hosts_bound(result, a, b, "fp16x3")


def test_nan_among_them_stays_in_its_row(pair):
    a, b = DATA["hostile"](*pair)
    a[70, 3] = NAN
    result = run_plan(get_plan("recompute"), a, b)
    assert result.isnan().any(1).nonzero().tolist() == [[70]]
    assert_within_hosts_bound(result, a, b, "fp16x3")


@pytest.mark.parametrize("slices", [1, 2])
def test_alpha_beta_and_a_bias_in_place_reach_them(pair, slices):
    (a, b), plan = DATA["hostile"](*pair), replace(get_plan("recompute"), slices=slices)
    c = torch.randn(M, N, device=a.device)
    expected = -0.5 * (a.double() @ b.double()) + 2 * c.double()
    assert run(forced(plan, a, b), a, b, Addition(c, -0.5, 2.0), torch.float32, c) is c
    bound = relative_bound(FP16X3, K) * 0.5 * (a.abs().double() @ b.abs().double())
    assert ((c - expected).abs() <= bound + U * (bound + expected.abs())).all()


def test_a_level_recomputes_and_a_named_scheme_keeps_its_bits():
    square = Strided((4096, 4096), (4096, 1))
    problem, card = describe(square, square), Machine("cuda:0", Gpu(TARGETS["sm_90"], 132))
    assert route_problem(problem, LEVELS["highest"], card, "ieee", True).plan.recompute
    assert not route_problem(problem, FP16X3, card).plan.recompute


@pytest.mark.parametrize("unit", [each for each in TRITON_UNITS if FP16X3.format in each.formats])
def test_a_recomputed_block_errs_less_than_one_of_float16_pieces(unit):
    # Blocks join the sum in the same way, and the guard's share is the same, so that holds for any K.
    depth = unit.block_depth(BF16X6)
    assert depth == unit.block_depth(FP16X3)
    assert relative_bound(BF16X6, depth, unit) < relative_bound(FP16X3, depth, unit)


@pytest.fixture
def without_the_product(monkeypatch):
    """Runs a plan with its product kernel left out, into memory that holds ones."""
    launches = Job.launches

    def others(job):
        whole = launches(job)
        return replace(whole, steps=tuple(x for x in whole.steps if x.name != job.plan.product_kernel))

    def run_others(plan, a, b):
        route = forced(plan, a, b)
        with monkeypatch.context() as patch:
            patch.setattr(Job, "launches", others)
            patch.setattr(selfcheck, "is_trusted", lambda _: True)
            return run(route, a, b, Addition(None), torch.float32, a.new_ones(route.shape))

    return run_others


@pytest.mark.parametrize("data", ["hostile", "softmax-sparse"])
def test_where_the_guard_would_trip_all_over_the_product_is_not_needed(pair, without_the_product, data):
    a, b = DATA[data](*pair)
    # An ordinary row, one with a single term and one with Inf are the guard's too.
    a[0], a[1, :-1], a[2, 0] = pair[0][0], 0, INF
    result = without_the_product(get_plan("recompute"), a, b)
    assert_within_hosts_bound(result, a, b, "fp16x3")
    assert_same_bits(result[1], a[1, -1] * b[-1] + 0)
    assert_same_bits(result, run_plan(get_plan("recompute"), a, b))


@pytest.mark.parametrize("data", ["normal", "softmax", "heavy-tails", "one-hot", "zero-rows"])
def test_other_data_is_left_to_the_product(pair, without_the_product, data):
    a, b = DATA[data](*pair)
    a[3] = 0
    assert (without_the_product(get_plan("recompute"), a, b)[3] == 1).all()


def test_one_hopeless_matrix_in_a_batch_leaves_the_others_bits(pair):
    a, b = (torch.stack([x, y, y]) for x, y in zip(DATA["hostile"](*pair), pair, strict=True))
    result = run_plan(get_plan("recompute"), a, b)
    assert_within_hosts_bound(result, a, b, "fp16x3")
    assert_same_bits(result[1], run_plan(get_plan("presplit"), *pair))


def test_the_pieces_of_a_value_add_up_to_it(kernels):
    """Against ones, where a second term keeps the guard from its own exact product."""
    a = torch.zeros(M, K, device=kernels)
    a[:, 0], a[:, 1] = torch.randn(M), 2.0**60
    a[:8, 0] = 2 - 2 * U * torch.tensor([1, 2, 127, 128, 129, 255, 2**15, 2**16 + 1])
    b = torch.zeros(K, N, device=kernels)
    b[0], b[2] = 1, 1
    assert_same_bits(run_plan(get_plan("recompute"), a, b), a[:, :1].expand(M, N).contiguous())
