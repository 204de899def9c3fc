"""`_grouped_mm` under the drop-in."""

from dataclasses import replace

import pytest
import torch

import dotwise
from dotwise.hardware import devices
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.gemm import aten
from dotwise.ops.gemm.grouped import GroupedProduct
from dotwise.ops.gemm.groups import index_groups
from tests.support import (
    DEVICE,
    INF,
    assert_float32,
    assert_same_bits,
    get_plan,
    launched,
    on_gpu,
    run_plan,
    setting,
)

SIZES = (0, 131, 3, 0, 70, 0)
"""Empty groups come first, last and between the others."""


def ends_of(sizes, device=DEVICE):
    return torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def operands(grouped, sizes=SIZES, side=40, k=72):
    total, count = sum(sizes), len(sizes)
    rows, experts = torch.randn(total, k, device=DEVICE), torch.randn(count, side, k, device=DEVICE)
    if grouped == "k":
        return rows.T, torch.randn(total, side, device=DEVICE)
    return (rows, experts.mT) if grouped == "m" else (experts, rows.T)


def run(a, b, ends, name="presplit"):
    """The result by that plan, and its pipeline."""
    call = GroupedProduct(a, b, ends)
    assert call.why_declined() is None
    route = call.route("fp16x3")
    route = replace(route, plan=replace(get_plan(name), swap_ab=route.plan.swap_ab))
    return call.run(route), *route.pipelines.values()


@pytest.fixture
def loops(monkeypatch):
    """The plain products that the drop-in has taken, as it does those of PyTorch's loop."""
    found, run = [], aten.AtenProduct.run
    monkeypatch.setattr(aten.AtenProduct, "run", lambda *given: found.append(given[0].label) or run(*given))
    return found


@pytest.mark.parametrize("name", ["presplit", "small", on_gpu("short"), on_gpu("pointers")])
@pytest.mark.parametrize("grouped", ["m", "n", "k"])
def test_each_group_has_the_bits_of_its_own_product_and_a_short_sum_those_of_float64(kernels, grouped, name):
    (a, b), ends = operands(grouped), ends_of(SIZES)
    result, pipeline = run(a, b, ends, name)
    assert sum("presplit" in each for each in launched(pipeline)) == 1
    for x, y, place in index_groups(grouped, ends.tolist()):
        if a[x].shape[-1] < 64 or not result[place].numel():
            assert_same_bits(result[place], (a[x].double() @ b[y].double()).float())
        elif grouped == "m":
            assert_same_bits(result[place], run_plan(get_plan(name), a[x], b[y]))
        else:
            assert_float32(result[place], a[x], b[y])


@pytest.mark.parametrize("grouped", ["m", "k"])
def test_faint_values_and_inf_spoil_no_group(kernels, grouped):
    (a, b), ends = operands(grouped), ends_of(SIZES)
    rows = a if grouped == "m" else a.T
    rows[130, 0], rows[140, 1] = 2.0**60, INF
    b[(1, 0) if grouped == "m" else 130] = 0
    result = run(a, b, ends)[0]
    for x, y, place in index_groups(grouped, ends.tolist()):
        finite = a[x].isfinite().all(1)
        assert_float32(result[place][finite], a[x][finite], b[y])
        assert result[place][~finite].isinf().all()


@pytest.mark.parametrize("grouped", ["m", "k"])
def test_ends_that_are_out_of_range_stay_inside_the_operands(kernels, grouped):
    a, b = operands(grouped, (8, 8, 8))
    found = run(a, b, torch.tensor([-5, 2**30, 2**31 - 1], dtype=torch.int32, device=DEVICE))[0]
    assert_same_bits(found, run(a, b, ends_of((0, 24, 0)))[0])


@pytest.mark.parametrize("transposed", [False, True])
def test_both_passes_take_no_loop_and_have_pytorchs_strides(kernels, loops, transposed):
    x, experts = operands("m", (70, 0, 66), 64, 64)
    given = [(x.T.contiguous().T if transposed else x).requires_grad_(), experts.requires_grad_()]
    ends, gradient = ends_of((70, 0, 66)), torch.randn(136, 64, device=DEVICE)

    def passes():
        result = torch._grouped_mm(*given, ends)
        return result, *torch.autograd.grad(result, given, gradient)

    with dotwise.enabled("fp16x3"):
        ours = passes()
    assert not loops
    assert [each.stride() for each in ours] == [each.stride() for each in passes()]
    for (rows,), own, _ in index_groups("m", ends.tolist()):
        assert_float32(ours[0][rows], x[rows], experts[own])
        assert_float32(ours[1][rows], gradient[rows], experts[own].T)
        assert_float32(ours[2][own], x[rows].T, gradient[rows])


