"""FlexAttention: which graphs are marked, which tiles they get, and on a GPU what they compute."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import dotwise
from dotwise.hardware.toolchain import triton_version
from dotwise.override.kernels import ALWAYS_RAISE_MARK, FLEX_ATTENTION_MARK, flex
from tests.override.kernels.test_values import assert_as_right_as_float32
from tests.support import DEVICE, INF, assert_same_bits, setting


@pytest.fixture
def is_marked(cpu, monkeypatch):
    """Calls one compiled function again and again, and tells whether the graph that ran holds the mark."""
    monkeypatch.setattr(flex, "_is_on_a_gpu", lambda _: True)
    ran, x = [], torch.randn(1, 1, 128, 16)

    def backend(graph, _):
        return lambda *inputs: ran.append(ALWAYS_RAISE_MARK in graph.code) or graph(*inputs)

    def call(**options):
        compiled(x, x, x, kernel_options=options)
        return ran[-1]

    torch.compiler.reset()
    compiled = torch.compile(flex_attention, backend=backend, fullgraph=True)
    return call


@pytest.mark.parametrize(
    ("pytorchs", "precision", "ops", "expected"),
    [
        ("highest", None, None, True),
        ("highest", "high", ["attention"], True),
        ("highest", None, ["matmul"], False),
        ("high", None, None, False),
        ("high", "highest", None, True),
    ],
)
def test_a_function_that_was_compiled_earlier_follows_the_drop_in(
    is_marked, pytorchs, precision, ops, expected
):
    with setting(pytorchs):
        before = is_marked()
        with dotwise.enabled(precision, ops=ops):
            inside = is_marked()
        assert (before, inside, is_marked()) == (False, expected, False)


def test_a_compiled_function_inside_an_assigned_module_follows_it(is_marked):
    class Layer(torch.nn.Module):
        def forward(self):
            return is_marked()

    with setting("high"), dotwise.assign(layer := Layer(), {"": "highest"}):
        inside = layer()
    assert (inside, layer()) == (True, False)


def test_a_precision_among_the_kernel_options_is_raised_only_if_it_is_coarse_and_float32_is_named(is_marked):
    found = []
    for precision, given in ((None, "'tf32'"), ("highest", "'ieee'"), ("highest", "'tf32'")):
        with dotwise.enabled(precision):
            found.append(is_marked(**{FLEX_ATTENTION_MARK: given}))
    assert found == [False, False, True]


@pytest.mark.parametrize(
    ("target", "dtype", "head", "block", "held"),
    [
        ("sm_90", torch.float32, 64, 128, [128, 128]),
        ("sm_90", torch.float32, 64, 64, [64, 64]),
        ("sm_90", torch.float32, 128, 32, [32, 32]),
        ("sm_90", torch.float32, 256, 128, [32, 16]),
        ("sm_90", torch.float32, 64, 16, [16, 16]),
        ("sm_90", torch.float32, 512, 128, [None, None]),
        ("sm_90", torch.bfloat16, 64, 128, [None, None]),
        ("sm_80", torch.float32, 64, 128, [None, None]),
    ],
)
def test_a_tile_divides_the_masks_blocks_or_the_pass_stays_pytorchs(target, dtype, head, block, held):
    options = {ALWAYS_RAISE_MARK: True, "QK_HEAD_DIM_ROUNDED": 16, "V_HEAD_DIM_ROUNDED": head}
    options |= {"SPARSE_Q_BLOCK_SIZE": 128, "SPARSE_KV_BLOCK_SIZE": block}
    forward, backward = (
        flex._tune(x, SimpleNamespace(device=target, dtype=dtype), options) for x in ("forward", "backward")
    )
    assert [forward and forward["BLOCK_M"], backward and backward["BLOCK_N1"]] == held


def is_near(b, h, q, k):
    return (q >= k) & (q - k < 200)


class Biased(torch.nn.Module):
    """Attention with grouped heads, a soft cap, a learned bias and a window."""

    def __init__(self, length, block):
        super().__init__()
        self.mask = create_block_mask(is_near, None, None, length, length, DEVICE, block)

    def forward(self, q, k, v, bias):
        def modify(score, b, h, q, k):
            return 30 * torch.tanh(score / 30) + bias[h, q, k]

        return flex_attention(q, k, v, modify, self.mask, enable_gqa=True)


def unfused(q, k, v, bias):
    at = torch.arange(q.shape[2], device=q.device)
    scores = 30 * torch.tanh(q @ k.mT / q.shape[3] ** 0.5 / 30) + bias
    return scores.masked_fill(~is_near(0, 0, at[:, None], at), -INF).softmax(-1) @ v


def both_passes(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return torch.cat([x.detach().flatten() for x in (out, *torch.autograd.grad(out, leaves, inputs[0]))])


def draw(length, head):
    shapes = (1, 2, length, head), (1, 1, length, head), (1, 1, length, head), (2, length, length)
    return [torch.randn(each, device=DEVICE) for each in shapes]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("way", "length", "head", "block"),
    [("bare", 512, 64, 128), ("bare", 333, 96, 64), ("named", 384, 32, 64), ("assigned", 256, 16, 128)],
)
def test_both_passes_have_float32s_error_on_the_tensor_cores(fast, way, length, head, block):
    layer, inputs = Biased(length, block), draw(length, head)
    ways = {
        "bare": dotwise.enabled,
        "named": lambda: dotwise.enabled("highest"),
        "assigned": lambda: dotwise.assign(layer, {"*": "highest"}),
    }
    torch.compiler.reset()
    with nullcontext() if way == "bare" else setting("high"), ways[way]():
        found, sources = run_and_get_code(both_passes, torch.compile(layer, fullgraph=True), *inputs)
    assert ["dot_at_level(" in each for each in sources] == [True, True]
    assert_as_right_as_float32(found, lambda *x: both_passes(unfused, *x), *inputs)


@pytest.mark.gpu
@pytest.mark.skipif(
    triton_version() >= (3, 9) and torch.__version__ < "2.12", reason="PyTorch's kernel fails"
)
@pytest.mark.parametrize(("queries", "head"), [(1, 128), (50, 64), (127, 128)])
def test_decoding_has_float32s_error_on_the_tensor_cores(fast, queries, head):
    (q, k, v, _), compiled = draw(1000, head), torch.compile(flex_attention, dynamic=False)
    with dotwise.enabled():
        found, (source,) = run_and_get_code(compiled, q := q[:, :1, :queries], k, v)
    assert "SPLIT_KV" in source
    assert "dot_at_level(" in source
    assert_as_right_as_float32(found, lambda q, k, v: (q @ k.mT / head**0.5).softmax(-1) @ v, q, k, v)


@pytest.mark.gpu
def test_a_kernel_that_keeps_pytorchs_tiles_is_still_raised_out_of_tf32(monkeypatch):
    monkeypatch.setitem(flex.TILES, "forward", {})
    q, k, v, _ = draw(256, 32)
    with setting("high"), dotwise.enabled("highest"):
        found = torch.compile(flex_attention, dynamic=False)(q := q[:, :1], k, v)
    assert_as_right_as_float32(found, lambda q, k, v: (q @ k.mT / 32**0.5).softmax(-1) @ v, q, k, v)


@pytest.mark.gpu
def test_values_keep_float32s_range_and_the_old_bits_come_back(fast):
    (q, k, v, _), compiled = draw(256, 64), torch.compile(flex_attention, dynamic=False)
    before = compiled(q := q[:, :1], k, v)
    with dotwise.enabled():
        for scale in (2.0**-112, 2.0**112):
            found = compiled(q, k, v * scale).double() / scale
            assert_as_right_as_float32(found, lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, q, k, v)
        assert not torch.equal(compiled(q, k, v), before)
    assert_same_bits(compiled(q, k, v), before)
