"""What a level takes on each card, and what becomes of a call when a kernel or the memory fails."""

from dataclasses import replace

import pytest
import torch

from dotwise.hardware import TARGETS, Gpu, devices, find_target
from dotwise.numerics.schemes import FP16X3
from dotwise.ops import policy
from dotwise.ops.base import follow_route
from dotwise.ops.linalg import aten, route, rules
from dotwise.ops.linalg.arguments import Arguments
from dotwise.ops.linalg.call import LinalgCall
from dotwise.ops.linalg.cholesky import CHOLESKY, CHOLESKY_INVERSE
from dotwise.ops.linalg.lstsq import LEAST_SQUARES
from dotwise.ops.linalg.lu import LU
from dotwise.ops.linalg.plan import LEAST_BLOCK, SUBSTITUTE_KERNEL
from dotwise.ops.linalg.problem import Problem
from dotwise.ops.linalg.qr import QR
from dotwise.ops.linalg.solves import CHOLESKY_SOLVE, LU_SOLVE, TRIANGULAR
from dotwise.ops.linalg.svd import SVD
from dotwise.runtime import fallback
from dotwise.runtime.machine import Machine
from tests.ops.linalg.support import BLOCKED, assert_product, triangle

H100 = devices.usual_card("sm_90")


def route_of(kind, n, columns=None, matrices=1, precision=None, card=H100):
    problem = Problem(kind, matrices, n, columns or n)
    return route.find_route(route.Request(problem, torch.device("cuda"), precision, card=card))


@pytest.mark.parametrize("precision", [None, "highest", "high", "medium"])
@pytest.mark.parametrize("kind", BLOCKED)
def test_every_level_gives_a_large_matrix_three_products(kind, precision):
    found = route_of(kind, 8192, precision=precision)
    assert (found.precision.name, found.scheme) == ("highest", FP16X3)


@pytest.mark.parametrize(("triton", "recomputes"), [((3, 7), False), ((3, 8), True)])
def test_updates_recompute_tiles_only_where_that_fits_the_card(monkeypatch, triton, recomputes):
    monkeypatch.setattr("dotwise.hardware.toolchain.table_version", lambda: triton)
    fallback.forget_routes()
    plan = route_of(CHOLESKY, 32768, card=devices.usual_card("sm_100")).plan
    fallback.forget_routes()
    assert {bool(each.recompute) for each in plan.products} == {recomputes}


@pytest.mark.parametrize(
    ("name", "taken"), [("sm_80", True), ("sm_100", True), ("sm_89", False), ("sm_103", False)]
)
def test_a_calibrated_card_also_needs_fast_float64(name, taken):
    card = Gpu(replace(find_target(name), rates=H100.rates), H100.sms)
    assert bool(route_of(CHOLESKY, 16384, card=card).plan) == taken


@pytest.mark.parametrize(
    ("call", "why"),
    [
        ((CHOLESKY, 512, None, 4096), "too small"),
        ((CHOLESKY, 4096), "estimated"),
        ((LU, 4096), "estimated"),
        ((CHOLESKY_SOLVE, 16384, 1), "too few right-hand sides"),
        ((TRIANGULAR, 32768, 100), "bound by memory"),
    ],
)
def test_small_sizes_and_few_right_hand_sides_stay_pytorchs(call, why):
    found = route_of(*call)
    assert (found.engine, why in found.reason) == ("torch", True)


def test_everything_stays_pytorchs_on_a_card_without_rates():
    assert "does not say that splitting pays" in route_of(LU, 32768, card=Gpu(TARGETS["sm_120"], 170)).reason


OPERATORS = {
    CHOLESKY: ("linalg_cholesky_ex", "a"),
    LU: ("linalg_lu_factor_ex", "a"),
    TRIANGULAR: ("linalg_solve_triangular", "ab"),
    CHOLESKY_SOLVE: ("cholesky_solve", "ba"),
    LU_SOLVE: ("linalg_lu_solve", "apb"),
    CHOLESKY_INVERSE: ("cholesky_inverse", "a"),
}
"""Each kind's operator, and the order in which it takes the matrix, the pivots and the right-hand sides."""


@pytest.mark.parametrize("kind", BLOCKED)
def test_the_hooks_quick_test_turns_small_calls_away_and_none_that_a_level_would_take(kind):
    (name, order), outcomes = OPERATORS[kind], set()
    for n in (64, 1024, 1448, 1449, 2048, 3072, 4096, 6144, 8192, 12288, 16384):
        for columns in (n, 128, 1024, 4095, 4096) if kind.solves else (n,):
            shapes = {"a": (n, n), "p": (n,), "b": (n, columns)}
            small = aten.TAKEN[name].too_small(*(torch.empty(shapes[each], device="meta") for each in order))
            outcomes.add((small, route_of(kind, n, columns).engine))
    assert outcomes == {(True, "torch"), (False, "torch"), (False, "triton")}


