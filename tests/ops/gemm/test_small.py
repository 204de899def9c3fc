"""The short way to PyTorch, and the routes of a backward pass that are compiled ahead."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import dotwise
from dotwise.hardware import devices
from dotwise.ops.gemm import api
from dotwise.ops.gemm.lookup import find_route_on, gradient_routes
from dotwise.ops.gemm.small import hand_back
from tests.support import assert_same_bits, setting

F32, BF16 = torch.float32, torch.bfloat16
H100 = devices.usual_card("sm_90")
sizes = st.integers(0, 26).map(lambda x: int(1.5**x))


@settings(max_examples=300)
@given(sizes, sizes, sizes)
def test_the_quick_test_takes_no_product_that_a_level_would_route(m, n, k):
    a, b = torch.empty(m, k, device="meta"), torch.empty(n, k, device="meta")
    taken = hand_back(a, b.T, None) is not None
    assert taken == (hand_back(a, b, None, layer=True) is not None)
    assert not (taken and find_route_on(a, b.T, None, H100).plan)


@pytest.mark.parametrize(
    "shapes", [[(300, 300), (300, 300)], [(24, 2048), (2048, 2048)], [(2, 3, 8), (8, 5)]]
)
@pytest.mark.parametrize("precision", [None, "highest"])
def test_a_small_product_gets_pytorchs_bits_with_no_route_looked_up(monkeypatch, shapes, precision):
    a, b = map(torch.randn, shapes)
    monkeypatch.setattr(api, "product", None)
    monkeypatch.setattr(api, "find_route", None)
    assert_same_bits(dotwise.matmul(a, b, precision=precision), a @ b)
    expected = torch.nn.functional.linear(a, b.T, b[0])
    assert_same_bits(dotwise.linear(a, b.T, b[0], precision=precision), expected)


@pytest.mark.parametrize("dtypes", [(BF16, F32), (F32, torch.half), (BF16, BF16)], ids=str)
def test_a_small_product_of_16_bit_operands_gets_the_upcasts_bits_with_no_route(monkeypatch, dtypes):
    a, b = (torch.randn(24, 24).to(each) for each in dtypes)
    monkeypatch.setattr(api, "find_route", None)
    monkeypatch.setattr(api, "product", None)
    assert_same_bits(dotwise.matmul(a, b, out_dtype=F32), a.float() @ b.float())
    expected = torch.nn.functional.linear(a.float(), b.float())
    assert_same_bits(dotwise.linear(a, b, out_dtype=F32), expected)


def test_the_quick_test_leaves_out_a_16_bit_result_and_a_weight_whose_copy_would_cost():
    x, weight = (torch.empty(rows, 2048, dtype=BF16, device="meta") for rows in (1, 65536))
    assert hand_back(x, x, None, F32, True) is not None
    assert hand_back(x, x, None, None, True) is hand_back(x.float(), x, None, BF16, True) is None
    assert hand_back(x, weight, None, F32, True) is None


def test_a_level_that_pytorch_might_not_keep_takes_the_long_way():
    a = torch.randn(8, 8)
    with setting("medium"):
        assert hand_back(a, a, "highest") is None
        assert hand_back(a, a, "medium") is not None
    with torch.autocast("cpu"):
        assert hand_back(a, a, "highest") is None
    assert hand_back(a, a.clone().requires_grad_(), "highest") is None


def test_the_drop_ins_scheme_does_not_reach_it(cpu):
    a = torch.randn(64, 64)
    expected = a @ a
    with dotwise.enabled("fp16x1"):
        assert_same_bits(dotwise.matmul(a, a), expected)
        assert not torch.equal(a @ a, expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_routes_that_are_compiled_ahead_are_those_of_pytorchs_backward_pass(transposed):
    x = torch.empty(8192, 1024, device="meta", requires_grad=True)
    weight = torch.empty((4096, 1024) if transposed else (1024, 4096), device="meta", requires_grad=True)
    b, seen = weight.T if transposed else weight, set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function is torch.ops.aten.mm.default:
                seen.add(find_route_on(*arguments, None, H100).problem)
            return function(*arguments, **(options or {}))

    result, route = x @ b, find_route_on(x, b, None, H100)
    with Recording():
        result.backward(torch.empty_like(result))
    assert {each.problem for each in gradient_routes(route)} == seen
