"""The kernels on 16-bit operands, and on float32 ones whose low pieces are zero."""

from dataclasses import replace

import pytest
import torch

import dotwise
from tests.support import (
    DEVICE,
    INF,
    assert_float32,
    assert_same_bits,
    assert_within_hosts_bound,
    get_plan,
    on_gpu,
    run_plan,
)

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def awkward(rows, k, dtype):
    """Rows of which one is faint, one subnormal, one a single term and one infinite."""
    x, info = torch.randn(rows, k, device=DEVICE), torch.finfo(dtype)
    x[1, 0], x[1, 1:] = 2.0**15, x[1, 1:] * 2.0**-22
    x[2] *= info.smallest_normal / 4
    x[3, 1:], x[4, 5] = 0, INF
    return x.to(dtype)


@pytest.mark.parametrize(
    ("name", "first", "second", "across"),
    [
        ("presplit", BF16, F16, False),
        ("small", F32, BF16, True),
        ("streamed-split-k", F16, F32, True),
        ("fma", BF16, F16, False),
        on_gpu("recompute", F16, BF16, True),
        on_gpu("hopper-wide", BF16, F32, True),
        on_gpu("hopper-short", BF16, F32, True),
        on_gpu("hopper-both", BF16, F16, True),
    ],
    ids=str,
)
def test_an_operand_of_16_bits_gives_the_bits_of_its_float32_copy(kernels, name, first, second, across):
    a, b = awkward(136, 200, first), awkward(72, 200, second)
    b[1:, 0] = 0
    a, b = (x.T.contiguous().T if across else x for x in (a, b))
    found, expected = run_plan(plan := get_plan(name), a, b.T), run_plan(plan, a.float(), b.float().T)
    assert_same_bits(found.nan_to_num(), expected.nan_to_num())
    assert_within_hosts_bound(found, a, b.T, plan.scheme.name)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("small", BF16, F32),
        ("swapped", F16, BF16),
        on_gpu("hopper", BF16, BF16),
        on_gpu("hopper-wide", BF16, F32),
        on_gpu("hopper-192-swapped", BF16, F32),
        on_gpu("hopper-both", F32, F16),
    ],
    ids=str,
)
def test_a_kernel_without_the_low_pieces_of_16_bits_leaves_their_faint_values_to_the_guard(
    kernels, name, first, second
):
    """Beside 2^15 one piece loses these values, in a sum that the guard of two pieces would accept."""
    a, b = awkward(136, 200, first), awkward(72, 200, second)
    faint, other = (a, b) if first is not F32 else (b, a)
    other[:, 0], faint[5] = 0, 2.0**-18 * (1 + 2.0**-7) if faint.dtype is BF16 else 2.0**-24
    other[5, 1:], faint[5, 0], faint[5, 1] = 1, 2.0**15, 2.0**-4
    plan = replace(get_plan(name), drops_low_pieces=True)
    assert_within_hosts_bound(run_plan(plan, a, b.T), a, b.T, plan.scheme.name)


def test_16_bit_operands_may_be_unaligned_and_batched(kernels):
    a, b = torch.randn(2, 21, 70, device=DEVICE).to(BF16), torch.randn(67, 38, device=DEVICE).to(F16)
    pairs = (a, b), (a.float(), b.float())
    assert_same_bits(*(dotwise.matmul(x[:, 1:, 3:], y[:, 1::2], precision="fp16x3") for x, y in pairs))


def test_a_row_of_16_bits_has_the_same_bits_alone_and_among_256(kernels):
    x, weight = (torch.randn(rows, 136, device=DEVICE).to(BF16) for rows in (256, 40))
    x[1, 0] = 1e30
    alone, together = (dotwise.linear(each, weight, precision="fp16x3", out_dtype=F32) for each in (x[:1], x))
    assert_same_bits(alone, together[:1])


def test_both_passes_keep_the_operands_as_they_are_and_round_each_gradient_once(kernels):
    x, weight = (
        torch.randn(*shape, device=DEVICE).to(BF16).requires_grad_() for shape in ((2, 36, 80), (72, 80))
    )
    gradient, saved = torch.randn(2, 36, 72, device=DEVICE), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        result = dotwise.linear(x, weight, precision="fp16x3", out_dtype=F32)
    found = torch.autograd.grad(result, (x, weight), gradient)
    wide = [each.detach().float().requires_grad_() for each in (x, weight)]
    expected = torch.autograd.grad(dotwise.linear(*wide, precision="fp16x3"), wide, gradient)
    assert saved == [x.data_ptr(), weight.data_ptr()]
    assert found[1].stride() == weight.stride()
    assert_float32(found[0], gradient, weight)
    assert_same_bits(found[1], expected[1].to(BF16))


def with_low_pieces(rows, k, where):
    """Values of 16 bits, but for float32 ones in the places that `where` picks."""
    x = torch.randn(rows, k, device=DEVICE)
    narrow = x.to(BF16).float()
    narrow[where] = x[where]
    return narrow


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["presplit", "short", "split-k"])
@pytest.mark.parametrize("k", [264, 328])
def test_skipping_products_of_zero_pieces_changes_no_bit(name, k):
    """The portable kernels skip nothing. Every program meets tiles of all four kinds, in turn."""
    for a_where, b_where in (
        ((slice(None, None, 300), slice(k - 1, None)), (slice(700, None, 500), slice(70, 71))),
        (slice(0), slice(None)),
        (slice(None), slice(0)),
        (slice(0), slice(0)),
    ):
        a, b = with_low_pieces(3000, k, a_where), with_low_pieces(2824, k, b_where).T
        assert_same_bits(run_plan(get_plan(name), a, b), run_plan(get_plan(name, gluon=False), a, b))


def test_only_the_rows_with_a_low_piece_are_flagged(kernels, monkeypatch):
    if kernels.type != "cpu":
        pytest.skip("needs Triton's interpreter")
    from dotwise.runtime import launch
    from dotwise.split.statistics import ROW_FLAGS

    given, interpret = [], launch._interpret
    monkeypatch.setattr(launch, "_interpret", lambda *each: given.append(each[1:]) or interpret(*each))
    run_plan(get_plan("presplit"), with_low_pieces(384, 16, (200, 7)), with_low_pieces(128, 16, slice(0)).T)
    flags, epoch = given[0][4:6]
    # B's rows come first.
    assert (flags[ROW_FLAGS.value + 1 :: 2][:4] == epoch).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("tokens", "outputs", "kernel"), [(1, 65536, "in registers"), (8192, 65536, "beforehand"), (1, 256, None)]
)
def test_a_large_weight_of_16_bits_is_routed_from_one_token_up(tokens, outputs, kernel):
    x, weight = (torch.empty(rows, 2048, dtype=BF16, device="meta") for rows in (tokens, outputs))
    found = dotwise.explain(x, weight.T, out_dtype=F32, target="sm_90")
    assert kernel in str(found) if kernel else found.route == "torch"
    assert dotwise.explain(x, weight.T, target="sm_90").route == "torch"
