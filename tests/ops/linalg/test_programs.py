"""Factorisations among the rest of PyTorch, and in the report."""

import json

import pytest
import torch
from torch import linalg, nn

import dotwise
from dotwise.cli import main
from dotwise.numerics.judge import normwise
from dotwise.ops.linalg.arguments import Arguments
from dotwise.ops.linalg.call import LinalgCall
from dotwise.ops.linalg.cholesky import CHOLESKY, CHOLESKY_INVERSE
from dotwise.ops.linalg.lstsq import LEAST_SQUARES
from dotwise.ops.linalg.lu import LU
from dotwise.ops.linalg.qr import QR
from dotwise.ops.linalg.solves import CHOLESKY_SOLVE, LU_SOLVE, TRIANGULAR
from dotwise.ops.linalg.svd import SVD
from tests.ops.linalg.matrices import MATRICES
from tests.ops.linalg.support import N, definite, general, triangle
from tests.support import assert_same_bits

WITH_OUT = {
    "cholesky": linalg.cholesky,
    "cholesky_ex": linalg.cholesky_ex,
    "lu_factor_ex": linalg.lu_factor_ex,
    "solve_triangular": lambda a, **out: linalg.solve_triangular(a, a, upper=True, **out),
    "cholesky_solve": lambda a, **out: torch.cholesky_solve(a, a, **out),
    "cholesky_inverse": torch.cholesky_inverse,
    "lu_solve": lambda a, **out: linalg.lu_solve(a, torch.full_like(a[0], len(a)).int(), a, **out),
    "inv": linalg.inv,
    "qr": linalg.qr,
    "svd": linalg.svd,
    "svdvals": linalg.svdvals,
    "lstsq": lambda a, **out: linalg.lstsq(a, a, driver="gels", **out),
}


@pytest.mark.parametrize("name", WITH_OUT)
def test_out_may_be_empty_have_any_strides_or_be_an_argument(place, taken, name):
    a, function = definite(place, 256, 10), WITH_OUT[name]

    def into(make, x=a):
        outs = tuple(map(make, expected))
        function(x, out=outs if len(outs) > 1 else outs[0])
        return outs

    with dotwise.enabled("fp16x3"):
        expected, count = function(a), len(taken)
        expected = [expected] if torch.is_tensor(expected) else expected
        found = [
            into(x) for x in (torch.empty_like, lambda x: x.new_empty(x.shape), lambda x: x.new_empty(0))
        ]
        if name not in ("inv", "qr", "svd", "svdvals", "lstsq"):
            own = a.mT.contiguous().mT
            found.append(into(lambda x: own if x.ndim == 2 else torch.empty_like(x), own))
    assert len(taken) == count * (1 + len(found)) > 0
    assert all(all(map(torch.equal, each, expected)) for each in found)
    assert found[2][0].stride() == into(lambda x: x.new_empty(0))[0].stride()


def likelihood(a, b):
    lower = linalg.cholesky(a)
    whitened = linalg.solve_triangular(lower, b, upper=False)
    return lower.diagonal().log().sum() + (whitened * torch.cholesky_solve(b, lower)).sum()


FUNCTIONS = {
    "likelihood": likelihood,
    "inverses": lambda a, b: ((torch.cholesky_inverse(a.tril()) + linalg.inv(a)) @ b).square().sum(),
    "solve": lambda a, b: linalg.solve(a, b).square().sum() + linalg.slogdet(a)[1],
    "qr": lambda a, b: sum((x @ b).sin().sum() for x in linalg.qr(a)),
    "lstsq": lambda a, b: linalg.lstsq(a, b).solution.square().sum(),
    "svd": lambda a, b: linalg.svdvals(a + b @ b.T / 256).log().sum(),
}


