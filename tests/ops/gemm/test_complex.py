"""Products of complex64, which run as real ones."""

from functools import partial

import pytest
import torch

import dotwise
from dotwise.testing import assert_matmul_close
from tests.support import DEVICE, INF, setting

VIEWS = {
    "plain": lambda x: x,
    "conjugate": lambda x: x.conj().resolve_conj().conj(),
    "adjoint": lambda x: x.mH.contiguous().mH,
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}
"""The same values in other memory."""


def draw(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.complex64, device=device)


def assert_parts_close(actual, a, b, precision):
    """Each part is a real product of twice the depth."""
    assert actual.dtype == torch.complex64
    rows, depth = torch.cat([a.real, a.imag], -1), max(b.ndim - 2, 0)
    assert_matmul_close(actual.real, rows, torch.cat([b.real, -b.imag], depth), precision=precision)
    assert_matmul_close(actual.imag, rows, torch.cat([b.imag, b.real], depth), precision=precision)


@pytest.mark.parametrize("a_view", VIEWS)
@pytest.mark.parametrize("b_view", VIEWS)
def test_any_view_of_either_operand_keeps_the_bound(cpu, a_view, b_view):
    a, b = draw(2, 9, 40), draw(40, 7)
    assert_parts_close(dotwise.matmul(VIEWS[a_view](a), VIEWS[b_view](b), precision="fp16x3"), a, b, "fp16x3")


@pytest.mark.parametrize(
    "shapes",
    [[(40,), (40,)], [(5, 40), (40,)], [(40,), (3, 40, 1)], [(5, 1), (1, 7)], [(0, 4), (4, 3)]],
    ids=str,
)
def test_vectors_and_thin_shapes_keep_the_bound(device, shapes):
    a, b = (draw(*shape, device=device) for shape in shapes)
    assert_parts_close(dotwise.matmul(a, b, precision="fp16x3"), a, b, "fp16x3")


def test_a_batch_that_both_operands_only_repeat_keeps_the_bound(cpu):
    a, b = draw(5, 40).expand(3, -1, -1), draw(40, 7).expand(3, -1, -1)
    assert_parts_close(dotwise.matmul(a, b, precision="fp16x3"), a, b, "fp16x3")


def test_inf_in_one_part_spreads_as_the_formula_has_it(cpu):
    a, b = torch.tensor([[complex(INF, 0)]]), torch.tensor([[1 + 2j, 1 + 0j]])
    assert_parts_close(dotwise.matmul(a, b, precision="fp16x3"), a, b, "fp16x3")


def whole(*shape):
    return torch.complex(*torch.randint(-3, 4, (2, *shape)).float()).requires_grad_()


@pytest.mark.parametrize("way", ["eager", "compiled", "drop-in"])
def test_a_layers_values_and_gradients_are_pytorchs_on_whole_numbers(cpu, way):
    def ours(x, weight, bias):
        if way != "drop-in":
            return dotwise.linear(x, weight.conj(), bias, precision="bf16x3")
        return torch.nn.functional.linear(x, weight.conj(), bias)

    given, grad = (whole(2, 5, 8), whole(3, 8), whole(3)), whole(2, 5, 3).detach()
    expected = torch.nn.functional.linear(given[0], given[1].conj(), given[2])
    wanted = (expected, *torch.autograd.grad(expected, given, grad))
    with dotwise.enabled("bf16x3") if way == "drop-in" else torch.enable_grad():
        actual = (torch.compile(ours, backend="aot_eager", fullgraph=True) if way == "compiled" else ours)(
            *given
        )
        found = (actual, *torch.autograd.grad(actual, given, grad))
    assert all(map(torch.equal, found, wanted))


def test_the_drop_in_takes_them_in_every_form(cpu):
    a, c = torch.full((2, 1), 1 + 2.0**-13 + 1j), torch.ones(2, 2, dtype=torch.complex64)
    with dotwise.enabled("tf32"):
        assert (a @ a.mH == 2).all()
        assert (torch.mm(a, a.T, out=c.clone()) == 2j).all()
        assert (c.clone().addmm_(a, a.T, alpha=2, beta=3) == 3 + 4j).all()
        assert (torch.addbmm(c, a[None], a.T[None]) == 1 + 2j).all()


@pytest.mark.gpu
@pytest.mark.parametrize("view", ["plain", "adjoint"])
def test_a_large_product_and_its_gradient_are_routed_also_under_the_drop_in(fast, view):
    a, b = (VIEWS[view](x).requires_grad_() for x in draw(2, 2048, 2048, device=DEVICE))
    assert dotwise.explain(a, b).scheme == "fp16x3"
    result, theirs = dotwise.matmul(a, b), a @ b
    with dotwise.enabled():
        assert torch.equal(a @ b, result)
    assert not torch.equal(result, theirs)
    assert_parts_close(result, a, b, "highest")
    assert_parts_close(torch.autograd.grad(result, b, theirs)[0], a.mH, theirs, "highest")


@pytest.mark.gpu
def test_highest_holds_while_pytorch_is_set_to_tf32():
    a, b = draw(2, 48, 48, device=DEVICE)
    with setting("high"):
        assert_parts_close(dotwise.matmul(a, b, precision="highest"), a, b, "highest")


def test_inf_in_one_part_of_a_bias_leaves_the_other_part_alone(device):
    ones = torch.ones(2, 2, dtype=torch.complex64, device=device)
    bias, expected = torch.full_like(ones, complex(-INF, 1)), complex(-INF, 1)
    with dotwise.enabled("fp16x3"):
        assert (torch.addmm(bias, ones, ones) == expected).all()
        assert (torch.addmm(bias.conj(), ones, ones, alpha=3, beta=2) == complex(-INF, -2)).all()
        assert (torch.addmm(bias, ones, ones, out=ones.new_empty(0)) == expected).all()
    layer = partial(dotwise.linear, precision="fp16x3")
    for result in (
        layer(ones, ones, bias[0]),
        layer(ones, ones, bias),
        torch.vmap(layer)(*[ones[None]] * 2, bias[:1]),
    ):
        assert (result == expected).all()
