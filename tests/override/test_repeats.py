"""A call that the drop-in has met before takes a shorter way, to the same bits."""

import pytest
import torch
from torch.nn import functional

import dotwise
from dotwise.override import hooks
from dotwise.runtime import fallback
from tests.support import assert_same_bits, setting

TIMES = 4


@pytest.fixture
def long_ways(monkeypatch):
    """Lists the calls that have taken the long way."""
    found, take = [], hooks._take
    monkeypatch.setattr(hooks, "_take", lambda *arguments: found.append(None) or take(*arguments))
    return found


def as_a_first_call(function, *arguments, **options):
    fallback.forget_routes()
    return function(*arguments, **options)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [(20, 32), (32, 24)]),
        (lambda a, b: torch.mm(a, b, out=a.new_empty(20, 24)), [(20, 32), (32, 24)]),
        (torch.addmm, [(24,), (20, 32), (32, 24)]),
        (lambda *x: torch.baddbmm(*x, alpha=0.5, beta=3), [(2, 20, 24), (2, 20, 32), (2, 32, 24)]),
    ],
    ids=["mm", "out", "addmm", "baddbmm"],
)
def test_from_its_third_time_on_a_product_only_launches_even_in_a_later_block(
    kernels, long_ways, function, shapes
):
    calls = [[torch.randn(each, device=kernels) for each in shapes] for _ in range(TIMES)]
    results = []
    for each in calls:
        with dotwise.enabled("fp16x3"):
            results.append(function(*each))
    assert len(long_ways) == 2
    with dotwise.enabled("fp16x3"):
        assert_same_bits(results[-1], as_a_first_call(function, *calls[-1]))


def test_a_call_that_differs_in_anything_but_values_gets_its_own_result(kernels, long_ways):
    memory, other = torch.randn(2, 2000, device=kernels)
    a, b, bias = memory[:1024].view(32, 32), other[:1024].view(32, 32), other[1024:1056]
    calls = [
        (torch.addmm, (bias, a, b), {}),
        (torch.addmm, (bias, a.T, b), {}),
        (torch.addmm, (bias, memory[1:1025].view(32, 32), b), {}),
        (torch.addmm, (bias, a[:16], b), {}),
        (torch.addmm, (bias[:, None], a, b), {}),
        (torch.addmm, (bias, a, b), {"alpha": 2}),
        (torch.addmm, (bias, a, b), {"beta": 2}),
        (torch.addmm, (bias, a, b), {"beta": 0}),
        (torch._addmm_activation, (bias, a, b), {}),
    ]
    with dotwise.enabled("fp16x3"):
        expected = [as_a_first_call(function, *x, **options) for function, x, options in calls]
        for (function, x, options), each in zip(calls, expected, strict=True):
            long_ways.clear()
            for _ in range(3):
                assert_same_bits(function(*x, **options), each)
            assert long_ways
        with dotwise.enabled("fp16x1"):
            assert not torch.equal(torch.addmm(bias, a, b), expected[0])


def test_a_repeated_product_still_notices_an_out_that_is_an_operand(kernels):
    a, b, out = (torch.randn(128, 128, device=kernels) for _ in range(3))
    with dotwise.enabled("ieee"):
        for _ in range(TIMES):
            torch.mm(a, b, out=out)
        assert torch.mm(a, b, out=a) is a
    assert_same_bits(a, out)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), fallback.KernelError(None)], ids=type)
def test_a_short_way_that_fails_leaves_the_call_to_the_long_one(kernels, long_ways, monkeypatch, error):
    def fail(*_):
        raise error

    a, b = torch.randn(2, 32, 32, device=kernels)
    monkeypatch.setattr("dotwise.ops.gemm.aten.AtenProduct.shortcut", lambda *_: fail)
    with dotwise.enabled("fp16x3"):
        results = [a @ b for _ in range(TIMES)]
    assert (len(long_ways), torch.equal(results[0], results[-1])) == (TIMES, True)


@pytest.mark.gpu
def test_a_repeated_product_follows_pytorchs_flag_and_tells_a_gram_matrix_from_another(fast, kernels):
    a, b = torch.randn(2, 4096, 4096, device=kernels)

    def under(level, second):
        with setting(level):
            return a @ second.T

    calls = [("highest", b), ("high", b), ("highest", a), ("highest", b)]
    with dotwise.enabled():
        expected = [as_a_first_call(under, *each) for each in calls]
        for each, result in zip(calls, expected, strict=True):
            for _ in range(TIMES):
                assert_same_bits(under(*each), result)
    assert (torch.equal(expected[0], expected[1]), torch.equal(expected[2], expected[2].T)) == (False, True)


@pytest.mark.gpu
def test_repeated_attention_and_convolutions_follow_their_options_and_flags(fast, kernels):
    x, mask = torch.randn(8, 16, 1024, 64, device=kernels), torch.rand(8, 1, 1, 1024, device=kernels) < 0.9
    image, filters = torch.randn(16, 256, 32, 32, device=kernels), torch.randn(256, 256, 3, 3, device=kernels)

    def convolve(tf32, padding):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            return functional.conv2d(image, filters, padding=padding)

    calls = [
        *(
            lambda each=each: functional.scaled_dot_product_attention(x, x, x, **each)
            for each in ({}, {"scale": 0.01}, {"is_causal": True}, {"attn_mask": mask}, {"attn_mask": ~mask})
        ),
        *(lambda each=each: convolve(*each) for each in ((False, 1), (True, 1), (False, 0))),
    ]
    with dotwise.enabled():
        expected = [as_a_first_call(each) for each in calls]
        for call, result in zip(calls, expected, strict=True):
            for _ in range(TIMES):
                assert_same_bits(call().contiguous(), result.contiguous())
