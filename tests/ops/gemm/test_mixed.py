"""Operands of 16 bits, and of different dtypes."""

from itertools import product

import pytest
import torch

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
