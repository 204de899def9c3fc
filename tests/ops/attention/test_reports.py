"""Inputs on which other kernels of attention have been reported wrong, with their right values.

Queries and keys are zero and value j is j, unless a test says otherwise. Each also runs at a size that a
level routes, with its queries repeated.
"""

import pytest
import torch

import dotwise
from dotwise.ops.attention.call import Attention
from dotwise.ops.attention.operands import Operands
from tests.ops.attention.support import ours, with_gradients
from tests.support import on_gpu

LOWEST = torch.finfo(torch.float32).min


def operands(device, queries, keys, batch=(1, 1), size=8):
    values = torch.arange(keys, device=device).float()[:, None].expand(*batch, keys, size).contiguous()
    return [torch.zeros(*batch, queries, size, device=device), torch.zeros_like(values), values]


def assert_rows(out, *rows):
    """Float32's rounding of a weight, and of a row's total, is all that may be lost."""
    expected = out.new_tensor(rows).repeat(out.shape[-2] // len(rows))[:, None].expand_as(out)
    torch.testing.assert_close(out, expected, rtol=2.0**-22, atol=0)


@pytest.fixture(params=["scheme in operations", "scheme in kernels", on_gpu("level")])
def setup(request):
    """The device, the precision, and how to make operands for so many queries and keys."""
    device = request.getfixturevalue("cpu" if "operations" in request.param else "kernels")
    if request.param != "level":
        return device, "fp16x3", lambda queries, keys: operands(device, queries, keys)

    def routed(queries, keys):
        """With more keys, which the test must mask."""
        tensors = operands(device, 2048, 2048, (2, 8), 32)
        assert Attention(Operands(*tensors), against="fused").route("highest").engine == "triton"
        return tensors

    return device, "highest", routed


def widened(mask, tensors, masked):
    queries, keys = tensors[0].shape[-2], tensors[1].shape[-2]
    return torch.nn.functional.pad(mask, (0, keys - mask.shape[-1]), value=masked).repeat(
        queries // len(mask), 1
    )


def test_a_row_that_sees_no_key_is_zero(setup):
    device, precision, make = setup
    tensors, mask = make(2, 4), torch.tensor([[True] * 4, [False] * 4], device=device)
    out, *grads = with_gradients(ours(precision), [*tensors, widened(mask, tensors, False)])
    assert_rows(out, 1.5, 0)
    assert all(each.isfinite().all() for each in grads)


def test_the_lowest_float_masks_a_key_but_not_a_whole_row(setup):
    device, precision, make = setup
    tensors, mask = make(2, 256), torch.full((2, 256), LOWEST, device=device)
    mask[0, 128:] = 0
    out, _, _, of_values, _ = with_gradients(ours(precision), [*tensors, widened(mask, tensors, -torch.inf)])
    assert_rows(out, 191.5, 127.5)
    pairs = out.shape[-2] // 2
    assert_rows(of_values[..., :256, :], *[pairs / 256] * 128, *[pairs * 3 / 256] * 128)


def test_huge_scores_keep_their_gradient(setup):
    _, precision, make = setup
    query, key, _ = tensors = make(1, 2)
    query[..., 0], key[..., :2, 0] = 2**15, 2**15
    out, _, _, of_values = with_gradients(ours(precision), tensors, scale=1.0)
    assert_rows(out, 0.5)
    assert_rows(of_values[..., :2, :], 0.5 * query.shape[-2])


def test_a_bias_that_alone_needs_a_gradient_gets_it(setup):
    device, precision, make = setup
    tensors = make(1, 2)
    bias = widened(torch.zeros(1, 2, device=device), tensors, -torch.inf).requires_grad_()
    out = dotwise.scaled_dot_product_attention(*tensors, bias, precision=precision)
    out[0, 0, :, :8].sum().backward()
    assert_rows(bias.grad[:, :2].T, -2, 2)


@pytest.mark.parametrize("batch", [(1, 65536), (65536, 1)], ids=str)
@pytest.mark.parametrize("where", ["cpu", on_gpu("kernels")])
def test_more_heads_than_a_grid_has_rows(request, where, batch):
    out, _, _, of_values = with_gradients(
        ours("fp16x3"), operands(request.getfixturevalue(where), 1, 2, batch)
    )
    assert_rows(out, 0.5)
    assert_rows(of_values, 0.5)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("precision", "size"), [("fp16x3", 8), ("highest", 32)])
def test_a_mask_whose_offsets_pass_32_bits(kernels, precision, size):
    tensors = operands(kernels, 65600, 65600, size=size)
    out, _, _, of_values = with_gradients(
        ours(precision), [*tensors, torch.eye(65600, dtype=torch.bool, device=kernels)]
    )
    assert_rows(out, *range(65600))
    assert_rows(of_values, 1)
