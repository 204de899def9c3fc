"""Every operator and option, against LAPACK's bound, with PyTorch's strides."""

import itertools

import pytest
import torch
from torch import linalg

import dotwise
from tests.ops.linalg.support import (
    N,
    assert_product,
    both,
    definite,
    general,
    powers,
    residual,
    spoiled,
    triangle,
    unpacked,
)
from tests.support import LAYOUTS, assert_same_bits, setting

FLAGS = [False, True]


@pytest.mark.parametrize("upper", FLAGS)
@pytest.mark.parametrize(("n", "condition"), [(256, 10), (N, 1e6), (641, 1e3)])
def test_cholesky_reads_one_triangle_and_clears_the_other(place, taken, n, condition, upper):
    a = definite(place, n, condition)
    (x, info), _ = both(linalg.cholesky_ex, spoiled(a, upper), upper=upper)
    lower = x.mT if upper else x
    assert (info.item(), taken, lower.triu(1).any()) == (0, [("Cholesky", "fp16x3")], False)
    assert_product(a, lower, lower.mT)


@pytest.mark.parametrize(("upper", "left", "unit"), list(itertools.product(FLAGS, repeat=3)))
def test_a_triangular_solve_on_each_side(place, taken, upper, left, unit):
    t, b = triangle(place, upper=upper), torch.randn((N, 72) if left else (72, N), device=place)
    x, _ = both(
        linalg.solve_triangular, spoiled(t, upper, unit), b, upper=upper, left=left, unitriangular=unit
    )
    t = t.fill_diagonal_(1) if unit else t
    assert taken
    assert_product(b, *((t, x) if left else (x, t)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("columns", [1, 131])
def test_operands_may_have_any_strides_and_stay_as_they_were(place, layout, columns):
    t, b = triangle(place, 257), torch.randn(257, columns, device=place)
    given = [LAYOUTS[layout](x.clone()) for x in (t, b)]
    assert_product(b, t, both(linalg.solve_triangular, *given, upper=False)[0])
    assert all(map(torch.equal, given, (t, b)))


@pytest.mark.parametrize("upper", FLAGS)
@pytest.mark.parametrize("condition", [10, 1e6])
def test_a_solve_and_the_inverse_from_a_cholesky_factor(place, taken, upper, condition):
    lower, b = linalg.cholesky(definite(place, N, condition)), torch.randn(N, 72, device=place)
    factor = spoiled(lower.mT if upper else lower, upper)
    assert_product(b, lower, lower.mT, both(torch.cholesky_solve, b, factor, upper)[0])
    ours, theirs = both(torch.cholesky_inverse, factor, upper)
    assert torch.equal(ours, ours.mT)
    identity = torch.eye(N, device=place)
    # Both are a few roundings of the inverse itself, and differ by chance.
    assert residual(identity, lower, lower.mT, ours) <= 2 * residual(identity, lower, lower.mT, theirs)
    assert [kind for kind, _ in taken] == ["Cholesky solve", "Cholesky inverse"]


@pytest.mark.parametrize("shape", [(N, N), (641, 257), (257, 641), (256, 260)])
def test_lu_has_partial_pivoting(place, taken, shape):
    a = torch.randn(shape, device=place)
    (lu, pivots, info), theirs = both(linalg.lu_factor_ex, a)
    assert (info.item(), taken) == (0, [("LU", "fp16x3")])
    assert_product(a, *unpacked(lu, pivots))
    # A multiplier is a quotient, or a product with a rounded reciprocal.
    assert lu.tril(-1).abs().max() <= 1 + 2.0**-23
    assert torch.equal(pivots[:32], theirs[1][:32])


def test_where_no_pivot_is_a_close_call_all_are_pytorchs(place):
    a = (torch.randn(N, N, device=place) + 100 * torch.eye(N, device=place))[torch.randperm(N)]
    ours, theirs = both(linalg.lu_factor, a)
    assert torch.equal(ours[1], theirs[1])


@pytest.mark.parametrize(("left", "adjoint"), list(itertools.product(FLAGS, repeat=2)))
def test_an_lu_solve_on_each_side(place, taken, left, adjoint):
    factors, b = linalg.lu_factor(general(place)), torch.randn((N, 72) if left else (72, N), device=place)
    x, _ = both(linalg.lu_solve, *factors, b, left=left, adjoint=adjoint)
    first, second = unpacked(*factors)
    matrix = (second.mT, first.mT) if adjoint else (first, second)
    assert taken
    assert_product(b, *((*matrix, x) if left else (x, *matrix)))


def test_more_pivots_than_one_launch_takes(place):
    factors, b = linalg.lu_factor(general(place, 1100)), torch.randn(1100, 8, device=place)
    first, second = unpacked(*factors)
    assert_product(b, first, second, both(linalg.lu_solve, *factors, b)[0])
    assert_product(b, second.mT, first.mT, both(linalg.lu_solve, *factors, b, adjoint=True)[0])


@pytest.mark.parametrize("condition", [10, 1e6])
def test_solve_and_inv_are_a_factorisation_and_a_solve(place, taken, condition):
    a, b = general(place, N, condition), torch.randn(N, device=place)
    x, inverse = both(linalg.solve, a, b)[0], both(linalg.inv, a)[0]
    assert [kind for kind, _ in taken] == ["LU", "LU solve"] * 2
    with dotwise.enabled("fp16x3"):
        first, second = (each.abs() for each in unpacked(*linalg.lu_factor(a)))
    # One bound for the factorisation and one for each sweep.
    for found, expected in ((x, b), (inverse, torch.eye(N, device=place))):
        allowed = 3 * (N + 1) * 2.0**-24 * first @ (second @ found.double().abs())
        assert ((a.double() @ found.double() - expected).abs() <= allowed).all()


def test_batches_broadcast(place, taken):
    a = torch.stack([definite(place, 260) for _ in range(2)])[:, None]
    lower, b = both(linalg.cholesky, a)[0], torch.randn(3, 260, 8, device=place)
    assert_product(a, lower, lower.mT)
    assert_product(b, lower, both(linalg.solve_triangular, lower, b, upper=False)[0])
    assert_product(b, lower[0, 0], lower[0, 0].mT, both(torch.cholesky_solve, b, lower[0, 0])[0])
    a = torch.randn(2, 1, 260, 260, device=place)
    factors = both(linalg.lu_factor, a)[0]
    assert_product(a, *unpacked(*factors))
    assert_product(b, *unpacked(*factors), both(linalg.lu_solve, *factors, b)[0])
    inverse = both(torch.cholesky_inverse, lower)[0]
    with dotwise.enabled("fp16x3"):
        assert_same_bits(inverse[1, 0], torch.cholesky_inverse(lower[1, 0]))
    assert len(taken) == 7


@pytest.mark.parametrize("span", [12, 28])
def test_badly_scaled_matrices_keep_the_bound_in_every_element(place, span):
    rows, columns = powers(N, span, place)[:, None], powers(N, span, place)
    a = definite(place) * rows * rows.mT
    lower = both(linalg.cholesky, a)[0]
    assert_product(a, lower, lower.mT)
    a = general(place) * rows * columns
    assert_product(a, *unpacked(*both(linalg.lu_factor, a)[0]))
    t, b = triangle(place) * rows * columns, torch.randn(N, 72, device=place) * rows
    assert_product(b, t, both(linalg.solve_triangular, t, b, upper=False)[0])


def test_a_kernel_matrix_that_decays_to_nothing(place):
    points = torch.rand(N, 2, device=place) * 12
    a = torch.cdist(points, points).square().neg().exp() + 0.01 * torch.eye(N, device=place)
    a = a.tril() + a.tril(-1).mT
    lower = both(linalg.cholesky, a)[0]
    assert_product(a, lower, lower.mT)


def test_a_triangle_whose_blocks_could_not_be_inverted(place):
    """The inverse of each block of 32 rows has elements of 10^31, and the solution is tame."""
    t = torch.eye(N, device=place) - 10 * torch.ones(N - 1, device=place).diag(-1)
    x = torch.randint(-3, 4, (N, 72), device=place).float()
    assert torch.equal(both(linalg.solve_triangular, t, t @ x, upper=False)[0], x)


def test_no_flag_coarsens_it_and_one_piece_must_be_named(place):
    a = definite(place)
    with setting("medium"):
        lower, coarse = (both(linalg.cholesky, a, scheme=each)[0] for each in ("fp16x3", "fp16x1"))
    assert_product(a, lower, lower.mT)
    assert 30 * residual(a, lower, lower.mT) < residual(a, coarse, coarse.mT) < 2.0**-10 * a.norm()


def multiplied_out(factors):
    """Singular vectors have any sign, so they are compared by their products."""
    u, s, vh = factors
    return s, u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :], u.mT @ u, vh @ vh.mT


OPINFOS = ["cholesky_solve", "cholesky_inverse"] + [
    f"linalg.{name}"
    for name in ("cholesky_ex", "solve_triangular", "lu_factor_ex", "lu_solve", "solve", "inv")
]
OPINFOS += [f"linalg.{name}" for name in ("qr", "svd", "svdvals", "lstsq", "pinv", "matrix_rank")]


@pytest.mark.parametrize("name", OPINFOS)
def test_pytorchs_own_samples(cpu, taken, monkeypatch, name):
    """They have up to ten rows, so the blocks are made to have two."""
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    monkeypatch.setattr("dotwise.ops.linalg.plan.LEAST_BLOCK", 2)
    monkeypatch.setattr("dotwise.ops.linalg.qr.LEAF", 2)
    monkeypatch.setattr("dotwise.ops.linalg.rules.SCHEME_ROWS", 3)
    info = next(each for each in op_db if each.name == name)
    for sample in info.sample_inputs("cpu", torch.float32):
        tensors = (sample.input, *sample.args)
        wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in tensors]
        found = (*both(info.op, *tensors, **sample.kwargs), info.op(*wide, **sample.kwargs))
        found = map(multiplied_out, found) if name == "linalg.svd" else found
        for ours, theirs, exact in zip(*([x] if torch.is_tensor(x) else x for x in found), strict=True):
            if not ours.is_floating_point():
                assert torch.equal(ours, theirs)
            elif ours.numel():
                # PyTorch's own error shows the conditioning, and two pieces hold a value to 2^-22.
                allowed = 10 * ((theirs - exact).norm() + 2.0**-22 * exact.norm())
                assert (ours - exact).norm() <= allowed, sample.summary()
    dotwise.runtime.fallback.forget_routes()
    assert taken
