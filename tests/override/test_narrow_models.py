"""`assign` under autocast and in 16-bit models."""

import io
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dotwise
from dotwise.runtime.compat import function_modes, tracers
from tests.support import assert_float32

pytestmark = pytest.mark.usefixtures("cpu")

BF16 = torch.bfloat16
WAYS = ["autocast", "bfloat16", "float16"]


@pytest.fixture(autouse=True)
def _no_mode_is_left():
    torch.manual_seed(0)
    yield
    assert not function_modes.entered()


def in_16_bits(way, model):
    """Convert the model, and return the dtype of its inputs and a maker of the block to run it in."""
    if way == "autocast":
        return torch.float32, partial(torch.autocast, "cpu", BF16)
    model.to(dtype := getattr(torch, way))
    return dtype, nullcontext


def compiled(model, backend, **options):
    torch.compiler.reset()
    return torch.compile(model, backend=backend, **options) if backend else model


class Lm(nn.Module):
    def __init__(self, words=2, width=2, middle=None):
        super().__init__()
        self.embedding, self.middle = nn.Embedding(words, width), middle or nn.Identity()
        self.head = nn.Linear(width, words, bias=False)

    def forward(self, x):
        return self.head(self.middle(x if x.is_floating_point() else self.embedding(x)))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
def test_a_head_keeps_the_small_term_that_16_bits_would_lose(way, precision):
    model = Lm()
    model.head.weight.data = torch.tensor([[1.0, 0], [1, 1]])
    dtype, block = in_16_bits(way, model)
    x = torch.tensor([[16, 2**-7]], dtype=dtype, requires_grad=True)
    with block():
        assert model(x).tolist() == [[16, 16]]
        with dotwise.assign(model, {"head": precision}):
            logits = model(x)
            logits.sum().backward()
        assert model(x).tolist() == [[16, 16]]
    assert (logits.dtype, logits.tolist()) == (torch.float32, [[16, 16 + 2**-7]])
    assert (x.grad.dtype, model.head.weight.grad.dtype) == (dtype, dtype)


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("way", WAYS[:2])
def test_gradients_come_from_the_unrounded_gradient_even_if_backward_runs_under_autocast(way, backend):
    model = Lm(96, 64)
    dtype, block = in_16_bits(way, model)
    x, gradient = torch.randn(48, 64, dtype=dtype, requires_grad=True), torch.randn(48, 96)
    with dotwise.assign(model, {"head": "highest"}), block():
        logits = compiled(model, backend, fullgraph=True)(x)
        logits.backward(gradient)
        assert torch.is_autocast_enabled("cpu") == (way == "autocast")
    assert logits.dtype is torch.float32
    assert_float32(logits, x, model.head.weight.T)
    assert_float32(x.grad, gradient, model.head.weight)
    assert_float32(model.head.weight.grad, gradient.T, x)


def test_a_tied_head_stays_tied_in_16_bits_and_sees_a_weight_that_changed_with_no_new_version():
    model, tokens = Lm(8, 4).to(BF16), torch.arange(8)
    model.head.weight = weight = model.embedding.weight
    with dotwise.assign(model, {"head": "highest"}):
        model(tokens).sum().backward()
        weight.data.copy_(torch.randn(8, 4))
        assert_float32(model(tokens), weight, weight.T)
    assert model.head.weight is model.embedding.weight is weight
    assert (weight.dtype, weight.grad.dtype) == (BF16, BF16)


@pytest.mark.parametrize("assigned_first", [False, True])
def test_a_head_under_peft_gives_float32_logits_and_its_adapter_trains(assigned_first):
    peft, model = pytest.importorskip("peft"), Lm(96, 64).to(BF16)
    weight, x = model.head.weight, torch.randn(48, 64, dtype=BF16)
    adapt = partial(peft.get_peft_model, peft_config=peft.LoraConfig(r=4, target_modules=["head"]))
    model = model if assigned_first else adapt(model)
    with dotwise.assign(model, {"*head": "highest"}):
        model = adapt(model) if assigned_first else model
        logits = model(x)
        logits.square().sum().backward()
    # The adapter's second matrix starts as zeros, so the logits are those of the base layer.
    assert logits.dtype is torch.float32
    assert_float32(logits, x, weight.T)
    assert (weight.dtype, weight.grad) == (BF16, None)
    assert model.head.lora_B["default"].weight.grad.any()


