"""The function's arguments, errors and precisions, and PyTorch's features around it."""

import io

import pytest
import torch
from torch import func
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dotwise
from dotwise.numerics.judge import normwise
from dotwise.ops.attention import custom_op
from dotwise.ops.attention.arguments import Arguments
from dotwise.ops.attention.baselines import find_baseline, guess_baseline
from tests.ops.attention.support import CLOSE, assert_close, draw, in_float64, ours, unfused, with_gradients
from tests.support import DEVICE, setting

SHAPES = {
    "two dimensions": [(5, 8), (6, 8), (6, 3)],
    "three": [(2, 5, 8), (2, 6, 8), (2, 6, 8), (6,)],
    "five": [(2, 3, 2, 5, 8), (2, 3, 2, 6, 8), (2, 3, 2, 6, 8), (2, 1, 2, 5, 6)],
    "six": [(2, 3, 2, 2, 5, 8), (2, 3, 2, 2, 6, 8), (2, 3, 2, 2, 6, 8), (3, 1, 1, 5, 6)],
    "keys for all": [(2, 4, 5, 8), (6, 8), (1, 1, 6, 8)],
    "queries for all": [(1, 5, 8), (2, 3, 6, 8), (2, 3, 6, 4)],
    "values that add a batch": [(2, 5, 8), (2, 6, 8), (3, 1, 6, 8)],
    "grouped": [(2, 6, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8)],
    "grouped unlike": [(2, 6, 5, 8), (2, 2, 6, 8), (2, 3, 6, 8)],
    "plain": [(2, 3, 5, 8)] * 3,
}


@pytest.mark.parametrize("name", SHAPES)
def test_attention_takes_pytorchs_shapes_and_gives_its_strides(cpu, name):
    tensors, options = [torch.randn(each) for each in SHAPES[name]], {"enable_gqa": "grouped" in name}
    found = with_gradients(ours("fp16x3"), tensors, **options)
    assert_close(found, in_float64(tensors, **options))
    assert found[0].stride() == functional.scaled_dot_product_attention(*tensors, **options).stride()


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_the_guess_at_pytorchs_path_is_right_here(name, dropout):
    tensors = [torch.randn(each, device=DEVICE) for each in SHAPES[name]]
    given = Arguments(*tensors, dropout_p=dropout, enable_gqa="grouped" in name)
    assert guess_baseline(given, DEVICE.type) == find_baseline(given)


@pytest.mark.parametrize(
    "shapes", [[(0, 5, 8)] * 3, [(2, 0, 8), (2, 6, 8), (2, 6, 8)], [(2, 5, 8), (2, 0, 8), (2, 0, 8)]]
)
def test_empty_tensors_give_pytorchs_result(shapes):
    tensors = [torch.randn(each, device=DEVICE) for each in shapes]
    assert torch.equal(ours("fp16x3")(*tensors), functional.scaled_dot_product_attention(*tensors))


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_pytorchs_causal_biases_are_masks_too(cpu, make):
    tensors = draw(cpu, 5, 9)
    assert_close(
        [ours("fp16x3")(*tensors, make(5, 9))], [unfused(*(x.double() for x in tensors), make(5, 9))]
    )


X = torch.ones(1, 4, 5, 8)
MISTAKES = [
    (TypeError, "value must be a torch.Tensor", {"value": None}),
    (TypeError, "attn_mask must be a torch.Tensor", {"attn_mask": True}),
    (TypeError, "is_causal must be a bool", {"is_causal": 1}),
    (TypeError, "scale must be a number", {"scale": "1"}),
    (TypeError, "key is torch.float64", {"key": X.double()}),
    (TypeError, "attn_mask must be torch.bool or torch.float32, not torch.int64", {"attn_mask": X.long()}),
    (ValueError, "value is on meta", {"value": X.to("meta")}),
    (ValueError, "attn_mask is on meta", {"attn_mask": X.to("meta")}),
    (ValueError, "dropout_p must be from 0 to 1, not 1.5", {"dropout_p": 1.5}),
    (ValueError, r"query has shape \(8,\)", {"query": X[0, 0, 0]}),
    (ValueError, "size 8 but key has 7", {"key": X[..., :7]}),
    (ValueError, "key has 5 tokens but value has 4", {"value": X[:, :, :4]}),
    (ValueError, "key's batch and heads.*enable_gqa=True", {"key": X[:, :2]}),
    (ValueError, "value's 3 heads must divide query's 4", {"value": X[:, :3], "enable_gqa": True}),
    (ValueError, r"attn_mask of shape \(1, 4, 5, 8\)", {"attn_mask": X}),
    (ValueError, "attn_mask cannot be given with is_causal", {"attn_mask": X[..., :5], "is_causal": True}),
    (ValueError, "unknown precision 'fp8'", {"precision": "fp8"}),
    (ValueError, "fp16x3 and fp16x1, and not 'tf32x3'", {"precision": "tf32x3"}),
]


@pytest.mark.parametrize("precision", [None, "fp16x3"])
@pytest.mark.parametrize(("error", "words", "change"), MISTAKES)
def test_an_error_names_the_argument(error, words, change, precision):
    with pytest.raises(error, match=words):
        dotwise.scaled_dot_product_attention(
            **{"query": X, "key": X, "value": X, "precision": precision} | change
        )


