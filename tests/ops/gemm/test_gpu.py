"""What only a real GPU can show."""

import gc
from contextlib import suppress

import pytest
import torch

import dotwise
from dotwise.numerics.judge import normwise
from dotwise.numerics.schemes import SCHEMES
from dotwise.ops.gemm.cases import DATA
from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.plan import SLICE_UNIT
from dotwise.testing import assert_matmul_close
from tests.first_rule import FACTOR
from tests.support import DEVICE, assert_same_bits, get_plan, run_plan, setting

pytestmark = pytest.mark.gpu

# M, N and K that a level sends to each family of kernels.
ROUTED = [
    (2048, 2048, 2048),
    (2047, 2049, 2045),
    (128, 32768, 2048),
    (147456, 512, 128),
    (768, 768, 32768),
    (128, 128, 147456),
]


def normal(m, n, k):
    return torch.randn(m, k, device=DEVICE), torch.randn(k, n, device=DEVICE)


def normwise_error(c, a, b):
    return normwise([c], [a.double() @ b.double()])


@pytest.mark.parametrize("shape", ROUTED, ids=str)
def test_a_routed_product_is_repeatable_and_as_accurate_as_pytorchs(fast, shape):
    a, b = normal(*shape)
    assert dotwise.explain(a, b).scheme == "fp16x3"
    result = dotwise.matmul(a, b)
    assert_matmul_close(result, a, b, precision="highest")
    assert normwise_error(result, a, b) <= normwise_error(a @ b, a, b)
    for _ in range(10):
        assert_same_bits(dotwise.matmul(a, b), result)


@pytest.mark.parametrize("side", [8, 16, 17, 32])
def test_a_batch_of_small_gram_matrices_is_no_less_right_than_in_pytorch(fast, side):
    a = torch.randn(4, side, 65536, device=DEVICE)
    with dotwise.enabled():
        result = a @ a.mT
    assert normwise_error(result, a, a.mT) <= FACTOR * normwise_error(a @ a.mT, a, a.mT)


@pytest.mark.parametrize(
    "name", ["presplit", "recompute", "split-k", "streamed", "hopper", "hopper-both", "hopper-wide"]
)
def test_every_kind_of_data_is_repeatable_and_within_the_bound_on_a_full_gpu(name):
    for make in DATA.values():
        a, b = make(*normal(2048, 2048, 1024))
        result = run_plan(get_plan(name), a, b)
        assert_matmul_close(result, a, b, precision="fp16x3")
        assert_same_bits(run_plan(get_plan(name), a, b), result)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_sums_that_the_tensor_cores_cuts_hardest_stay_within_the_bound(scheme):
    # Row i holds one large term and then terms of almost 2^-i, which are cut off whole at some i.
    a = torch.exp2(-torch.arange(64.0, device=DEVICE))[:, None].repeat(1, 64) * (2 - 2**-10)
    a[:, 0] = 1
    b = torch.ones(64, 16, device=DEVICE)
    assert_matmul_close(dotwise.matmul(a, b, precision=scheme), a, b, precision=scheme)


@pytest.mark.parametrize("level", ["high", "medium"])
def test_lower_levels_keep_their_bounds(fast, any_setting, level):
    a, b = normal(2048, 2048, 2048)
    assert_matmul_close(dotwise.matmul(a, b, precision=level), a, b, precision=level)


@pytest.mark.parametrize("shape", [(64, 64, 32), (2048, 2048, 48), (8, 8, 100_000), (300, 200, 256)], ids=str)
def test_highest_holds_while_pytorch_is_set_to_tf32(shape):
    a, b = normal(*shape)
    with setting("high"):
        assert dotwise.explain(a, b, precision="highest").route == "triton"
        assert_matmul_close(dotwise.matmul(a, b, precision="highest"), a, b, precision="highest")


def test_ieee_has_the_same_bits_whether_or_not_b_is_copied_first():
    a, weight = torch.randn(2, 1024, 1024, device=DEVICE)
    assert find_route(a, weight.T, "ieee").copy_b
    assert not find_route(a[:8], weight.T, "ieee").copy_b
    result = dotwise.linear(a, weight, precision="ieee")
    assert_matmul_close(result, a, weight.T, precision="ieee")
    assert_same_bits(dotwise.linear(a[:8], weight, precision="ieee"), result[:8])