class Custom(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T, x.T @ gradient


def broken(x, weight):
    torch._dynamo.graph_break()
    return x @ weight


class Product(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.weight, self.multiply = nn.Parameter(torch.randn(32, 24)), multiply

    def forward(self, x):
        return self.multiply(x, self.weight)


PRODUCTS = {
    "@": lambda x, w: x @ w,
    "keywords": lambda x, w: F.linear(input=x, weight=w.T),
    "einsum": lambda x, w: torch.einsum("mk,kn->mn", [x, w]),
    "tensordot": lambda x, w: torch.tensordot(x, w, 1),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w]),
    "addmm": lambda x, w: torch.addmm(x.new_zeros(24), x, w),
    "aten": torch.ops.aten.mm.default,
    "convolution": lambda x, w: F.conv1d(x[..., None], w.T[..., None])[..., 0],
    "grouped": lambda x, w: torch._grouped_mm(x, w[None], torch.tensor([len(x)], dtype=torch.int32)),
    "ours": dotwise.matmul,
    "custom": Custom.apply,
    "checkpoint": partial(checkpoint, torch.mm, use_reentrant=False),
    "reentrant": partial(checkpoint, torch.mm, use_reentrant=True),
    "graph break": broken,
}


@pytest.mark.parametrize(
    ("multiply", "backend"),
    [(each, None) for each in PRODUCTS]
    + [(each, "aot_eager") for each in PRODUCTS if each not in ("keywords", "tensordot", "addmm", "grouped")],
)
@pytest.mark.parametrize("way", WAYS[:2])
def test_every_way_to_multiply_has_float32s_accuracy_forward_and_backward(way, multiply, backend):
    model = nn.Sequential(Product(PRODUCTS[multiply]))
    dtype, block = in_16_bits(way, model)
    x, gradient = torch.randn(16, 32, dtype=dtype, requires_grad=True), torch.randn(16, 24)
    with dotwise.assign(model, {"0": "highest"}):
        with block():
            result = compiled(model, backend)(x)
        result.backward(gradient)
    assert result.dtype is torch.float32
    assert_float32(result, x, model[0].weight)
    assert_float32(x.grad, gradient, model[0].weight.T)
    assert_float32(model[0].weight.grad, x.T, gradient)


