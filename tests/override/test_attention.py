"""Attention in the drop-in. The scheme is mostly "fp16x1", whose error shows that a call was taken."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from torch import func, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import dotwise
from dotwise.numerics.judge import normwise
from dotwise.ops.attention import autograd, pipeline
from dotwise.ops.names import FOLDERS, NAMES
from dotwise.ops.registry import OPERATORS
from dotwise.override import switch
from dotwise.runtime import choices
from tests.ops.attention.support import (
    assert_close,
    assert_within_bound,
    draw,
    in_float64,
    ours,
    with_gradients,
)
from tests.support import DEVICE

attend = functional.scaled_dot_product_attention
BOTH = ["forward", "backward"]


@pytest.fixture(autouse=True)
def _without_the_interpreter(cpu):
    pass


@pytest.fixture
def passes(monkeypatch):
    """Those that dotwise has run."""
    found, run = [], pipeline.run

    def record(route, x, saved, tokens_first):
        found.append(BOTH[saved is not None])
        return run(route, x, saved, tokens_first)

    for module in (pipeline, autograd):
        monkeypatch.setattr(module, "run", record)
    return found


def cases():
    """Each is its tensors and its options."""
    return {
        "plain": (
            [x.transpose(1, 2).contiguous().transpose(1, 2) for x in draw(DEVICE, 24)],
            {"is_causal": True},
        ),
        "grouped": (draw(DEVICE, 24, heads=4, key_heads=2), {"enable_gqa": True}),
        "three dimensions": (draw(DEVICE, 24, batch=()), {}),
        "five": ([*draw(DEVICE, 24, batch=(2, 2)), torch.randn(2, 1, 2, 24, 24, device=DEVICE) > -1], {}),
    }


@pytest.mark.parametrize("name", cases())
def test_the_drop_in_gives_the_functions_bits_in_pytorchs_strides(passes, name):
    tensors, options = cases()[name]
    with dotwise.enabled("fp16x3"):
        found = with_gradients(attend, tensors, **options)
        with torch.inference_mode():
            found.append(attend(*tensors, **options))
    assert passes == [*BOTH, "forward"]
    expected = with_gradients(ours("fp16x3"), tensors, **options)
    torch.testing.assert_close(found, [*expected, expected[0]], rtol=0, atol=0)
    assert found[0].stride() == attend(*tensors, **options).stride()


@pytest.mark.parametrize("name", cases())
def test_a_compiled_program_uses_it_while_it_is_enabled(passes, name):
    (tensors, options), compiled = (
        cases()[name],
        torch.compile(lambda *x, **y: attend(*x, **y), backend="aot_eager", fullgraph=True, dynamic=False),
    )
    torch.compiler.reset()
    with dotwise.enabled("fp16x3", ops=["attention"]):
        found = with_gradients(compiled, tensors, **options)
    assert passes == BOTH
    assert_close(found, in_float64(tensors, **options))
    assert found[0].stride() == attend(*tensors, **options).stride()
    assert_close(with_gradients(compiled, tensors, **options), found)
    assert passes == BOTH


def test_graphs_are_cached_apart_while_it_is_on():
    with torch.compiler.config.patch(cache_key_tag="mine"):
        with dotwise.enabled("fp16x3"):
            assert torch.compiler.config.cache_key_tag.startswith("mine+dotwise")
        assert torch.compiler.config.cache_key_tag == "mine"


@pytest.mark.parametrize("way", ["enabled", "enabled without it", "assign"])
def test_a_precision_inside_a_compiled_function_is_written_into_its_graph(passes, way):
    class Layer(nn.Module):
        def forward(self, x):
            with (
                nullcontext()
                if way == "assign"
                else dotwise.enabled("fp16x3", ops=NAMES[: 1 + (way == "enabled")])
            ):
                return attend(x, x, x, is_causal=True)

    layer, x = Layer(), draw(DEVICE, 24)[0]
    exact = with_gradients(lambda y: attend(y, y, y, is_causal=True), [x.double()])
    torch.compiler.reset()
    with dotwise.assign(layer, {"": "fp16x3"}) if way == "assign" else nullcontext():
        assert_close(with_gradients(torch.compile(layer, backend="aot_eager", fullgraph=True), [x]), exact)
    assert passes == {"enabled": BOTH, "enabled without it": [], "assign": BOTH}[way]


@pytest.mark.parametrize("ours_is", BOTH)
def test_either_of_pytorchs_fused_passes_may_be_ours_alone(passes, ours_is):
    tensors = draw(DEVICE, 40)
    with dotwise.enabled("fp16x3") if ours_is == "forward" else nullcontext():
        out, pull_back = func.vjp(lambda *x: attend(*x, is_causal=True), *tensors)
    with dotwise.enabled("fp16x3") if ours_is == "backward" else nullcontext():
        found = [out, *pull_back(torch.ones_like(out))]
    assert passes == [ours_is]
    assert_close(found, in_float64(tensors, is_causal=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_again_as_it_first_ran_though_the_block_has_ended(reentrant):
    def gradient(run):
        torch.manual_seed(1)
        x = draw(DEVICE, 20)[0].requires_grad_()
        with dotwise.enabled("fp16x3"):
            loss = run(lambda y: attend(y, y, y, dropout_p=0.5), x).sum()
        loss.backward()
        return x.grad

    assert torch.equal(
        gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), gradient(lambda f, x: f(x))
    )
    assert [each.choice for each in choices.scopes] == [choices.OFF]


FUSED = SDPBackend.EFFICIENT_ATTENTION if DEVICE.type == "cuda" else SDPBackend.FLASH_ATTENTION


@pytest.mark.parametrize("backend", [SDPBackend.MATH, FUSED], ids=str)
def test_a_kernel_that_the_program_has_chosen_stays_in_both_passes(passes, backend):
    tensors = draw(DEVICE, 24)
    with dotwise.enabled("fp16x1", ops=["attention"]):
        found = with_gradients(sdpa_kernel(backend)(attend), tensors)
    assert passes == []
    assert_close(found, in_float64(tensors))


def test_what_it_does_not_cover_is_pytorchs_with_its_errors(passes):
    x = draw(DEVICE, 8)[0]
    calls = [[x.double()] * 3, [torch.ones(1, 1, 4, 264, device=DEVICE)] * 3, [x[:, :, :0], x, x]]
    wrong = [
        [x, x[..., :8], x],
        [x, x.double(), x],
        [x, x, x, x],
        [x[0, 0, 0]] * 3,
        [x, x, x, x[..., :8].long()],
    ]

    def outcomes():
        results = [attend(*each) for each in calls]
        for each in wrong:
            with pytest.raises((RuntimeError, IndexError)) as error:
                attend(*each)
            results.append(str(error.value))
        return results

    expected = outcomes()
    for precision, more in (("fp16x1", []), ("tf32x3", [[x, x, x]])):
        with dotwise.enabled(precision, ops=["attention"]):
            found = outcomes(), [attend(*each) for each in more]
        torch.testing.assert_close(found[0][:3], expected[:3], rtol=0, atol=0)
        assert (found[0][3:], passes) == (expected[3:], [])


def test_pytorchs_own_samples_are_taken_and_right(passes):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention")
    samples = [each for each in info.sample_inputs("cpu", torch.float32) if not each.kwargs.get("dropout_p")]
    for sample in samples:
        tensors = sample.input, *sample.args
        wide = {name: x.double() if torch.is_tensor(x) else x for name, x in sample.kwargs.items()}
        exact = attend(*(x.double() for x in tensors), **wide)
        with dotwise.enabled("fp16x3"):
            # Their values reach 9, so their scores reach a hundred.
            assert normwise([attend(*tensors, **sample.kwargs)], [exact]) < 100 * 2.0**-22
    assert len(passes) == len(samples)


def test_multihead_attention_follows(passes):
    layer = nn.TransformerEncoderLayer(64, 2, 32, dropout=0, batch_first=True, device=DEVICE)
    x, padding = torch.randn(2, 12, 64, device=DEVICE), (torch.arange(12, device=DEVICE) > 8).expand(2, -1)
    exact = with_gradients(deepcopy(layer).double(), [x.double()], x, src_key_padding_mask=padding)
    with dotwise.enabled("fp16x3"):
        assert_close(with_gradients(layer, [x], x, src_key_padding_mask=padding), exact)
    assert passes == BOTH


def test_a_llama_of_transformers_follows(passes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)).to(
        DEVICE
    )
    x = torch.randn(1, 24, 128, device=DEVICE)
    expected = with_gradients(lambda y: model(inputs_embeds=y).last_hidden_state, [x], x.roll(1))
    with dotwise.enabled("fp16x3", ops="attention"):
        assert_close(
            with_gradients(lambda y: model(inputs_embeds=y).last_hidden_state, [x], x.roll(1)), expected
        )
    assert passes == BOTH


@pytest.mark.parametrize(
    ("ops", "count"), [(None, 1), (["matmul"], 0), ({"attention", "linalg"}, 1), ([], 0)]
)
def test_ops_keeps_an_operator_out(alone, passes, taken, ops, count):
    x = draw(DEVICE, 24)[0]
    dotwise.enable("fp16x3", ops=ops)
    attend(x, x, x), x[0, 0] @ x[0, 0].T
    assert (len(passes), len(taken)) == (count, ops is None or "matmul" in ops)
    assert {name for name, *_ in switch._installed} == set(FOLDERS if ops is None else ops)


def test_a_modules_precision_holds_over_ops(passes):
    layer, x = nn.MultiheadAttention(64, 2, device=DEVICE), torch.randn(12, 2, 64, device=DEVICE)
    with dotwise.enabled("fp16x3", ops=["matmul"]), dotwise.assign(layer, {"": "fp16x3"}):
        layer(x, x, x, need_weights=False)[0].sum().backward()
    assert passes == BOTH


@pytest.mark.parametrize("switch_on", [dotwise.enable, dotwise.enabled])
def test_a_wrong_name_in_ops_is_an_error_that_lists_the_right_ones(alone, switch_on):
    assert (*(each.name for each in OPERATORS), "kernels") == NAMES
    with pytest.raises(
        ValueError, match="'conv' in ops; use matmul, attention, convolution, linalg, recurrent, kernels"
    ):
        switch_on(ops=["conv"])
    with pytest.raises(TypeError, match="ops must be a list"):
        switch_on(ops=3)
    assert switch._installed == {}


@pytest.mark.gpu
@pytest.mark.usefixtures("fast")
class TestALevel:
    def large(self):
        return draw(DEVICE, 1024, heads=32)

    def test_large_calls_are_routed_and_small_ones_keep_pytorchs_bits(self, passes):
        small = draw(DEVICE, 64)
        expected = attend(*small)
        dotwise.enable()
        assert torch.equal(attend(*small), expected)
        assert_within_bound("fp16x3", self.large(), attend=attend, is_causal=True)
        assert passes == BOTH

    def test_the_encoders_fast_path_follows(self, passes):
        layer = nn.TransformerEncoderLayer(256, 8, 64, batch_first=True, device=DEVICE).eval()
        x = torch.randn(8, 1024, 256, device=DEVICE)
        with torch.inference_mode():
            expected = layer(x)
            with dotwise.enabled(ops=["attention"]):
                assert_close([layer(x)], [expected])
        assert passes == ["forward"]

    @pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
    def test_compiled_dropout_is_followed_back_even_after_the_block(self, passes, mode):
        """The output is linear in the values, so its gradient shows which weights the backward pass drops."""
        query, key, value = self.large()
        compiled = torch.compile(lambda v: attend(query, key, v, dropout_p=0.5), mode=mode, fullgraph=True)
        outs = []
        for _ in range(4):
            leaf = value.clone().requires_grad_()
            with dotwise.enabled():
                out = compiled(leaf)
            outs.append(out.detach().clone())
            out.backward(outs[-1])
            assert_close([(leaf.grad.double() * value).sum()], [outs[-1].double().square().sum()])
        assert passes[:2] == BOTH
        assert not torch.equal(*outs[-2:])

    def test_compiled_inference_with_grouped_heads_follows(self, passes):
        query, key, value = self.large()
        options = {"is_causal": True, "enable_gqa": True}
        compiled = torch.compile(lambda *x: attend(*x, **options), fullgraph=True)
        with dotwise.enabled(), torch.inference_mode():
            found = compiled(query, key[:, :8], value[:, :8])
        assert passes == ["forward"]
        assert_close([found], in_float64([query, key[:, :8], value[:, :8]], **options)[:1])

    def test_a_compiled_bias_gets_its_gradient(self, passes):
        tensors = [*draw(DEVICE, 300, 300, heads=4, batch=(64,)), torch.randn(1, 4, 300, 300, device=DEVICE)]
        with dotwise.enabled():
            found = with_gradients(torch.compile(lambda *x: attend(*x), fullgraph=True), tensors, tensors[0])
        assert passes == BOTH
        assert_close(found, in_float64(tensors, tensors[0]))
