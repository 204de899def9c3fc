"""Calls that PyTorch's own attention gets right, and that the drop-in must not get wrong."""

import os
import subprocess
import sys
from math import inf, nan

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import dotwise
from dotwise.numerics.judge import normwise
from dotwise.ops.attention import aten, pipeline, unfused
from dotwise.ops.attention.judge import judge_pass
from dotwise.ops.attention.operands import Operands
from tests.ops.attention.support import assert_close, draw, in_float64, kinds_of, ours, with_gradients
from tests.ops.attention.test_route import routed
from tests.support import DEVICE, setting

ATEN = torch.ops.aten


def test_with_no_precision_it_is_as_accurate_as_the_kernel_that_it_replaces():
    assert routed(64, 2048, 2048, 64, setting="tf32").scheme.name == "fp16x3"
    assert routed(64, 2048, 2048, 64, setting="tf32", baseline=None).scheme.name == "fp16x3"
    assert routed(64, 2048, 2048, 64, setting="tf32", baseline="unfused").scheme.name == "fp16x1"


def test_a_scheme_that_attention_lacks_leaves_nothing_to_tf32():
    assert routed(64, 256, 256, 64, "bf16x6", "tf32", "unfused").scheme.name == "ieee"
    assert routed(64, 256, 256, 64, "bf16x6", "tf32", "fused").engine == "torch"


def fused_forward(query, key, value):
    if query.is_cuda:
        return ATEN._scaled_dot_product_efficient_attention(query, key, value, None, True)
    return ATEN._scaled_dot_product_flash_attention_for_cpu(query, key, value)


def fused_backward(grad, query, key, value, saved):
    if query.is_cuda:
        wanted = [True, True, True, False]
        kernel = ATEN._scaled_dot_product_efficient_attention_backward
        return kernel(grad, query, key, value, None, *saved, 0.0, wanted)[:3]
    return ATEN._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, *saved, 0.0, False
    )


@pytest.mark.parametrize(("shards", "guarded"), [(2, False), (2, True), (20, False)])
def test_ring_attention_gets_the_gradients_of_the_whole_row(device, reporting, shards, guarded):
    query, key, value = draw(device, 40, 4 * shards if shards > 2 else 64, heads=1)
    if guarded:
        # This key gets no weight, and its huge value has the guard recompute its shard.
        query[..., 0], key[..., -1, 0], value[..., -1, :] = 1, -2000, 2.0**60
    grad, saved = torch.randn_like(query), fused_forward(query, key, value)
    _, of_query, of_key, of_value = in_float64([query, key, value], grad)
    with reporting("fp16x3", check=True) as report:
        found = [
            fused_backward(grad, query, *(x.chunk(shards, -2)[each] for x in (key, value)), saved)
            for each in (range(2) if shards == 2 else [7])
        ]
    if shards == 2:
        joined = [found[0][0] + found[1][0], *(torch.cat([x[i] for x in found], -2) for i in (1, 2))]
        assert_close(joined, [of_query, of_key, of_value])
    else:
        assert_close(found[0][1:], [x.chunk(shards, -2)[7] for x in (of_key, of_value)])
    assert (report().whole.checked, report().failures) == (len(found), [])


def row_by_row(query, key, value):
    """Attend causally with no mask, so that no query meets a later token at all."""
    rows = [
        torch.softmax(query[..., i : i + 1, :] @ key[..., : i + 1, :].mT / query.shape[-1] ** 0.5, -1)
        @ value[..., : i + 1, :]
        for i in range(query.shape[-2])
    ]
    return torch.cat(rows, -2)