def step(function, a, b):
    leaves = [x.detach().requires_grad_() for x in (a, b)]
    return torch.autograd.grad(function(*leaves), leaves)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_routed_and_right(place, taken, name):
    a, b = definite(place, 256, 10), torch.randn(256, 8, device=place)
    with dotwise.enabled("fp16x3"):
        FUNCTIONS[name](a, b)
        forward, found = len(taken), step(FUNCTIONS[name], a, b)
    # The gradients of an inverse and of singular values are made of products alone.
    assert forward
    assert (len(taken) > 2 * forward) == (name not in ("inverses", "svd"))
    # The condition number, times a few roundings.
    assert normwise(found, step(FUNCTIONS[name], a.double(), b.double())) < 10 * 8 * 2.0**-24


@pytest.mark.parametrize("how", ["compiled", "vmap", "assigned"])
def test_wrappers_reach_the_drop_in(cpu, taken, how):
    class Solver(nn.Module):
        def forward(self, a):
            return linalg.cholesky(a)

    a, model = definite(cpu, 256)[None], Solver()
    with dotwise.enabled("fp16x1"):
        expected = model(a)
    wrapped = {"compiled": torch.compile(model, backend="aot_eager"), "vmap": torch.vmap(model)}.get(
        how, model
    )
    with dotwise.assign(model, {"": "fp16x1"}) if how == "assigned" else dotwise.enabled("fp16x1"):
        assert_same_bits(wrapped(a), expected)
    assert len(taken) == 2


def test_a_precision_inside_a_compiled_function_leaves_them_to_pytorch(cpu):
    a = definite(cpu, 256)
    inner = dotwise.enabled("fp16x1")(lambda x: linalg.cholesky_ex(x)[0])
    assert_same_bits(
        torch.compile(inner, backend="aot_eager", fullgraph=True, dynamic=True)(a), linalg.cholesky(a)
    )


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_the_report_lists_and_checks_each_once(cpu, reporting, target):
    a, b = definite(cpu, 256), torch.randn(256, 8)
    with reporting("fp16x3", check=True, target=target) as report:
        lower = linalg.cholesky(a)
        linalg.solve_triangular(lower, b.T, upper=False, left=False)
        torch.cholesky_solve(b, lower)
        torch.cholesky_inverse(lower)
        linalg.solve(a, b)
        torch.cholesky_inverse(lower[:4, :4])
    rows = {kind.shape: (kind.route, tally.calls, tally.checked) for kind, tally in report().rows.items()}
    routed = [
        "Cholesky 256x256",
        "triangular solve 8x256",
        "Cholesky solve 256x8",
        "Cholesky inverse 256x256",
    ]
    expected = dict.fromkeys([*routed, "LU 256x256", "LU solve 256x8"], ("fp16x3", 1, 1))
    assert rows == expected | {"Cholesky inverse 4x4": ("PyTorch", 1, 0)}
    assert 0 < report().whole.share < 1


def test_a_prediction_sees_into_inv_and_solve_on_meta_tensors(reporting):
    a = torch.empty(16384, 16384, device="meta")
    with reporting(target="sm_90") as report:
        linalg.inv_ex(a)
        linalg.solve_ex(a, a[0])
        assert linalg.det(a).shape == ()
    rows = report().grouped(lambda kind: (kind.shape, kind.route))
    assert {shape: (route, tally.calls) for (shape, route), tally in rows.items()} == {
        "LU 16384x16384": ("fp16x3", 3),
        "LU solve 16384x16384": ("fp16x3", 1),
        "LU solve 16384x1": ("PyTorch", 1),
    }


