"""Routes and plans on a described H100, and what happens when a kernel fails."""

from itertools import product

import numpy
import pytest
import torch

from dotwise.hardware import devices
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.attention import schedule
from dotwise.ops.attention.call import Attention
from dotwise.ops.attention.operands import Operands
from dotwise.ops.attention.plan import make_plans
from dotwise.ops.attention.problem import Problem
from dotwise.ops.attention.route import Request, find_route
from dotwise.ops.attention.rules import is_small
from dotwise.runtime import fallback, selfcheck
from tests.ops.attention.support import assert_close, assert_within_bound, draw, in_float64
from tests.support import on_gpu

H100 = devices.usual_card("sm_90")


def routed(heads, queries, keys, size, precision=None, setting="ieee", baseline="fused", training=True):
    problem, device = Problem((1, 1, heads, 1), queries, keys, size, size), torch.device("cuda")
    return find_route(
        Request(problem, device, precision, setting, None, False, training, baseline, card=H100)
    )


def test_large_calls_are_ours_at_the_levels_scheme():
    assert routed(128, 1024, 1024, 64).scheme.name == "fp16x3"
    assert routed(128, 1024, 1024, 64, "high").scheme.name == "fp16x1"
    assert routed(128, 1024, 1024, 64, "highest", "tf32").scheme.name == "fp16x3"


@pytest.mark.parametrize(
    ("sizes", "why"),
    [
        ((12, 64, 64, 64), "done before"),
        ((4096, 1, 4096, 64), "done before"),
        ((12, 512, 512, 64), "estimated"),
        ((128, 1024, 1024, 8), "smaller than 16"),
        ((128, 1024, 1024, 512), "256 at most"),
        ((2**22, 1024, 16, 64), "too many tokens"),
    ],
)
def test_the_rest_is_pytorchs_with_a_reason(sizes, why):
    assert (routed(*sizes).engine, why in routed(*sizes).reason) == ("torch", True)


def test_a_forward_pass_that_wins_stays_pytorchs_in_training_if_its_backward_pass_loses_more():
    assert [routed(48, 512, 512, 64, training=each).engine for each in (False, True)] == ["triton", "torch"]


def test_a_forward_pass_that_is_estimated_to_win_by_a_hair_stays_pytorchs():
    route = routed(30, 512, 512, 64, training=False)
    rules = route.choices[0].rules
    ours = min(max(rules.time(each, H100)) for each in rules.plans(FP16X3, H100, False))
    assert (route.engine, ours < rules.baseline_time(H100)) == ("torch", True)


def test_a_call_too_small_to_beat_the_fused_kernel_can_still_beat_the_unfused_path():
    assert [routed(12, 512, 512, 64, baseline=each).engine for each in ("fused", "unfused")] == [
        "torch",
        "triton",
    ]


def test_pytorchs_flag_lowers_the_precision_only_where_pytorch_would_read_it():
    found = [routed(128, 1024, 1024, 64, None, "tf32", each).scheme.name for each in ("fused", "unfused")]
    assert found == ["fp16x3", "fp16x1"]


def test_the_hooks_quick_test_and_the_route_agree_on_what_is_small():
    outcomes = set()
    for heads, queries, keys in product((1, 8, 512), (1, 15, 16, 511, 512), (16, 512, 4096)):
        query, key = (torch.empty(1, heads, each, 64, device="meta") for each in (queries, keys))
        outcomes.add((is_small(query, key), "done before" in routed(heads, queries, keys, 64).reason))
    assert outcomes == {(True, True), (False, False)}


def test_lengths_that_fill_as_many_blocks_share_one_choice():
    first, second, third = (routed(128, each, each, 64).choices[0] for each in (993, 1024, 1025))
    assert (first is second, second is third) == (True, False)


def test_a_level_leaves_nothing_to_an_unfused_path_that_is_set_too_coarse():
    assert routed(12, 64, 64, 64, "highest", "tf32").engine == "torch"
    assert routed(12, 64, 64, 64, "highest", "tf32", "unfused").scheme.name == "fp16x3"
    assert routed(12, 64, 64, 8, "highest", "tf32", "unfused").scheme.name == "ieee"


@pytest.mark.parametrize(("heads", "length", "size"), [(128, 1024, 64), (32, 4096, 128), (66, 2048, 64)])
def test_causal_tiles_are_shared_out_evenly(heads, length, size):
    problem = Problem((1, 1, heads, 1), length, length, size, size, causal=True)
    for step in make_plans(problem, FP16X3, H100, backward=True)[0].steps:
        work = schedule.find_work(problem, step.tile.rows, step.tile.block, step.of_keys)
        mean = heads * numpy.sum(work.blocks + schedule.OPENING) / H100.sms
        assert mean <= schedule.busiest(work, step.head_group, H100.sms) < 1.1 * mean


@pytest.fixture
def untrusted(kernels, monkeypatch):
    monkeypatch.setattr("dotwise.runtime.selfcheck.is_trusted", lambda _: False)
    monkeypatch.setattr("dotwise.runtime.selfcheck._proven", set())
    fallback.forget_routes()
    yield kernels
    fallback._failures.clear()
    fallback._warned.clear()
    fallback.forget_routes()


@pytest.mark.parametrize("biased", [True, on_gpu(False)])
def test_sound_kernels_pass_their_self_check(untrusted, biased):
    tensors = draw(untrusted, 20, 48) + [torch.randn(1, 2, 20, 48, device=untrusted)] * biased
    assert_within_bound("fp16x3", tensors, is_causal=not biased, dropout_p=0.3 * (not biased))
    assert len(selfcheck._proven) == 2


def test_kernels_that_fail_it_are_barred_and_a_level_goes_on_without_them(untrusted, levels, monkeypatch):
    """The fault is a guard that redoes nothing."""
    from dotwise.ops.attention.launches import Job

    monkeypatch.delenv("DOTWISE_STRICT")
    monkeypatch.setattr(Job, "_redo", lambda job, *_: job._split(False))
    tensors = draw(untrusted, 20)
    call = Attention(Operands(*tensors))
    assert call.route("highest").engine == "triton"
    with pytest.warns(RuntimeWarning, match="failed a self-check"):
        out, _ = torch.ops.dotwise.attention(*call.x, False, "highest")
    assert_close([out], in_float64(tensors)[:1])
    assert "failed a self-check" in call.route("highest").reason