@pytest.mark.parametrize("special", [inf, nan])
@pytest.mark.parametrize("place", range(4), ids=["query", "key", "value", "grad"])
def test_inf_and_nan_never_cross_a_causal_mask(device, place, special):
    *tensors, grad = given = [*draw(device, 40, 44), draw(device, 40)[0]]
    given[place][0, 1, 35, 3] = special
    found = with_gradients(ours("fp16x3"), tensors, grad, is_causal=True)
    exact = with_gradients(row_by_row, [x.double() for x in tensors], grad)
    assert any(kinds_of(x).any() for x in exact)
    assert [torch.equal(x.isfinite(), y.isfinite()) for x, y in zip(found, exact, strict=True)] == [True] * 4
    assert torch.equal(kinds_of(found[0]), kinds_of(exact[0]))
    assert_close(*([x.nan_to_num(0, 0, 0) for x in each] for each in (found, exact)))


def test_a_nan_in_the_last_token_reaches_only_the_last_row_of_grouped_heads(device):
    query, key, value = draw(device, 40, heads=4, key_heads=2)
    expected = ours("fp16x3")(query, key, value, is_causal=True, enable_gqa=True)
    key[0, 0, -1], value[0, 1, -1] = nan, nan
    found = ours("fp16x3")(query, key, value, is_causal=True, enable_gqa=True)
    assert found[..., -1, :].isnan().all()
    assert_close([found[..., :-1, :]], [expected[..., :-1, :]])


@pytest.mark.parametrize("order", [(2, 0, 1, 3), (1, 2, 0, 3), (0, 2, 1, 3), (1, 0, 2, 3)], ids=str)
@pytest.mark.parametrize("batch", [(2,), (2, 3)], ids=["fused", "unfused"])
def test_the_output_and_the_gradients_lie_as_pytorchs_do(device, order, batch):
    tensors = draw(device, 20, batch=batch)
    order = order if len(batch) == 1 else (0, *(1 + each for each in order))
    tensors[0] = tensors[0].permute(order).contiguous().permute([order.index(i) for i in range(len(order))])
    expected = with_gradients(attend, tensors)
    with dotwise.enabled("fp16x3", ops=["attention"]):
        found = with_gradients(attend, tensors)
    assert_close(found, expected)
    # PyTorch's unfused steps leave the keys' gradient transposed.
    assert all(x.stride() == y.stride() for x, y in zip(found, expected, strict=True) if y.stride(-1) == 1)


def test_an_undefined_gradient_gets_pytorchs_result(device):
    query, key, value = draw(device, 24)
    saved = fused_forward(query, key, value)
    expected = fused_backward(None, query, key, value, saved)
    with dotwise.enabled("fp16x3"):
        assert fused_backward(None, query, key, value, saved) == expected == (None,) * 3


def test_a_negated_mask_of_one_dimension_gets_its_gradient(device):
    tensors, mask = draw(device, 24), torch.randn(24, dtype=torch.complex64, device=device)

    def negated(query, key, value, mask):
        return attend(query, key, value, torch.view_as_complex(mask).conj().imag)

    expected = with_gradients(negated, [*tensors, torch.view_as_real(mask)])
    with dotwise.enabled("fp16x3"):
        assert_close(with_gradients(negated, [*tensors, torch.view_as_real(mask)]), expected)


@pytest.fixture
def no_memory_backward(levels, lenient, monkeypatch):
    """Makes the backward kernels run out of memory, and gives the shapes that the unfused steps have met."""
    build, steps, met = pipeline._build, unfused.backward, []

    def refuse(route, *rest):
        if route.request.backward:
            raise torch.OutOfMemoryError
        return build(route, *rest)

    def record(x, *rest, **options):
        met.append(x.query.shape)
        return steps(x, *rest, **options)

    monkeypatch.setattr(pipeline, "_build", refuse)
    monkeypatch.setattr(unfused, "backward", record)
    return met


def both_passes(x, grad):
    out, lse = torch.ops.dotwise.attention(*x, True, "highest")
    with pytest.warns(RuntimeWarning, match="ran out of GPU memory"):
        return [out, *torch.ops.dotwise.attention_backward(*x, out, lse, grad, False, "highest")[:3]]


