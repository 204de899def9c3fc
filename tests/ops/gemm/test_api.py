import pytest
import torch

import dotwise
from dotwise.numerics.schemes import LEVELS
from dotwise.testing import assert_matmul_close
from tests.support import NAN, assert_same_bits, setting

SHAPES = [
    ((70,), (70,)),
    ((70,), (70, 5)),
    ((3, 70), (70,)),
    ((70,), (2, 70, 5)),
    ((2, 3, 70), (70,)),
    ((2, 1, 70), (70, 5)),
    ((2, 3, 70), (70, 5)),
    ((3, 70), (2, 70, 5)),
    ((2, 1, 3, 70), (2, 70, 5)),
    ((1, 1), (1, 1)),
    ((0, 70), (70, 5)),
    ((3, 0), (0, 5)),
    ((0, 3, 70), (70, 5)),
    ((0,), (0,)),
]


@pytest.fixture
def a(device):
    return torch.randn(24, 72, device=device)


@pytest.fixture
def b(device):
    return torch.randn(72, 40, device=device)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_every_shape_of_torch_matmul(device, any_setting, shapes):
    a, b = (torch.randn(shape, device=device) for shape in shapes)
    for precision in ("highest", "fp16x3"):
        result = dotwise.matmul(a, b, precision=precision)
        assert_matmul_close(result, a, b, precision=precision)
        assert_same_bits(dotwise.matmul(a, b, precision=precision, out=torch.full_like(result, NAN)), result)


@pytest.mark.parametrize("precision", [None, *LEVELS])
def test_on_a_cpu_a_level_is_pytorchs_kernel(precision):
    a, b = torch.randn(2, 200, 200)
    assert_same_bits(dotwise.matmul(a, b, precision=precision), a @ b)


def test_expanded_and_overlapping_operands(device):
    a = torch.randn(100, device=device).unfold(0, 70, 3)
    b = torch.randn(1, 9, device=device).expand(2, 70, 9)
    assert_matmul_close(dotwise.matmul(a, b, precision="fp16x3"), a, b, precision="fp16x3")


def test_the_same_shape_at_another_alignment(device, b):
    memory = torch.randn(24 * 72 + 1, device=device)
    for a in (memory[:-1].view(24, 72), memory[1:].view(24, 72)):
        assert_matmul_close(dotwise.matmul(a, b, precision="fp16x3"), a, b, precision="fp16x3")


def test_a_lazily_negated_view_keeps_its_sign(a, b):
    negated = torch.complex(a, a).conj().imag
    assert negated.is_neg()
    assert_matmul_close(dotwise.matmul(negated, b, precision="fp16x3"), -a, b, precision="fp16x3")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64, torch.int64])
def test_a_level_hands_other_dtypes_to_pytorch(dtype):
    a, b = (9 * torch.randn(2, 8, 8)).to(dtype)
    with torch.autocast("cpu", torch.float16):
        result = dotwise.matmul(a, b, precision="highest")
    assert result.dtype == dtype
    assert torch.equal(result, a @ b)


def test_a_level_hands_sparse_and_meta_tensors_to_pytorch():
    a, b = torch.eye(4), torch.randn(4, 3)
    assert torch.equal(dotwise.matmul(a.to_sparse(), b, precision="highest"), b)
    assert dotwise.matmul(a.to("meta"), b.to("meta"), precision="highest").shape == (4, 3)


@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
@pytest.mark.parametrize("out_dtype", [torch.float16, torch.bfloat16])
def test_out_dtype_rounds_the_float32_result_once(a, b, precision, out_dtype):
    expected = dotwise.matmul(a, b, precision=precision).to(out_dtype)
    out = torch.empty_like(expected)
    assert dotwise.matmul(a, b, precision=precision, out_dtype=out_dtype, out=out) is out
    assert_same_bits(out, expected)


def test_narrow_operands_can_give_a_float32_result():
    a, b = torch.randn(2, 64, 64).bfloat16()
    assert_matmul_close(
        dotwise.matmul(a, b, precision="highest", out_dtype=torch.float32), a, b, precision="highest"
    )


@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
def test_out_may_be_strided_unaligned_or_empty(a, b, precision):
    expected = dotwise.matmul(a, b, precision=precision)
    for out in (a.new_empty(40, 24).T, a.new_empty(961)[1:].view(24, 40), a.new_empty(0)):
        assert dotwise.matmul(a, b, precision=precision, out=out) is out
        assert_same_bits(out, expected)


@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
def test_out_may_be_an_operand(device, precision):
    a, b = torch.randn(72, 72, device=device), torch.randn(72, 72, device=device)
    a[:, 0], b[0] = 1e20, 0
    before = a.clone()
    assert_matmul_close(dotwise.matmul(a, b, precision=precision, out=a), before, b, precision=precision)


def test_autograd_notices_that_out_was_overwritten(a, b):
    out = a.new_ones(24, 40)
    loss = (out * a.new_ones(1, requires_grad=True)).sum()
    dotwise.matmul(a, b, precision="fp16x3", out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
def test_an_explicit_precision_holds_under_autocast_and_pytorchs_flags(a, b, any_setting, precision):
    flag, bias = torch.get_float32_matmul_precision(), b[0]
    with torch.autocast(a.device.type, torch.bfloat16):
        product = dotwise.matmul(a, b, precision=precision)
        layer = dotwise.linear(a, b.T, bias, precision=precision)
    assert_matmul_close(product, a, b, precision=precision)
    assert_matmul_close(layer, a, b, precision=precision, c=bias)
    assert torch.get_float32_matmul_precision() == flag


def test_no_precision_follows_autocast_and_pytorchs_flags():
    a, b = torch.randn(2, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(dotwise.matmul(a, b.bfloat16()), a @ b)
        assert_same_bits(dotwise.linear(a, b), torch.nn.functional.linear(a, b))
    with setting("medium"):
        assert_same_bits(dotwise.matmul(a, b), a @ b)


@pytest.mark.parametrize("precision", [None, "fp16x3"])
@pytest.mark.parametrize(
    "shapes",
    [((2, 3, 70), (5, 70), (5,)), ((70,), (5, 70), (5,)), ((3, 70), (5, 70), (3, 1)), ((3, 70), (70,), ())],
    ids=str,
)
def test_linear_takes_the_shapes_of_pytorchs(device, shapes, precision):
    x, weight, bias = (torch.randn(shape, device=device) for shape in shapes)
    assert_matmul_close(
        dotwise.linear(x, weight, bias, precision=precision), x, weight.t(), precision="fp16x3", c=bias
    )


def test_a_strided_bias_reaches_elements_that_the_guard_rewrites(a, b):
    bias = a.new_empty(80).normal_()[::2]
    a[:9, 0], b[0], a[20, 2:] = 1e20, 0, 0
    a[20, 0] = 0
    assert_matmul_close(dotwise.linear(a, b.T, bias, precision="fp16x3"), a, b, precision="fp16x3", c=bias)