@pytest.mark.parametrize(
    ("x", "error", "words"), [(X.double(), TypeError, "float64"), (torch.ones(2, 260), ValueError, "260")]
)
def test_what_a_scheme_refuses_a_level_hands_to_pytorch(x, error, words):
    with pytest.raises(error, match=words):
        ours("fp16x3")(x, x, x)
    assert torch.equal(ours("highest")(x, x, x), functional.scaled_dot_product_attention(x, x, x))


def test_a_level_holds_against_the_flags_and_autocast_and_none_follows_them():
    tensors = draw(DEVICE, 64, batch=(1, 1))
    with setting("medium"):
        assert_close(with_gradients(ours("highest"), tensors), in_float64(tensors))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert ours(None)(*tensors).dtype == torch.bfloat16
        found = [ours(each)(*tensors) for each in ("highest", "fp16x3")]
    assert_close(found, in_float64(tensors)[:1] * 2)


def test_the_output_of_an_unfused_call_may_be_changed_in_place(device):
    tensors = draw(device, 20, batch=(1, 1))
    found = with_gradients(lambda *x: ours("fp16x3")(*x).mul_(2), tensors)
    assert_close(found, [2 * each for each in in_float64(tensors)])


@pytest.fixture
def where(request):
    """The GPU if there is one. The interpreter would add only time."""
    return DEVICE if DEVICE.type == "cuda" else request.getfixturevalue("cpu")


def second_derivatives(attend, x, bias):
    x, bias = x.clone().requires_grad_(), bias.clone().requires_grad_()
    first = torch.autograd.grad(attend(x, x, x, bias).sin().sum(), (x, bias), create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), (x, bias))


def tangents(attend, x, bias):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        return [torch.autograd.forward_ad.unpack_dual(attend(dual, x, x, bias)).tangent]


def batched_gradients(attend, x, bias):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(
        attend(x, x, x, bias), x, torch.stack([x, x.cos()]).detach(), is_grads_batched=True
    )


TRANSFORMS = {
    "second derivatives": second_derivatives,
    "forward mode": tangents,
    "batched gradients": batched_gradients,
    "vmap of grad": lambda attend, x, bias: [
        func.vmap(func.grad(lambda y: attend(y, y, y, bias).sin().sum()))(x)
    ],
    "hessian": lambda attend, x, bias: [func.hessian(lambda y: attend(x, x, x, y).sin().sum())(bias)],
}


@pytest.mark.parametrize("way", ["function", "drop-in"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_further_derivatives_and_transforms_work_as_on_the_unfused_path(where, transform, way):
    x, bias = torch.randn(2, 1, 1, 1, 6, 32, device=where) / 2, torch.randn(6, 6, device=where)
    exact = transform(unfused, x.double(), bias.double())
    if way == "function":
        found = transform(ours("fp16x3"), x, bias)
    else:
        with dotwise.enabled("fp16x3"):
            found = transform(functional.scaled_dot_product_attention, x, bias)
    assert_close(found, exact)


def test_a_graph_of_the_gradient_has_the_dropout_of_the_forward_pass(device):
    tensors = [x.requires_grad_() for x in draw(device, 20)]
    loss = ours("fp16x3")(*tensors, dropout_p=0.5).sin().sum()
    assert_close(torch.autograd.grad(loss, tensors, create_graph=True), torch.autograd.grad(loss, tensors))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(where, reentrant):
    def gradient(run):
        torch.manual_seed(1)
        x = draw(where, 20)[0].requires_grad_()
        run(lambda y: ours("fp16x3")(y, y, y, dropout_p=0.5), x).sum().backward()
        return x.grad

    assert torch.equal(
        gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), gradient(lambda f, x: f(x))
    )


@pytest.mark.parametrize("precision", ["fp16x1", "highest"])
def test_attention_compiles_whole_with_dynamic_shapes(where, precision):
    compiled = torch.compile(ours(precision), backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (20, 45):
        tensors = [*draw(where, length, heads=4, key_heads=2), torch.randn(length, length, device=where)]
        found, expected = (
            with_gradients(each, tensors, enable_gqa=True) for each in (compiled, ours(precision))
        )
        assert_close(found, expected)


def test_an_exported_graph_holds_the_operator_and_can_be_saved(where):
    class Model(torch.nn.Module):
        def forward(self, x):
            return dotwise.scaled_dot_product_attention(x, x, x, is_causal=True, precision="fp16x1")

    x = draw(where, 20)[0]
    torch.export.save(torch.export.export(Model(), (x,)), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert "dotwise.attention" in str(loaded.graph)
    assert torch.equal(loaded.module()(x), Model()(x))
    assert normwise([Model()(x)], in_float64([x] * 3, is_causal=True)[:1]) > CLOSE


def test_the_operators_pass_pytorchs_checks_and_count_their_flops(where):
    tensors = [x.requires_grad_() for x in (*draw(where, 20), torch.randn(1, 1, 20, 20, device=where))]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(
        custom_op.forward, (*tensors, None, 0.0, False, None, True, "fp16x3"), test_utils=checks
    )
    with FlopCounterMode(display=False) as counter:
        with_gradients(ours("fp16x3"), tensors[:3])
    assert counter.get_total_flops() == (2 + 5) * 2 * 2 * 20 * 20 * 32