@pytest.mark.parametrize("masked", [False, True])
def test_a_backward_pass_that_is_out_of_memory_takes_pytorchs_fused_kernel(no_memory_backward, masked):
    tensors = draw(DEVICE, 24, 27) + [torch.randn(1, 1, 24, 27, device=DEVICE) > -1] * masked
    grad = torch.randn_like(tensors[0])
    found = both_passes(Operands(*tensors, causal=not masked), grad)
    assert no_memory_backward == []
    assert_close(found, in_float64(tensors, grad, is_causal=not masked))


def test_with_dropout_it_takes_a_few_heads_at_a_time_and_drops_the_same_weights(no_memory_backward):
    tensors, grad = draw(DEVICE, 24, heads=4, key_heads=2), torch.randn(1, 4, 24, 32, device=DEVICE)
    x = Operands(*tensors, None, torch.tensor(7, device=DEVICE), 0.3, True)
    found = both_passes(x, grad)
    assert no_memory_backward == [(1, 2, 24, 32)] * 2
    assert_close(
        found[1:],
        [each.exact.view_as(y) for each, y in zip(judge_pass(x, grad, False), tensors, strict=True)],
    )


def test_on_rocm_the_log_sum_exp_is_not_padded(cpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    tensors, grad = draw(cpu, 40), torch.randn(1, 2, 40, 32)

    def run(name, *arguments):
        call = aten.TAKEN[name].parse(*arguments)
        assert call.why_declined() is None
        return call.finish(call.run(call.route("fp16x3")))

    saved = run(aten.EFFICIENT, *tensors, None, True)
    assert (saved[1].shape, saved[1].is_contiguous()) == ((1, 2, 40), True)
    found = run(f"{aten.EFFICIENT}_backward", grad, *tensors, None, *saved, 0.0, [True] * 4)
    assert_close([saved[0], *found[:3]], in_float64(tensors, grad))


def test_the_fused_operator_never_returns_a_seed_of_another_type_than_pytorchs(cpu):
    """Inductor asserts that type, so a call with dropout must either keep it or stay PyTorch's."""
    call = aten.TAKEN[aten.EFFICIENT].parse(*draw(cpu, 24), None, True, 0.5)
    assert call.why_declined() or call.finish(call.run(call.route("fp16x3")))[2].dtype == torch.int64


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_dropout_is_ours_in_both_passes_at_the_state_of_each_run(cpu, monkeypatch, dynamic):
    """The output is linear in the values, so its gradient shows which weights the backward pass drops."""
    schemes, run = [], pipeline.run
    monkeypatch.setattr(
        pipeline, "run", lambda route, *x: schemes.append(route.scheme.name) or run(route, *x)
    )
    query, key, value = draw(cpu, 24)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda v: attend(query, key, v, dropout_p=0.5), backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    for precision in ("fp16x1", "fp16x3"):
        with dotwise.enabled(precision, ops=["attention"]):
            out = compiled(leaf := value.clone().requires_grad_())
        out.backward(out.detach())
    assert schemes == ["fp16x1", "ieee", "fp16x3", "ieee"]
    assert_close([(leaf.grad.double() * value).sum()], [out.double().square().sum()])


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this PyTorch has no fake tensors in C++")
def test_attention_compiles_with_fake_tensors_that_are_written_in_cpp(cpu):
    program = """
import torch, dotwise
dotwise.enable("fp16x3")
attend = torch.compile(torch.nn.functional.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
x = torch.ones(1, 2, 24, 32, requires_grad=True)
attend(x, x, x).sum().backward()
assert torch.allclose(x.grad, x)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"CPP_FAKETENSOR": "1"}, check=True)


@pytest.mark.gpu
def test_the_function_keeps_the_fused_kernels_error_while_pytorch_is_set_to_high(fast):
    tensors = draw(DEVICE, 2048, heads=16, batch=(2,))
    exact = attend(*(x.double() for x in tensors))
    with setting("high"):
        found, theirs = ours(None)(*tensors), attend(*tensors)
    assert normwise([found], [exact]) < normwise([theirs], [exact])
