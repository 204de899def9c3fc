"""Operands of 16 bits, and of different dtypes."""

from functools import partial
from itertools import product

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dotwise
from tests.support import assert_float32

pytestmark = pytest.mark.usefixtures("cpu")

F32, BF16, F16 = DTYPES = torch.float32, torch.bfloat16, torch.float16


def operands(first, second):
    torch.manual_seed(0)
    return torch.randn(24, 96).to(first).requires_grad_(), torch.randn(96, 40).to(second).requires_grad_()


def linear(a, b, **options):
    return dotwise.linear(a, b.T, **options)


@pytest.mark.parametrize("function", [dotwise.matmul, linear])
@pytest.mark.parametrize("precision", [None, "highest", "fp16x3"])
@pytest.mark.parametrize(("first", "second"), list(product(DTYPES, repeat=2)), ids=str)
def test_sums_are_float32_and_each_gradient_is_rounded_once(function, precision, first, second):
    (a, b), gradient = operands(first, second), torch.randn(24, 40)
    with torch.autocast("cpu", enabled=precision is not None):
        result = function(a, b, precision=precision, out_dtype=F32)
    result.backward(gradient)
    assert (result.dtype, a.grad.dtype, b.grad.dtype) == (F32, first, second)
    assert_float32(result, a, b)
    assert_float32(a.grad, gradient, b.T)
    assert_float32(b.grad, a.T, gradient)


@pytest.mark.parametrize("function", [dotwise.matmul, linear])
@pytest.mark.parametrize(
    ("first", "second", "out_dtype", "expected"),
    [(BF16, BF16, None, BF16), (BF16, F16, None, F32), (F32, F16, None, F32), (F32, F32, BF16, BF16)],
)
def test_the_result_has_the_operands_dtype_or_float32_if_they_differ(
    function, first, second, out_dtype, expected
):
    a, b = operands(first, second)
    result = function(a, b, precision="fp16x3", out_dtype=out_dtype)
    assert torch.equal(result, dotwise.matmul(a.float(), b.float(), precision="fp16x3").to(expected))
    assert result.dtype is expected
    assert dotwise.explain(a, b, precision="fp16x3").scheme == "fp16x3"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bias_is_added_before_the_one_rounding(compiled):
    x, weight, bias = (
        torch.tensor([[16, 2**-5]], dtype=BF16),
        torch.ones(1, 2),
        torch.tensor([-16.0], dtype=F16),
    )
    function = (
        torch.compile(dotwise.linear, backend="aot_eager", fullgraph=True) if compiled else dotwise.linear
    )
    assert function(x, weight, bias, precision="highest", out_dtype=BF16).tolist() == [[2**-5]]


def test_at_a_scheme_a_row_has_the_same_bits_alone_and_in_a_batch():
    x, weight = torch.randn(256, 64, dtype=BF16), torch.randn(32, 64, dtype=BF16)
    alone, together = (dotwise.linear(each, weight, precision="fp16x3", out_dtype=F32) for each in (x[:1], x))
    assert torch.equal(alone, together[:1])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_that_is_summed_over_a_batch_is_rounded_once(compiled):
    a, b = (
        torch.tensor([[[256.0]], [[1.0]], [[1.0]]], dtype=BF16),
        torch.ones(1, 1, 1, dtype=BF16, requires_grad=True),
    )
    function = (
        torch.compile(dotwise.matmul, backend="aot_eager", fullgraph=True) if compiled else dotwise.matmul
    )
    function(a, b, precision="highest", out_dtype=F32).backward(
        torch.tensor([[[1 + 2.0**-8]], [[0.25]], [[0.25]]])
    )
    assert (b.grad.dtype, b.grad.item()) == (BF16, 258)


def test_a_graph_holds_the_operator_on_the_16_bit_operands_themselves():
    a, b = operands(BF16, F16)
    graph = make_fx(lambda a, b: dotwise.matmul(a, b, precision="highest"), tracing_mode="fake")(a, b).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.dotwise.matmul.default)
    assert [x.meta["val"].dtype for x in (*node.args[:2], node)] == [BF16, F16, F32]


def test_forward_mode_second_derivatives_vmap_and_out_take_mixed_operands():
    (a, b), multiply = operands(BF16, F32), partial(dotwise.matmul, precision="fp16x3")
    assert_float32(torch.func.jvp(lambda x: multiply(x, b), (a,), (a,))[1], a, b)
    assert_float32(torch.func.vmap(multiply, (0, None))(a, b), a, b)
    (first,) = torch.autograd.grad(multiply(a, b), b, gradient := torch.randn(24, 40), create_graph=True)
    assert_float32(torch.autograd.grad(first, a, b)[0], gradient, b.T)
    assert_float32(multiply(a.detach(), b.detach(), out=torch.empty(24, 40)), a, b)
    assert_float32(multiply(a.to_sparse(), b, precision="highest"), a, b)


@pytest.mark.parametrize("precision", [None, "fp16x3"])
def test_an_integer_operand_is_an_error_that_names_it(precision):
    x = torch.ones(2, 2, dtype=BF16)
    with pytest.raises(TypeError, match=r"b is torch\.int8"):
        dotwise.matmul(x, x.to(torch.int8), precision=precision)
    with pytest.raises(TypeError, match=r"weight is torch\.float64"):
        dotwise.linear(x, x.double(), precision=precision, out_dtype=F32)
