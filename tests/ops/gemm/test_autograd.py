import pytest
import torch
from torch.autograd import forward_ad

import dotwise
from dotwise.testing import assert_matmul_close
from tests.support import assert_same_bits, setting, whole


def two_orders(function, inputs):
    first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
    return *first, *torch.autograd.grad(sum(each.sum() for each in first), inputs)


@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 5)),
        ((0, 3, 4), (4, 5)),
        ((3, 0), (0, 5)),
    ],
    ids=str,
)
def test_first_and_second_derivatives_are_pytorchs(cpu, shapes, precision):
    inputs = [whole(*shape) for shape in shapes]
    ours = two_orders(lambda a, b: dotwise.matmul(a, b, precision=precision), inputs)
    torch.testing.assert_close(ours, two_orders(torch.matmul, inputs), rtol=0, atol=0)


def test_linears_derivatives_are_pytorchs_and_its_result_can_change_in_place(device):
    inputs = [whole(*shape, device=device) for shape in [(2, 3, 4), (5, 4), (5,)]]
    expected = two_orders(lambda *each: torch.nn.functional.linear(*each).relu_(), inputs)
    for precision in ("highest", "fp16x3"):
        ours = two_orders(lambda *each, p=precision: dotwise.linear(*each, precision=p).relu_(), inputs)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["fp16x3", "tf32"])
def test_derivatives_are_products_in_the_same_scheme(cpu, scheme):
    a, b, grad, probe = (x.requires_grad_() for x in torch.randn(4, 64, 64).unbind())
    result = dotwise.matmul(a, b, precision=scheme)
    a_grad, b_grad = torch.autograd.grad(result, (a, b), grad, create_graph=True)
    (second,) = torch.autograd.grad(a_grad, grad, probe)
    assert_same_bits(a_grad, dotwise.matmul(grad, b.T, precision=scheme))
    assert_same_bits(b_grad, dotwise.matmul(a.T, grad, precision=scheme))
    assert_same_bits(second, dotwise.matmul(probe, b, precision=scheme))


def test_an_explicit_level_holds_if_the_flags_change_before_the_backward_pass(device):
    a, b, grad = torch.randn(3, 64, 64, device=device)
    result = dotwise.matmul(a.requires_grad_(), b, precision="highest")
    with setting("medium"), torch.autocast(device.type, torch.bfloat16):
        result.backward(grad)
    assert_matmul_close(a.grad, grad, b.T, precision="highest")


def test_a_narrow_result_has_float32_gradients(cpu):
    a, b, grad = torch.randn(3, 64, 64)
    dotwise.matmul(a, b.requires_grad_(), precision="fp16x3", out_dtype=torch.float16).backward(grad.half())
    assert_matmul_close(b.grad, a.T, grad.half(), precision="fp16x3")


def test_a_forward_mode_tangent_is_carried_through_the_kernels(device):
    a, b, tangent = torch.randn(3, 64, 64, device=device)
    with forward_ad.dual_level():
        result = dotwise.matmul(forward_ad.make_dual(a, tangent), b, precision="fp16x3")
        assert_matmul_close(forward_ad.unpack_dual(result).tangent, tangent, b, precision="fp16x3")