@pytest.mark.parametrize("kind", BLOCKED)
@pytest.mark.parametrize("n", [256, 257, 1000, 4097, 12001, 50000])
@pytest.mark.parametrize("matrices", [1, 5])
def test_panels_are_of_one_width_and_cover_the_matrix(kind, n, matrices):
    plan = kind.plan(Problem(kind, matrices, n, n), FP16X3, H100.target)
    *starts, end = plan.edges(n)
    assert (starts, end) == ([plan.panel * each for each in range(len(starts))], n)
    assert (len(starts) > 1, starts[-1] < n, plan.panel % LEAST_BLOCK, plan.leaf % LEAST_BLOCK) == (
        True,
        True,
        0,
        0,
    )


@pytest.fixture
def solving(levels, lenient, monkeypatch):
    """Runs a small solve at a level, as the drop-in would on a GPU."""
    monkeypatch.setattr("dotwise.ops.policy.MARGIN", 0)
    for name in ("kind.MIN_ROWS", "kind.MIN_FLOPS", "rules.MIN_COLUMNS"):
        monkeypatch.setattr(f"dotwise.ops.linalg.{name}", 0)
    t, b = triangle(levels, 256), torch.randn(256, 8, device=levels)
    call = LinalgCall(Arguments(TRIANGULAR, t, b))
    return call, lambda precision: follow_route(call.route(precision), call.run)


def test_a_level_that_runs_out_of_memory_falls_back_with_one_warning(solving, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    call, run = solving
    assert_product(call.given.b, call.given.a, run("highest")[1])
    monkeypatch.setattr("dotwise.ops.linalg.pipeline.Kernels.update", fail)
    with pytest.warns(RuntimeWarning, match="ran out of GPU memory") as warned:
        assert [run("highest")[1] for _ in range(2)] == [None, None]
    assert sum("dotwise" in str(each.message) for each in warned) == 1


def test_a_kernel_that_fails_leaves_a_level_to_pytorch_and_is_an_error_for_a_scheme(solving, monkeypatch):
    def fail(*_):
        raise fallback.KernelError(fallback.Failure(frozenset([SUBSTITUTE_KERNEL]), "could not be built"))

    monkeypatch.setattr("dotwise.ops.linalg.pipeline.Kernels.substitute", fail)
    with pytest.warns(RuntimeWarning, match="dotwise_substitute could not be built"):
        assert solving[1]("highest")[0].engine == "torch"
    with pytest.raises(RuntimeError, match="has no kernel that works"):
        solving[1]("fp16x3")


def test_a_batch_that_pytorch_factorises_side_by_side_is_left_to_it(monkeypatch):
    monkeypatch.setattr("dotwise.ops.linalg.lu.BATCHES_LU", True)
    fallback.forget_routes()
    found = [route_of(LU, 8192, matrices=each).engine for each in (1, 4)]
    fallback.forget_routes()
    assert found == ["triton", "torch"]


def test_lu_stays_pytorchs_where_cusolver_cannot_be_called_for_its_panels():
    problem, machine = Problem(LU, 1, 16384, 16384), Machine("cuda:0", H100)
    found = [
        policy.choose(rules.rules_for(problem, False, each), route.HIGHEST, machine) for each in (False, True)
    ]
    assert [each.engine for each in found] == ["triton", "torch"]


GAINED = {
    QR: [
        (256, 512, 512),
        (32, 512, 512),
        (1024, 64, 64),
        (16, 8192, 128),
        (1, 60000, 256),
        (1, 16384, 16384),
    ],
    SVD: [(1, 256, 256), (1, 4096, 4096), (1, 256, 4096), (16, 512, 512), (256, 64, 64), (8, 200, 96)],
    LEAST_SQUARES: [(1, 10**6, 128), (1, 50000, 256), (1, 8192, 4096), (256, 512, 64), (1, 512, 8192)],
}
LOST = {
    QR: [(2, 512, 512), (1, 1024, 1024), (1, 200000, 32), (1, 8192, 128), (1, 4096, 4096)],
    SVD: [(1, 64, 64), (1000, 32, 32)],
    LEAST_SQUARES: [(1, 10000, 64), (1, 1000, 256), (4096, 32, 16)],
}
"""The matrices, rows and columns at which our decompositions were no faster than PyTorch's on an H200."""


@pytest.mark.parametrize("kind", GAINED)
def test_a_level_takes_the_decompositions_that_gain_and_only_with_fast_float64(kind):
    def is_taken(shape, card=H100):
        request = route.Request(Problem(kind, *shape, sides=4), torch.device("cuda"), None, card=card)
        return bool(route.find_route(request).plan)

    assert [x for x in GAINED[kind] + LOST[kind] if is_taken(x)] == GAINED[kind]
    slow = Gpu(replace(find_target("sm_89"), rates=H100.rates), H100.sms)
    assert not any(is_taken(x, slow) for x in GAINED[kind])
