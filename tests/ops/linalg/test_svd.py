"""The SVD, and the functions that are built on it."""

import pytest
import torch
from torch import linalg

import dotwise
from dotwise.numerics.bounds import U
from tests.ops.linalg.matrices import MATRICES, embedded, normal, of_low_rank, skew
from tests.ops.linalg.support import both
from tests.support import INF, NAN


def assert_decomposed(a, u, s, vh):
    """Each of the three factors is rounded once."""
    order, exact = s.shape[-1], linalg.svdvals(a.double().cpu()).to(a.device)
    product = u[..., :order].double() * s[..., None, :] @ vh[..., :order, :].double()
    assert (linalg.matrix_norm(product - a) <= 3 * U * linalg.matrix_norm(a.double())).all()
    assert max(skew(u), skew(vh.mT)) <= 3 * U
    assert ((s - exact).abs() <= 2 * U * exact + 2.0**-44 * exact[..., :1]).all()
    assert (s[..., 1:] <= s[..., :-1]).all()


def ours(function, *arguments, **options):
    with dotwise.enabled("fp16x3"):
        return function(*arguments, **options)


@pytest.mark.parametrize("shape", [(256, 256), (700, 260), (258, 300)], ids=str)
@pytest.mark.parametrize("name", MATRICES)
def test_the_factors_are_orthogonal_and_the_residual_small_at_any_rank_and_scale(place, taken, shape, name):
    a = MATRICES[name](shape, place)
    assert_decomposed(a, *ours(linalg.svd, a, full_matrices=False))
    assert taken == [("SVD", "fp16x3")]


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shape", [(300, 256), (256, 300)], ids=str)
def test_a_batch_of_different_ranks_has_pytorchs_shapes_and_strides(place, taken, shape, full):
    a = torch.stack([MATRICES[each](shape, place) for each in ("normal", "zeros", "rank 25", "ones")])
    found = both(linalg.svd, a := a.unflatten(0, (2, 2)), full)[0]
    assert_decomposed(a, *found)
    assert torch.equal(both(linalg.svdvals, a)[0], found.S)
    assert len(taken) == 2


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_singular_values_keep_their_scale(place, scale):
    a = embedded([[2 * scale, scale], [scale, 2 * scale]], (256, 256), place)
    assert ours(linalg.svdvals, a)[:2].tolist() == pytest.approx([3 * scale, scale], rel=3 * U, abs=0)


@pytest.mark.parametrize("least", [1e-10, 1e-20])
def test_a_tiny_singular_value_of_a_diagonal_matrix_is_kept(place, least):
    a = torch.eye(256, device=place)
    a[100, 100] = least
    assert ours(linalg.svdvals, a)[-1] == a[100, 100]


@pytest.mark.parametrize("least", [-7, -12, -18])
def test_the_tiny_singular_values_of_a_graded_matrix_are_no_worse_than_pytorchs(place, least):
    exact = torch.logspace(0, least, 256, dtype=torch.float64, device=place)
    a = (linalg.qr(normal((400, 256), place).double())[0] * exact[torch.randperm(256)]).float()
    errors = [(each / exact - 1).abs().max() for each in both(linalg.svdvals, a)]
    assert errors[0] <= max(errors[1], 3 * U)


@pytest.mark.parametrize("value", [NAN, INF])
def test_inf_and_nan_get_pytorchs_error_or_result(place, taken, value):
    def outcome():
        try:
            return linalg.svdvals(a).nan_to_num(-1).tolist()
        except linalg.LinAlgError as error:
            return str(error)

    a = torch.eye(256, device=place)
    a[0, 0] = value
    assert (ours(outcome), taken) == (outcome(), [])


def test_empty_matrices_and_named_drivers_stay_pytorchs(place, taken):
    assert both(linalg.svd, torch.empty(0, 500, device=place))[0].Vh.shape == (500, 500)
    if place.type == "cuda":
        both(linalg.svd, normal((256, 256), place), driver="gesvd")
    assert not taken


def test_the_functions_that_are_built_on_it_follow(place, taken):
    a = of_low_rank((1100, 300), place)
    assert ours(linalg.matrix_rank, a) == 25
    inverse, exact = ours(linalg.pinv, a), linalg.pinv(a.double(), rtol=1e-4)
    # The part that is kept has a condition number of about 2.
    assert (inverse - exact).norm() < 16 * U * exact.norm()
    assert taken == [("SVD", "fp16x3")] * 2
    for function in (torch.svd_lowrank, torch.pca_lowrank):
        taken.clear()
        u, _, v = ours(function, a, q=256)
        assert ({kind for kind, _ in taken}, bool(max(skew(u), skew(v)) < 16 * U)) == ({"QR", "SVD"}, True)
