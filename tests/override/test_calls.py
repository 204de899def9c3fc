"""Each operator, in each form, gives what PyTorch's does: values, strides, versions and errors."""

import pytest
import torch
from torch.nn import functional

import dotwise
from dotwise.testing import assert_matmul_close
from tests.support import NAN, assert_same_bits, on_gpu, whole

SHAPES = {
    "mm": [(5, 8), (8, 3)],
    "bmm": [(2, 5, 8), (2, 8, 3)],
    "addmm": [(5, 3), (5, 8), (8, 3)],
    "baddbmm": [(2, 5, 3), (2, 5, 8), (2, 8, 3)],
    "addbmm": [(5, 3), (2, 5, 8), (2, 8, 3)],
}
OUTS = {
    "none": lambda like: None,
    "plain": torch.empty_like,
    "empty": lambda like: like.new_empty(0),
    "transposed": lambda like: torch.empty_like(like.mT.contiguous()).mT,
}


def both(function):
    """Its results under the drop-in, and without."""
    with dotwise.enabled("fp16x3"):
        ours = function()
    return ours, function()


@pytest.mark.parametrize("out", OUTS)
@pytest.mark.parametrize("name", SHAPES)
def test_an_operator_gives_pytorchs_values_strides_and_version(device, taken, name, out):
    tensors = [whole(*shape, device=device).detach() for shape in SHAPES[name]]
    options = {"alpha": -2, "beta": 0.5} if "add" in name else {}
    like = getattr(torch, name)(*tensors)
    ours, theirs = both(lambda: getattr(torch, name)(*tensors, **options, out=OUTS[out](like)))
    assert torch.equal(ours, theirs)
    assert (ours.stride(), ours._version > 0) == (theirs.stride(), theirs._version > 0)
    assert taken == [(name, "fp16x3")]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["addmm", "baddbmm", "addbmm"])
def test_an_in_place_form_changes_its_own_tensor(device, taken, name, transposed):
    c, a, b = (whole(*shape, device=device).detach() for shape in SHAPES[name])
    c = c.mT.contiguous().mT if transposed else c
    expected = getattr(torch, name)(c, a, b, beta=3)
    with dotwise.enabled("fp16x3"):
        assert getattr(c, f"{name}_")(a, b, beta=3) is c
    assert torch.equal(c, expected)
    assert taken == [(name, "fp16x3")]


@pytest.mark.parametrize("shape", [(), (3,), (1,), (5, 1), (2, 1, 3), (2, 5, 1), (1, 5, 3)], ids=str)
def test_a_bias_broadcasts_though_the_batch_folds_into_the_rows(device, shape):
    c, a, b = (whole(*each, device=device) for each in (shape, (2, 5, 8), (8, 3)))
    assert torch.equal(*both(lambda: torch.baddbmm(c, a, b.expand(2, -1, -1))))


@pytest.mark.parametrize("name", ["addmm", "baddbmm", "addbmm"])
def test_a_beta_of_zero_ignores_nan(device, taken, name):
    c, a, b = (whole(*shape, device=device).detach() for shape in SHAPES[name])
    ours, theirs = both(lambda: getattr(torch, name)(c * NAN, a, b, beta=0, alpha=2))
    assert torch.equal(ours, theirs)
    assert taken