class Block(nn.Module):
    """Whichever module is assigned, its float32 result meets an operation that wants 16 bits."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.router = (nn.Linear(8, 8) for _ in range(3))
        self.layers = nn.Sequential(
            nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.PReLU()
        )

    def forward(self, x):
        key = self.key(x)[None]
        mixed = F.scaled_dot_product_attention(self.query(x)[None], key, key)[0]
        chosen = torch.zeros_like(key[0]).index_add_(0, torch.arange(len(x)), self.router(x))
        return self.layers(mixed + chosen)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = Block(), reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.block(x)
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize(
    ("name", "reentrant", "backend"),
    [(f"middle.block.{each}", None, None) for each in ("query", "key", "router", "layers", "layers.*")]
    + [(f"middle.block.layers.{each}", None, None) for each in (0, 2, 4)]
    + [("middle.block.query", *each) for each in ((True, None), (False, None), (None, "aot_eager"))]
    + [
        ("*", False, None),
        ("*", None, "aot_eager"),
        ("*", False, "aot_eager"),
        ("middle.block.query", False, "aot_eager"),
        ("middle", None, None),
    ],
)
@pytest.mark.parametrize("way", WAYS[:2])
def test_a_model_trains_whichever_module_is_assigned(way, name, reentrant, backend):
    model, tokens = Lm(16, 8, Checkpointed(reentrant)), torch.arange(16)
    block = in_16_bits(way, model)[1]
    statistics, dtypes = model.middle.block.layers[3].running_mean, [x.dtype for x in model.parameters()]
    with dotwise.assign(model, {name: "highest"}):
        with block():
            logits = compiled(model, backend, fullgraph=True)(tokens)
        logits.square().sum().backward()
    assert logits.dtype is (torch.float32 if name == "*" else BF16)
    assert [x.grad.dtype for x in model.parameters()] == dtypes
    assert all(x.grad.isfinite().all() for x in model.parameters())
    assert statistics.any()


@pytest.mark.parametrize("way", WAYS[:2])
def test_the_other_modules_keep_their_bits_and_the_body_of_the_model_pays_for_no_mode(way):
    model, tokens, seen = Lm(16, 8, nn.Sequential(nn.Embedding(16, 8), Block())).eval(), torch.arange(16), []
    model.embedding, block = nn.Identity(), in_16_bits(way, model)[1]
    model.middle[1].register_forward_hook(lambda *given: seen.append((given[2], function_modes.entered())))
    with block():
        model(tokens)
        with dotwise.assign(model, {"head": "highest"}):
            model(tokens)
    assert torch.equal(seen[0][0], seen[1][0])
    assert seen[1][1] == []


@pytest.mark.parametrize("order", [1, -1])
def test_two_assignments_to_one_model_hold_in_either_order(order):
    model, tokens = Lm(16, 8, Block()).to(BF16), torch.arange(16)
    first, second = ("head", "middle.query")[::order]
    with dotwise.assign(model, {first: "highest"}):
        model(tokens)
        with dotwise.assign(model, {second: "highest"}):
            assert model(tokens).dtype is torch.float32


MIXED = {
    "outer": lambda x, y: torch.einsum("i,j->ij", x[0], y[0]),
    "lerp": lambda x, y: torch.lerp(x, -x, y[0, 0]),
    "mask": lambda x, y: F.scaled_dot_product_attention(x, x, x, y),
    "layer's mask": lambda x, y: nn.MultiheadAttention(8, 1, dtype=BF16)(x, x, x, None, False, y)[0],
    "norm": lambda x, y: F.layer_norm(x, [8], y[0], y[1]),
    "item": lambda x, y: (z := y.clone(), z.__setitem__(0, x[0]))[0],
}


@pytest.mark.parametrize("call", MIXED)
def test_a_mixed_call_that_pytorch_takes_keeps_its_bits_beside_an_assigned_module(call):
    x, y, seen = torch.randn(8, 8, dtype=BF16), torch.randn(8, 8), []
    model = Lm(8, 8).to(BF16)
    model.embedding.register_forward_hook(
        lambda *_: seen.append((torch.manual_seed(0), MIXED[call](x, y))[1])
    )
    model(torch.arange(2))
    with dotwise.assign(model, {"head": "highest"}):
        model(torch.arange(2))
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_a_float32_model_gets_no_mode():
    seen = []
    model = nn.Sequential(Product(lambda x, w: seen.append(function_modes.entered()) or x @ w))
    with dotwise.assign(model, {"0": "highest"}):
        model(torch.randn(2, 32))
    assert seen == [[]]


def test_a_16_bit_input_is_seen_by_keyword_and_in_a_module_with_no_weights():
    class Scores(nn.Module):
        def forward(self, *, pair):
            return pair[0] @ pair[1]

    model, pair = Scores(), tuple(torch.randn(2, 8, 8, dtype=BF16))
    with dotwise.assign(model, {"": "highest"}):
        assert model(pair=pair).dtype is torch.float32


@pytest.mark.parametrize(
    ("multiply", "words"),
    [
        (lambda x, w: x.new_zeros(2, 24).addmm_(x, w), "addmm_ a float32 result.*torch.bfloat16"),
        (lambda x, w: torch.mm(x, w, out=x.new_zeros(2, 24)), "mm a float32 result"),
        (
            lambda x, w: torch._weight_int8pack_mm(x, w.T.to(torch.int8), w[0]),
            "_weight_int8pack_mm.*quantised",
        ),
    ],
)
def test_what_cannot_give_float32_is_refused_by_name(multiply, words):
    model = Product(multiply).to(BF16)
    with dotwise.assign(model, {"": "highest"}), pytest.raises(TypeError, match=words), torch.no_grad():
        model(torch.randn(2, 32, dtype=BF16))


def test_a_grouped_product_that_cannot_be_compiled_in_float32_is_refused_by_name():
    model = nn.Sequential(Product(PRODUCTS["grouped"])).to(BF16)
    with (
        dotwise.assign(model, {"0": "highest"}),
        pytest.raises(Exception, match="cannot compile _grouped_mm"),
    ):
        compiled(model, "aot_eager")(torch.ones(16, 32, dtype=BF16))
    assert not tracers.dispatch_modes()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_in_16_bits_is_refused_by_name():
    model = nn.Sequential(torch.jit.script(nn.Linear(2, 2).to(BF16)))
    with dotwise.assign(model, {"*": "highest"}), pytest.raises(TypeError, match="TorchScript module Linear"):
        model(torch.ones(2, dtype=BF16))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["middle", "head"])
def test_a_call_that_is_cut_short_leaves_no_casts_behind(error, name):
    def fail(*_):
        raise error

    model, x = Lm(middle=Product(fail)).to(BF16), torch.ones(2, 2, dtype=BF16)
    with dotwise.assign(model, {name: "highest"}):
        with pytest.raises(error):
            model(x)
        assert (x @ x).dtype is BF16
        with pytest.raises(RuntimeError, match="dtype"):
            x @ x.float()


def test_a_copy_and_a_saved_model_keep_their_casts():
    model, tokens = Lm(16, 8, Block()).to(BF16).eval(), torch.arange(16)
    with dotwise.assign(model, {"middle.query": "highest", "head": "highest"}):
        expected, copied = model(tokens), deepcopy(model)
        torch.save(model, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert expected.dtype is torch.float32
    assert torch.equal(copied(tokens), expected)
    assert torch.equal(loaded(tokens), expected)


@pytest.mark.parametrize("multiply", ["@", "linear", "mm", "custom"])
def test_a_product_on_our_kernels_saves_no_float32_copy_of_a_16_bit_operand(monkeypatch, kernels, multiply):
    if kernels.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    ways = PRODUCTS | {"linear": lambda x, w: F.linear(x, w.T, w.new_zeros(24)), "mm": torch.mm}
    model, saved = nn.Sequential(Product(ways[multiply])).to(kernels, BF16), []
    x, gradient = (
        torch.randn(72, 32, device=kernels).to(BF16).requires_grad_(),
        torch.randn(72, 24, device=kernels),
    )
    with dotwise.assign(model, {"0": "fp16x3"}):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
            result = model(x)
        result.backward(gradient)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(x[:, :8])
    assert (result.dtype, saved) == (torch.float32, [BF16, BF16])
    assert_float32(result, x, model[0].weight)
    assert_float32(x.grad, gradient, model[0].weight.T)
    assert_float32(model[0].weight.grad, x.T, gradient)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "inductor"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_large_head_runs_on_our_kernels_and_keeps_float32s_bound(fast, taken, autocast, backend):
    dtype = torch.float32 if autocast else BF16
    model = Lm(4096, 1024).to("cuda", dtype)
    x = torch.randn(2048, 1024, device="cuda", dtype=dtype, requires_grad=True)
    gradient = torch.randn(2048, 4096, device="cuda")
    with dotwise.assign(model, {"head": "highest"}), torch.autocast("cuda", BF16, enabled=autocast):
        logits = compiled(model, backend)(x)
        logits.backward(gradient)
    # The drop-in sees only float32 operands. Those of 16 bits reach the kernels with no copies.
    assert backend or [scheme for _, scheme in taken] == ["fp16x3"] * 3 * autocast
    assert logits.dtype is torch.float32
    assert_float32(logits, x, model.head.weight.T)
    assert_float32(x.grad, gradient, model.head.weight)
    assert_float32(model.head.weight.grad, gradient.T, x)


class WithAutocast(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[1.0, 0], [1, 1]]))

    def forward(self, x):
        with torch.autocast("cpu", BF16):
            return x @ self.weight.T


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_float32_module_that_opens_its_own_autocast_block_keeps_float32(checkpointed):
    model, x = nn.Sequential(WithAutocast(), WithAutocast()), torch.tensor([[16, 2**-5]], requires_grad=True)
    with dotwise.assign(model, {"0": "highest"}):
        found = checkpoint(model[0], x, use_reentrant=False) if checkpointed else model[0](x)
        found.sum().backward()
        assert (found.tolist(), x.grad.tolist()) == ([[16, 16.03125]], [[2, 1]])
        assert model(x).dtype == BF16
