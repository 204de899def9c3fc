"""Outputs and gradients keep their bound, in the kernels and in PyTorch operations.

On a GPU each head size, mask and scheme compiles seven kernels, so the cases keep to few of them.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dotwise.numerics.judge import normwise
from tests.ops.attention.support import (
    assert_close,
    assert_within_bound,
    draw,
    in_float64,
    ours,
    shares,
    unfused,
    with_gradients,
)
from tests.support import LAYOUTS, assert_same_bits, on_gpu, on_oldest


@pytest.mark.parametrize("causal", [False, on_oldest(True)])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (33, 100), (100, 17), (1, 1), on_gpu(700, 901)])
def test_any_lengths_keep_the_bound(device, queries, keys, causal):
    assert_within_bound("fp16x3", draw(device, queries, keys, heads=1), is_causal=causal)


@pytest.mark.parametrize("precision", ["fp16x3", "fp16x1"])
@pytest.mark.parametrize(
    ("size", "value_size"), [(24, 80), on_gpu(64, 64), on_gpu(128, 128), on_gpu(256, 256), on_gpu(19, 162)]
)
def test_any_head_size_keeps_the_bound(device, size, value_size, precision):
    length = 300 if device.type == "cuda" else 40
    assert_within_bound(precision, draw(device, length, None, size, value_size, heads=1), is_causal=True)


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((2, 2, 36, 48), "bias"),
        ((36, 48), "bias"),
        ((2, 1, 1, 48), "boolean"),
        on_oldest((1, 2, 36, 1), "boolean"),
        ((2, 2, 36, 45), "bias"),
    ],
    ids=str,
)
def test_masks_broadcast_and_a_bias_gets_its_gradient(device, shape, kind):
    tensors, grad = draw(device, 36, max(shape[-1], 45), batch=(2,)), torch.randn(2, 2, 36, 32, device=device)
    mask = torch.randn(shape, device=device)
    mask = mask > -0.5 if kind == "boolean" else mask.masked_fill(mask < -1, -torch.inf)
    assert_within_bound("fp16x3", [*tensors, mask], grad)
    if kind == "bias":
        found, exact = (
            with_gradients(ours("fp16x3"), [*tensors, mask], grad),
            in_float64([*tensors, mask], grad),
        )
        assert_close(found, exact)


def test_a_mask_may_have_any_strides(device):
    assert_within_bound("fp16x3", [*draw(device, 36, 45), torch.randn(1, 2, 45, 36, device=device).mT])


@pytest.mark.parametrize("batch", [(1,), (2, 2)], ids=str)
def test_query_heads_share_key_heads_in_four_and_five_dimensions(device, batch):
    assert_within_bound("fp16x3", draw(device, 20, 24, heads=4, key_heads=2, batch=batch), is_causal=True)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 4.0, 1e-41])
def test_any_scale_holds(device, scale):
    assert_within_bound("fp16x3", draw(device, 40, heads=1), scale=scale, is_causal=True)


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"plain"}))
def test_strides_change_no_bit(device, layout):
    tensors, grad = draw(device, 20), torch.randn(1, 2, 20, 32, device=device)
    expected = with_gradients(ours("fp16x3"), tensors, grad)
    found = with_gradients(ours("fp16x3"), list(map(LAYOUTS[layout], tensors)), LAYOUTS[layout](grad))
    for x, y in zip(found, expected, strict=True):
        assert_same_bits(x.contiguous(), y.contiguous())


def test_slices_of_one_projection_are_read_in_place(device):
    assert_within_bound("fp16x3", list(torch.randn(2, 20, 3, 2, 32, device=device).permute(2, 0, 3, 1, 4)))


@pytest.mark.parametrize("precision", ["fp16x3", on_gpu("fp16x1")])
def test_dropout_drops_the_same_weights_in_both_passes(device, precision):
    assert_within_bound(precision, draw(device, 70, heads=2, key_heads=1), dropout_p=0.3, is_causal=True)


def test_dropout_is_even_and_independent_and_follows_the_generator(device):
    """With equal scores and an identity for the values, the output is the kept weights."""
    zeros, identity = (
        torch.zeros(1, 4, 256, 32, device=device),
        torch.eye(32, device=device).expand(1, 4, -1, -1),
    )

    def kept(seed):
        torch.manual_seed(seed)
        return ours("fp16x3")(zeros, zeros[:, :, :32], identity, dropout_p=0.25)

    first = kept(0)
    assert_same_bits(first.contiguous(), kept(0).contiguous())
    assert set((first * 32 * 0.75).round(decimals=5).unique().tolist()) == {0, 1}
    x = ((first > 0).double() - 0.75) / (0.25 * 0.75) ** 0.5
    others = [x.roll(1, axis) for axis in (1, 2, 3)] + [
        ((kept(1) > 0).double() - 0.75) / (0.25 * 0.75) ** 0.5
    ]
    # Each mean has unit variance over so many terms, if the draws are independent.
    assert all(abs(each.mean()) < 5 / x.numel() ** 0.5 for each in (x, *(x * y for y in others)))


def test_dropping_everything_gives_zeros(device):
    assert not any(x.any() for x in with_gradients(ours("fp16x3"), draw(device, 20), dropout_p=1.0))


def test_the_same_call_gives_the_same_bits(kernels):
    tensors = draw(kernels, 2000 if kernels.type == "cuda" else 40, heads=4, key_heads=1)
    runs = [with_gradients(ours("fp16x3"), tensors, is_causal=True, enable_gqa=True) for _ in range(2)]
    for x, y in zip(*runs, strict=True):
        assert_same_bits(x.contiguous(), y.contiguous())


def test_the_error_is_no_larger_than_that_of_unfused_float32(device):
    tensors = draw(device, 1024 if device.type == "cuda" else 128, size=64, heads=1)
    grad = torch.randn_like(tensors[0])
    exact = in_float64(tensors, grad)
    found, theirs = (with_gradients(each, tensors, grad) for each in (ours("fp16x3"), unfused))
    # A tensor core truncates as it adds, and a CPU's float32 keeps many short sums apart.
    assert normwise(found, exact) < 1.5 * normwise(theirs, exact)


def test_the_judge_agrees_with_pytorch_and_can_fail(cpu):
    tensors = [*draw(cpu, 50, 60, heads=4, key_heads=2), torch.randn(1, 4, 50, 60)]
    assert max(shares("ieee", tensors, attend=unfused)) < 1
    assert shares("fp16x3", tensors, attend=ours("fp16x1"))[0] > 1
    assert (
        min(
            shares(
                "fp16x3", tensors, attend=lambda *x, **y: unfused(*map(torch.Tensor.bfloat16, x), **y).float()
            )
        )
        > 1
    )


@given(st.data())
@settings(max_examples=25)
def test_drawn_calls_keep_the_bound_in_pytorch_operations(cpu, monkeypatch, data):
    monkeypatch.setattr("dotwise.ops.attention.unfused.SCORES", 1)
    queries, keys, size, value_size = (data.draw(st.integers(1, 50)) for _ in range(4))
    group, spread = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([0, 1, 4]))
    torch.manual_seed(queries)
    query, key, value = draw(cpu, queries, keys, size, value_size, 2 * group, 2)
    tensors = [query, key, value * (spread * torch.randn_like(value)).exp()]
    options = {"is_causal": data.draw(st.booleans()), "dropout_p": data.draw(st.sampled_from([0, 0.5]))}
    assert_within_bound(data.draw(st.sampled_from(["fp16x3", "fp16x1"])), tensors, **options)
