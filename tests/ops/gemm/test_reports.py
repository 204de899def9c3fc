"""Inputs on which users of other libraries have reported wrong results."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import dotwise
from dotwise.hardware import toolchain
from dotwise.testing import assert_matmul_close
from tests.support import DEVICE, INF, assert_same_bits, on_gpu, setting


@pytest.fixture(
    params=[
        ("cpu", "highest", "medium"),
        ("cpu", "fp16x3", "medium"),
        ("levels", "highest", "medium"),
        ("kernels", "fp16x3", "highest"),
        on_gpu(("levels", "highest", "highest")),
    ],
    ids="-".join,
)
def multiply(request):
    """Of CPU tensors, by a route of our own. Only a GPU with PyTorch at float32 may hand the call back."""
    where, precision, level = request.param
    device = request.getfixturevalue(where)

    def product(a, b):
        a, b = a.to(device), b.to(device)
        route = dotwise.explain(a, b, precision=precision).route
        assert route != "torch" or precision == level
        if route == "triton" and device.type == "cpu" and (a.numel() * b.shape[-1] > 2**23):
            pytest.skip("too large for Triton's interpreter")
        return dotwise.matmul(a, b, precision=precision).cpu()

    with setting(level):
        yield product


LARGE = 2048 if DEVICE.type == "cuda" else 160


@pytest.mark.parametrize("n", [46, 130, 1024])
def test_the_identity_times_whole_numbers_is_exact(multiply, n):
    b = torch.arange(n * n).float().view(n, n)
    assert_same_bits(multiply(torch.eye(n), b), b)


@pytest.mark.parametrize("shape", [(128, 3), (LARGE, LARGE)])
def test_times_the_identity_keeps_every_bit(multiply, shape):
    a = torch.randn(shape)
    assert_same_bits(multiply(a, torch.eye(shape[1])), a)


def test_rotary_angles_are_the_elementwise_product(multiply):
    frequencies = (10000 ** -torch.linspace(0, 1, 64))[None, :, None].expand(2, 64, 1)
    positions = torch.arange(8192 - 4 * LARGE, 8192).float().expand(2, 1, -1)
    assert_same_bits(multiply(frequencies, positions), frequencies * positions)


def test_a_row_has_the_same_bits_whatever_rows_come_with_it(device):
    k = 256 if device.type == "cpu" and toolchain.interpreting() else 4096
    a, b = torch.randn(512, k, device=device), torch.randn(k, 256, device=device)
    first, *others = (dotwise.matmul(a[:m], b, precision="fp16x3")[0] for m in (1, 10, 512))
    for other in others:
        assert_same_bits(other, first)


def test_inf_times_one_is_inf(multiply):
    assert multiply(*torch.tensor([[[INF]], [[1.0]]])).item() == INF


def test_inf_inside_a_large_product_stays_inf(multiply):
    a, b = torch.randn(LARGE, LARGE), torch.ones(LARGE, LARGE)
    a[77, 5] = INF
    result = multiply(a, b)
    assert (result[77] == INF).all()
    assert result.isfinite().sum() == LARGE * (LARGE - 1)


def test_an_outlier_meeting_a_zero_keeps_the_small_term(multiply):
    a, b = torch.zeros(LARGE, LARGE), torch.ones(LARGE, LARGE)
    a[:, 0], a[:, 1], b[0] = 1e12, 1.2345678, 0
    assert_same_bits(multiply(a, b), torch.full_like(a, 1.2345678))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("precision", ["highest", "fp16x3"])
def test_a_result_of_more_than_2_to_the_31_elements_has_its_last_rows(any_setting, precision):
    a, b = torch.randn(32769, 64, device=DEVICE), torch.randn(64, 65536, device=DEVICE)
    assert_matmul_close(dotwise.matmul(a, b, precision=precision)[-130:], a[-130:], b, precision=precision)


def test_each_of_100000_batches_is_right(multiply):
    a, b = torch.randn(100_000, 3, 8), torch.randn(100_000, 8, 5)
    assert_matmul_close(multiply(a, b), a, b, precision="fp16x3")


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_give_pytorchs_result(layout, precision):
    weight, bias, parts = torch.randn(5, 4), torch.randn(5), [torch.randn(2, 4), torch.randn(3, 4)]
    x = torch.nested.nested_tensor(parts, layout=layout)
    other = weight.T if layout is torch.jagged else torch.nested.nested_tensor([weight.T] * 2)
    pairs = [
        (dotwise.matmul(x, other, precision=precision), x @ other),
        (dotwise.linear(x, weight, bias, precision=precision), torch.nn.functional.linear(x, weight, bias)),
    ]
    assert all(all(map(torch.equal, ours.unbind(), theirs.unbind())) for ours, theirs in pairs)
    assert dotwise.explain(x, other, precision=precision).route == "torch"
    with setting("medium"):
        wide = dotwise.linear(x, weight, precision="highest")
    assert_same_bits(wide[1], (parts[1].double() @ weight.double().T).float())
    with pytest.raises(TypeError, match="not a nested tensor"):
        dotwise.matmul(x, other, precision="fp16x3")
    with pytest.raises(TypeError, match="out= cannot take"):
        dotwise.matmul(x, other, out=torch.empty(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("shapes", [[(3, 4), (4, 2)], [(4,), (4, 2)], [(2, 3, 4), (4,)]], ids=str)
@pytest.mark.parametrize("counted", [False, True])
def test_a_result_made_without_gradients_can_have_one_with_them_added_in_place(
    device, counted, shapes, dtype
):
    a, b = (torch.ones(shape, dtype=dtype, device=device) for shape in shapes)
    # Under a dispatch mode the call goes through the operator.
    with torch.no_grad(), FlopCounterMode(display=False) if counted else nullcontext():
        result = dotwise.matmul(a, b, precision="fp16x3")
    result += (extra := torch.ones_like(result, requires_grad=True))
    assert (result == 5).all()
    assert (torch.autograd.grad(result, extra, torch.ones_like(result))[0] == 1).all()
