"""Least squares."""

import pytest
import torch
from torch import linalg

import dotwise
from dotwise.numerics.bounds import U
from dotwise.ops.linalg.lstsq import LeastSquares
from tests.ops.linalg.matrices import MATRICES, normal
from tests.ops.linalg.support import both
from tests.support import INF, NAN

TALL = (700, 256)


def misfit(a, b, x):
    return (a.double() @ x.double() - b).norm().nan_to_num(INF)


def outcome(a, b, **options):
    try:
        return linalg.lstsq(a, b, **options).solution
    except RuntimeError:
        return torch.full((a.shape[1], b.shape[1]), NAN, device=a.device)


@pytest.mark.parametrize("driver", [None, "gels", "gelsd"])
@pytest.mark.parametrize("sides", [(), (3,)])
@pytest.mark.parametrize("shape", [TALL, (256, 700), (2, 400, 260)], ids=str)
def test_every_result_is_float64s_rounded_once(place, taken, shape, sides, driver):
    if driver == "gelsd" and place.type == "cuda":
        pytest.skip("a GPU has no such driver")
    a, b = normal(shape, place), normal((*shape[:-1], *sides), place)
    exact = linalg.lstsq(a.double(), b.double(), driver=driver)
    for found, right in zip(both(linalg.lstsq, a, b, driver=driver)[0], exact, strict=True):
        assert (found - right).double().norm() <= U * right.double().norm()
    assert taken == [("least squares", "fp16x3")]


@pytest.mark.parametrize("name", ["condition 1e5", "1e30", "1e-30", "graded columns"])
def test_a_solution_at_full_rank_errs_less_than_pytorchs(place, taken, name):
    a, b = MATRICES[name](TALL, place), normal((700, 3), place)
    norms = a.double().norm(dim=0)
    exact = linalg.lstsq(a / norms, b.double(), driver="gels").solution
    theirs = outcome(a, b, driver="gels")
    with dotwise.enabled("fp16x3"):
        ours = outcome(a, b, driver="gels")
    errors = [(x * norms[:, None] - exact).norm().nan_to_num(INF) for x in (ours, theirs)]
    assert taken
    assert errors[0] <= min(errors[1], 1e5**2 * 2.0**-53 * 8 * exact.norm())


@pytest.mark.parametrize("name", ["rank 25", "ones", "zero columns", "repeated columns", "condition 1e12"])
def test_without_full_rank_the_fit_is_as_close_as_that_of_the_pseudo_inverse(place, taken, name):
    a, b = MATRICES[name](TALL, place), normal((700, 3), place)
    with dotwise.enabled("fp16x3"):
        x = outcome(a, b, driver="gels")
    assert taken
    assert misfit(a, b, x) <= (1 + 2**-8) * misfit(a, b, linalg.pinv(a.double(), rtol=2.0**-18) @ b.double())


def test_a_rank_revealing_driver_and_a_wide_matrix_stay_pytorchs_without_full_rank(cpu, taken):
    a = MATRICES["rank 25"](TALL, cpu)
    assert both(linalg.lstsq, a, a[:, :2], driver="gelsd")[0].rank == 25
    both(linalg.lstsq, a.T, a.T[:, :2], driver="gels")
    assert not taken


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("spoiled", [0, 1])
def test_inf_and_nan_are_left_to_pytorch(place, taken, value, spoiled):
    operands = normal(TALL, place), normal((700, 3), place)
    operands[spoiled][5, 1] = value
    torch.testing.assert_close(*both(outcome, *operands, driver="gels"), equal_nan=True)
    assert not taken


def test_the_check_passes_a_solution_that_must_overflow_and_fails_one_that_must_not(cpu, monkeypatch):
    def check(scale):
        a, b = normal(TALL, cpu), normal((700, 2), cpu) * torch.tensor([1, scale])
        with dotwise.report("fp16x3", check=True) as found:
            assert linalg.lstsq(a / scale**0.5, b, driver="gels").solution[:, 1].isinf().any()
        return found.check

    assert check(1e30) == "passed"
    compute = LeastSquares.compute

    def spoiled(kind, steps, problem, results, given):
        is_done = compute(kind, steps, problem, results, given)
        results[0][..., 0, 1] = INF
        return is_done

    monkeypatch.setattr(LeastSquares, "compute", spoiled)
    assert check(1) == "failed"