def test_a_new_m_costs_no_new_compile(monkeypatch):
    from dotwise.runtime.launch import Launch

    a, b = normal(5000, 256, 512)
    dotwise.matmul(a, b, precision="fp16x3")
    monkeypatch.setattr(Launch, "compile", None)
    for m in (1, 2, 16, 17, 128, 4097):
        assert_matmul_close(dotwise.matmul(a[:m], b, precision="fp16x3"), a[:m], b, precision="fp16x3")


@pytest.mark.large
@pytest.mark.parametrize("name", ["presplit", "streamed", "streamed-split-k", "hopper", "fma"])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_operand_of_more_than_2_to_the_31_elements(name, transposed):
    m, k = 2**21 + 256, 1024
    a = torch.empty(k, m, device=DEVICE).T if transposed else torch.empty(m, k, device=DEVICE)
    a.fill_(1)[-256:].normal_()
    b = torch.randn(k, 8, device=DEVICE)
    a[-1, -1], b[-1] = 1e20, 0
    plan = get_plan(name)
    assert_matmul_close(run_plan(plan, a, b)[-256:], a[-256:], b, precision=plan.scheme.name)


def test_the_guard_never_waits_for_the_host_and_replays_in_a_graph(fast):
    a, b = normal(2048, 2048, 2048)
    dotwise.matmul(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = dotwise.matmul(a, b)
    for operand, hostile in zip((a, b), DATA["hostile"](a, b), strict=True):
        operand.copy_(hostile)
    graph.replay()
    assert_matmul_close(result, a, b, precision="highest")


@pytest.mark.parametrize("shape", ROUTED, ids=str)
def test_extra_memory_is_the_operands_size_and_the_partial_sums(fast, shape):
    from dotwise.split.layout import PITCH_UNIT

    (m, n, _), (a, b) = shape, normal(*shape)
    out = torch.empty(m, n, device=DEVICE)
    slices = find_route(a, b, None).plan.slices
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    dotwise.matmul(a, b, out=out)
    stats = torch.cuda.memory_stats()
    extra = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    padding_and_statistics = (m + n) * slices * 4 * ((SLICE_UNIT if slices > 1 else PITCH_UNIT) - 1 + 4)
    assert 0 < extra <= a.nbytes + b.nbytes + padding_and_statistics + (slices > 1) * slices * out.nbytes


def test_a_level_survives_running_out_of_memory_and_a_scheme_says_so(fast, any_setting, lenient):
    a, b = normal(4096, 4096, 4096)
    out = torch.zeros(4096, 4096, device=DEVICE)
    a @ b
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    reserved, plugs = torch.cuda.memory_reserved(), []
    try:
        # Earlier tests may have left room inside blocks that are still reserved.
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with suppress(torch.OutOfMemoryError):
            while True:
                plugs.append(torch.empty_like(out))
        torch.cuda.set_per_process_memory_fraction((reserved + 1.7 * out.nbytes) / total)
        with pytest.raises(torch.OutOfMemoryError):
            dotwise.matmul(a, b, precision="fp16x3", out=out)
        assert not out[0].any()
        with pytest.warns(RuntimeWarning, match="ran out of GPU memory") as caught:  # noqa: PT031
            results = [dotwise.matmul(a, b, precision="highest")[:64].clone()]
            with dotwise.enabled("highest"):
                results.append((a @ b)[:64].clone())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert [each.category for each in caught].count(RuntimeWarning) == 1
    for result in results:
        assert_matmul_close(result, a[:64], b, precision="highest")


def test_a_routed_layer_trains_on_a_side_stream(fast):
    x = torch.randn(4, 1024, 1024, device=DEVICE, requires_grad=True)
    layer = torch.nn.Linear(1024, 1024, device=DEVICE)
    grad = torch.randn_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        y = dotwise.linear(x, layer.weight, layer.bias)
        y.backward(grad)
    torch.cuda.synchronize()
    assert_matmul_close(y, x, layer.weight.T, precision="fp16x3", c=layer.bias)
    assert_matmul_close(x.grad, grad, layer.weight, precision="fp16x3")
    assert_matmul_close(layer.weight.grad, grad.flatten(0, 1).T, x.flatten(0, 1), precision="fp16x3")