def calls():
    lower, b = triangle("cpu"), torch.randn(2, N, 8)
    lu, pivots = linalg.lu_factor((lower + triangle("cpu", upper=True))[torch.randperm(N)])
    return [
        Arguments(CHOLESKY, definite("cpu"), upper=True),
        Arguments(LU, torch.randn(2, N, 260)),
        Arguments(LU, torch.randn(260, N)),
        Arguments(TRIANGULAR, lower, b.mT, unit=True, left=False),
        Arguments(CHOLESKY_SOLVE, lower.mT, b, upper=True),
        Arguments(LU_SOLVE, lu, b, pivots, adjoint=True),
        Arguments(LU_SOLVE, lu, b.mT, pivots, left=False, adjoint=True),
        Arguments(CHOLESKY_INVERSE, lower),
        Arguments(QR, torch.randn(2, N, 260)),
        Arguments(QR, torch.randn(260, N), vectors=False, method="r"),
        Arguments(SVD, torch.randn(2, 260, N), full=True),
        Arguments(SVD, torch.randn(N, 260), vectors=False),
        Arguments(LEAST_SQUARES, torch.randn(2, N, 260), b),
        Arguments(LEAST_SQUARES, torch.randn(260, N), b[0, :260, :1], is_vector=True),
    ]


@pytest.mark.parametrize("number", range(8))
def test_the_judge_passes_pytorchs_result_and_fails_one_that_is_a_thousandth_off(cpu, number):
    call = LinalgCall(calls()[number])
    judge, result, bound = call.judge(quick=True), call.run_pytorch(), call.bound(call.route("fp16x3"))
    assert judge.errors(result, bound).share < 1
    (result if torch.is_tensor(result) else result[0]).mul_(1.001)
    assert judge.errors(result, bound).share > 1


@pytest.mark.parametrize("number", range(8, 14))
def test_the_judge_of_a_decomposition_fails_any_factor_that_is_a_thousandth_off(cpu, number):
    call = LinalgCall(calls()[number])
    judge, bound = call.judge(quick=True), call.bound(route := call.route("fp16x3"))
    results = call.run(route)
    assert judge.errors(results, bound).share < 1
    for x in filter(torch.numel, results[: 1 if call.given.kind is LEAST_SQUARES else None]):
        assert judge.errors([1.001 * x if y is x else y for y in results], bound).share > 1


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.parametrize("name", MATRICES)
def test_the_report_holds_decompositions_to_their_bounds(cpu, reporting, name, target):
    a = MATRICES[name]((1100, 256), cpu)
    with reporting("fp16x3", check=True, target=target) as report:
        linalg.qr(a), linalg.qr(a[:256]), linalg.svd(a, False)
        # LAPACK raises for these, so the check would have no baseline.
        if is_solved := name not in ("zero columns", "zero rows", "zeros", "ones"):
            linalg.lstsq(a, a[:, :4], driver="gels")
    rows = {kind.shape: (kind.route, x.calls, x.checked) for kind, x in report().rows.items() if x.calls}
    shapes = ["QR 1100x256", "QR 256x256", "SVD 1100x256", *["least squares 1100x256"] * is_solved]
    assert rows == dict.fromkeys(shapes, ("fp16x3", 1, 1))
    assert report().whole.share < 1


def test_the_judge_skips_a_matrix_that_is_not_definite(cpu):
    call = LinalgCall(Arguments(CHOLESKY, -definite(cpu)))
    assert call.judge(quick=True).errors(call.run_pytorch(), 1) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sizes take minutes")
@pytest.mark.parametrize(("suite", "count"), [("linalg", 7), ("decompositions", 6)])
def test_the_benchmark_runs_every_operator(cpu, capsys, monkeypatch, suite, count):
    monkeypatch.setattr("dotwise.tools.bench.clock.BURST", 1e-4)
    with pytest.raises(SystemExit):
        main(["bench", "--suite", suite, "--format", "json"])
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert len(cases) == count
    for theirs, _, ours in (case["figures"] for case in cases):
        assert 0 < ours["error"] < 2 * theirs["error"]


@pytest.mark.parametrize("make", [definite, general])
def test_the_benchmarks_matrices_have_the_condition_number_that_they_claim(make):
    assert linalg.cond(make("cpu", 256, 1e3).double()) == pytest.approx(1e3, rel=0.01)