def test_a_call_that_the_kernels_cannot_take_has_its_groups_taken_one_by_one(cpu, loops):
    with dotwise.enabled("fp16x3"):
        torch._grouped_mm(torch.randn(12, 8), torch.randn(2, 8, 4), ends_of((5, 7), cpu))
    assert loops == ["5x4x8", "7x4x8"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a, b, ends: (a, b, ends.long()), "int32"),
        (lambda a, b, ends: (a, b, ends[1:]), "batch sizes"),
        (lambda a, b, ends: (a, b, None), "offsets"),
        (lambda a, b, ends: (a[:, :8], b, ends), "contraction"),
        (lambda a, b, ends: (a[:, ::2], b[:, :36], ends), "strides"),
        (lambda a, b, ends: (a, b, ends, b[0, 0]), "Bias"),
    ],
)
def test_a_wrong_call_gets_pytorchs_error(kernels, change, words):
    with dotwise.enabled("fp16x3"), pytest.raises(RuntimeError, match=words):
        torch._grouped_mm(*change(*operands("m"), ends_of(SIZES)))


@pytest.mark.parametrize("grouped", ["m", on_gpu("n"), "k"])
def test_the_self_check_proves_the_very_kernels(kernels, monkeypatch, grouped):
    from dotwise.runtime import selfcheck

    monkeypatch.setattr(selfcheck, "is_trusted", lambda _: False)
    monkeypatch.setattr(selfcheck, "_proven", set())
    run(*operands(grouped, (4, 4)), ends_of((4, 4)), "small" if kernels.type == "cpu" else "presplit")
    assert selfcheck._proven


@pytest.mark.parametrize(
    ("tokens", "experts", "forward", "weights"),
    [(32768, 32, True, True), (4096, 128, True, False), (8, 128, False, False)],
)
def test_a_level_takes_many_tokens_and_leaves_decoding_and_short_sums(tokens, experts, forward, weights):
    x, weight, gradient = (
        torch.empty(each, device="meta") for each in ((tokens, 1024), (experts, 1024, 768), (tokens, 768))
    )
    ends, card = torch.empty(experts, dtype=torch.int32, device="meta"), devices.usual_card("sm_90")
    routes = (GroupedProduct(*pair, ends).route_on(None, card) for pair in ((x, weight), (x.T, gradient)))
    assert [each.scheme is FP16X3 for each in routes] == [forward, weights]


def test_a_prediction_counts_a_routed_call_once(reporting):
    x, experts = (
        torch.empty(each, device="meta", dtype=torch.float32) for each in ((8192, 1024), (32, 1024, 768))
    )
    ends = torch.empty(32, dtype=torch.int32, device="meta")
    with reporting(target="sm_90") as report:
        torch._grouped_mm(x, experts, ends)
    rows = report().grouped(lambda kind: (kind.shape, kind.route))
    assert {key: x.flops for key, x in rows.items()} == {
        ("8192x768x1024 in 32 groups", "fp16x3"): 2 * 8192 * 768 * 1024
    }


@pytest.mark.gpu
def test_a_captured_layer_follows_new_groups_and_keeps_float32_with_tf32_allowed(fast, loops):
    sizes = [0, 5000, 1, 63, 64, 127, 129, 0, 2808] + [512] * 16
    (x, experts), ends = operands("m", sizes, 776, 1024), ends_of(sizes[::-1])
    gradient, graph = torch.randn(len(x), 776, device=DEVICE), torch.cuda.CUDAGraph()

    def products():
        return torch._grouped_mm(x, experts, ends), torch._grouped_mm(x.T, gradient, ends)

    with setting("high"), dotwise.enabled("highest"):
        products()
        with torch.cuda.graph(graph):
            result, of_experts = products()
    ends.copy_(ends_of(sizes))
    graph.replay()
    assert not loops
    for (rows,), own, _ in index_groups("m", ends.tolist()):
        assert_float32(result[rows], x[rows], experts[own])
        assert_float32(of_experts[own], x[rows].T, gradient[rows])


@pytest.mark.gpu
def test_the_report_checks_a_grouped_call(fast, reporting):
    (x, experts), ends = operands("m", [512] * 16, 512, 512), ends_of([512] * 16)
    with reporting(check=True) as report:
        torch._grouped_mm(x, experts, ends)
    row = report().grouped(lambda kind: (kind.shape, kind.route))["8192x512x512 in 16 groups", "fp16x3"]
    assert (row.checked, 0 < row.share < 1) == (1, True)
