"""QR by each of its three methods."""

import pytest
import torch
from torch import linalg

import dotwise
from dotwise.numerics.bounds import U
from dotwise.ops.linalg.arguments import Arguments
from dotwise.ops.linalg.call import LinalgCall
from dotwise.ops.linalg.qr import BY_GRAM, BY_PRODUCTS, IN_FLOAT64, QR
from tests.ops.linalg.matrices import MATRICES, embedded, normal, skew
from tests.ops.linalg.support import both
from tests.support import INF, NAN

SHAPES = {BY_PRODUCTS: (301, 260), IN_FLOAT64: (2, 270, 260), BY_GRAM: (1100, 260)}
each_method = pytest.mark.parametrize("shape", SHAPES.values(), ids=["products", "float64", "Gram"])


def assert_factors(a, q, r):
    """Float64 is rounded once. Sums in float32 lose about the root of their length in roundings."""
    is_rounded_once = LinalgCall(Arguments(QR, a, full=q.shape[-1] > a.shape[-1])).route("fp16x3")
    allowed = U * (2 * max(a.shape[-2:]) ** 0.5 if is_rounded_once.plan.method == BY_PRODUCTS else 3)
    residuals, norms = (q.double() @ r.double() - a).norm(dim=-2), a.double().norm(dim=-2)
    assert (residuals <= allowed * norms).all()
    assert skew(q) <= allowed
    assert torch.equal(r, r.triu())


@pytest.mark.parametrize("method", SHAPES)
def test_each_shape_has_its_method(cpu, method):
    assert LinalgCall(Arguments(QR, torch.empty(SHAPES[method]))).route("fp16x3").plan.method == method


@each_method
@pytest.mark.parametrize("name", MATRICES)
def test_q_is_orthogonal_and_each_columns_residual_small_at_any_rank_and_scale(place, taken, shape, name):
    a = MATRICES[name](shape, place)
    assert_factors(a, *both(linalg.qr, a)[0])
    assert taken == [("QR", "fp16x3")]


@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
@pytest.mark.parametrize("shape", [*SHAPES.values(), (258, 391), (2, 1, 257, 300), (2, 2100, 256)], ids=str)
def test_every_mode_has_lapacks_signs_and_pytorchs_strides(place, taken, shape, mode):
    a = normal(shape, place)
    (q, r), theirs = both(linalg.qr, a, mode)
    assert taken
    assert torch.equal(r.diagonal(dim1=-2, dim2=-1).sign(), theirs.R.diagonal(dim1=-2, dim2=-1).sign())
    # R's error is the residual times the condition number, which is under 1000 for these.
    assert (r - linalg.qr(a.double(), mode).R).norm() < 1000 * U * r.norm()
    if mode != "r":
        assert_factors(a, q, r)


@each_method
@pytest.mark.parametrize(
    ("block", "q", "r"),
    [
        ([[0.0, 3], [0, 4]], [[1.0, 0], [0, 1]], [[0.0, 3], [0, 4]]),
        ([[0.0, 1], [2, 0]], [[0.0, -1], [-1, 0]], [[-2.0, 0], [0, -1]]),
        ([[3e30], [4e30]], [[-0.6], [-0.8]], [[-5e30]]),
        ([[3e-30], [4e-30]], [[-0.6], [-0.8]], [[-5e-30]]),
    ],
)
def test_small_examples_keep_lapacks_factors(place, shape, block, q, r):
    for found, right in zip(both(linalg.qr, embedded(block, shape, place))[0], (q, r), strict=True):
        corner = found[..., : len(right), : len(right[0])]
        torch.testing.assert_close(corner, corner.new_tensor(right).expand_as(corner), rtol=4 * U, atol=0)


@each_method
def test_the_identity_is_its_own_factors(place, shape):
    a = torch.eye(*shape[-2:], device=place).expand(shape)
    q, r = both(linalg.qr, a)[0]
    assert torch.equal(q, a)
    assert torch.equal(r, a[..., : shape[-1], :])


@each_method
@pytest.mark.parametrize("value", [NAN, INF])
def test_inf_and_nan_spoil_what_they_spoil_in_lapack(place, shape, value):
    a = normal(shape, place)
    a.view(-1, *shape[-2:])[0, -1, 150] = value
    ours, theirs = both(linalg.qr, a)[0], linalg.qr(a.cpu())
    assert not any((~x.isfinite().cpu() & y.isfinite()).any() for x, y in zip(ours, theirs, strict=True))
    assert ours.Q.view(-1, *shape[-2:])[0, :, 150:].isnan().all()
    assert ours.R.view(-1, 260, 260)[0, 150, 150:].isnan().all()


def test_orthogonal_initialisation_follows(place, taken):
    with dotwise.enabled("fp16x3"):
        weight = torch.nn.init.orthogonal_(torch.empty(256, 1100, device=place))
    assert (len(taken), bool(skew(weight.T) < 3 * U)) == (1, True)


@pytest.mark.parametrize("name", ["normal", "ones", "Kahan's", "graded columns", "zero columns"])
def test_the_panel_kernel_gives_a_factorisation(kernels, monkeypatch, name):
    monkeypatch.setattr("dotwise.ops.linalg.rules.SCHEME_ROWS", 0)
    a = MATRICES[name]((2, 40, 21), kernels)
    assert_factors(a, *both(linalg.qr, a)[0])