def test_an_out_of_another_shape_is_resized_with_pytorchs_warning(device):
    a, out = torch.ones(2, 2, device=device), torch.empty(7, device=device)
    with dotwise.enabled("fp16x3"), pytest.warns(UserWarning, match="resized"):
        torch.mm(a, a, out=out)
    assert torch.equal(out, 2 * a)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.double() @ x.double(),
        lambda x: x.bfloat16() @ x.bfloat16(),
        lambda x: x.cdouble() @ x.cdouble().conj(),
        lambda x: x.to_sparse() @ x,
        lambda x: x[:, :0] @ x[:0],
        lambda x: torch.addmm(x, x * NAN, x, alpha=0).nan_to_num(),
    ],
)
def test_what_is_not_a_float32_product_stays_pytorchs(device, taken, function):
    x = torch.randn(8, 8, device=device)
    assert torch.equal(*both(lambda: function(x)))
    assert not taken


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.mm(x, x[:3]),
        lambda x: torch.mm(x, x[0]),
        lambda x: torch.mm(x, x[0, 0]),
        lambda x: torch.mm(x, x.double()),
        lambda x: torch.mm(x, x, out=x.double()),
        lambda x: torch.bmm(x[None], x.expand(2, -1, -1)),
        lambda x: torch.addmm(x[:3], x, x),
        lambda x: torch.addmm(x[None], x, x),
        lambda x: torch.addmm(x, x, x, alpha=1j),
        lambda x: x[0].clone().addmm_(x, x),
    ],
)
def test_a_wrong_call_raises_pytorchs_own_error(device, function):
    def message():
        with pytest.raises((RuntimeError, IndexError)) as error:
            function(torch.ones(4, 4, device=device))
        return error.type, str(error.value).splitlines()[0]

    ours, theirs = both(message)
    assert ours == theirs


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a @ b,
        lambda a, b: functional.linear(a, b.T, b.new_zeros(64)),
        lambda a, b: torch.einsum("ij,jk->ik", a, b),
        lambda a, b: torch.tensordot(a, b, 1),
    ],
)
def test_what_is_built_on_the_operators_follows_forward_and_backward(device, function):
    a, b, grad = torch.randn(3, 64, 64, device=device)
    with dotwise.enabled("fp16x3"):
        result = function(a.requires_grad_(), b)
        result.backward(grad)
    assert_same_bits(result, dotwise.matmul(a, b, precision="fp16x3"))
    assert_same_bits(a.grad, dotwise.matmul(grad, b.T, precision="fp16x3"))
    assert_matmul_close(result, a, b, precision="fp16x3")


def test_addbmm_takes_contiguous_factors_at_any_address(device, taken):
    a, b = (whole(1 + 64, device=device).detach()[1:].view(1, 8, 8) for _ in "ab")
    assert torch.equal(*both(lambda: torch.addbmm(a[0], a, b)))
    assert taken


def test_cdist_follows(device, taken):
    x, y = (whole(40, 64, device=device).detach() for _ in range(2))
    assert torch.equal(*both(lambda: torch.cdist(x, y)))
    assert taken


def test_the_diagonal_of_cdist_with_itself_is_float32s_own(device):
    x = torch.randn(1024, 64, device=device)
    expected = torch.cdist(x, x)
    with dotwise.enabled():
        assert_same_bits(torch.cdist(x, x), expected)


@pytest.mark.parametrize("out", ["none", "plain", "empty"])
@pytest.mark.parametrize("gelu", [False, True])
def test_a_layer_with_its_activation_is_taken_and_has_that_devices_activation(device, taken, gelu, out):
    c, a, b = whole(16, device=device).detach(), *(whole(16, 16, device=device).detach() / 4 for _ in "ab")
    options = {"use_gelu": gelu} | ({} if out == "none" else {"out": OUTS[out](a)})
    ours, theirs = both(lambda: torch._addmm_activation(c, a, b, **options).clone())
    # The two kinds of GELU differ by up to 5e-4, and two kernels of one kind by the hardware's tanh at most.
    assert (ours - theirs).abs().max() <= 2.0**-15 * gelu
    assert taken == [("addmm", "fp16x3")]


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_every_product_of_the_encoder_layers_fast_path_is_taken(cpu, taken, activation):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True).eval()
    with torch.no_grad(), dotwise.enabled("fp16x3"):
        layer(torch.randn(2, 5, 16))
    # Four linear layers, and attention's two products.
    assert [name for name, _ in taken].count("bmm") == 2
    assert len(taken) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_the_form_with_an_out_dtype_is_taken_for_float32(taken, name):
    tensors = [whole(*shape, device="cuda").detach() for shape in SHAPES[name]]
    assert torch.equal(*both(lambda: getattr(torch, name)(*tensors, out_dtype=torch.float32)))
    assert taken == [(name, "fp16x3")]


@pytest.mark.parametrize(("value", "alpha"), [(2.0**64, 2.0**-20), (2.0**-80, 2.0**60)])
@pytest.mark.parametrize("where", ["cpu", on_gpu("cuda")])
def test_alpha_brings_a_product_back_into_range_where_pytorchs_does(cpu, taken, where, value, alpha):
    x = torch.full((1, 64, 64), value, device=where)
    ours, theirs = both(lambda: torch.baddbmm(x, x, x, alpha=alpha, beta=0))
    assert taken
    assert (ours == (64 * value**2 * alpha if where == "cpu" else theirs)).all()
