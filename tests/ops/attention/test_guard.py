"""Inputs that one scale for a head would ruin, Inf and NaN, and how rarely the guard has work."""

import os
from dataclasses import replace
from math import inf, nan

import pytest
import torch

from dotwise.runtime.fallback import forget_routes
from tests.ops.attention.activations import flagged_heads, record
from tests.ops.attention.support import (
    assert_within_bound,
    draw,
    kinds_of,
    ours,
    shares,
    unfused,
    with_gradients,
)
from tests.support import on_gpu


def powers(like, most, *shape):
    return torch.exp2(torch.randint(-most, most + 1, shape, device=like.device).float())


def against_each_other(query, key, value, grad):
    scales = powers(query, 40, 32)
    return [query * scales, key / scales, value], grad


def unlike_values(query, key, value, grad):
    scales = powers(query, 50, 32)
    return [query, key, value * scales], grad / scales


def unlike_rows_of_the_gradient(query, key, value, grad):
    return [query, key, value], grad * powers(query, 30, grad.shape[-2], 1)


def sink(query, key, value, grad):
    """It takes all but e^-25 of the weight, and adds nothing."""
    query[..., 0], key[..., 0], value[..., 0, :] = 4, 0, 0
    key[..., 0, 0] = 36
    return [query, key, value], grad


def huge_future_value(query, key, value, grad):
    value[..., -1, :] *= 1e30
    return [query, key, value], grad


def huge_future_key(query, key, value, grad):
    query[..., -1, :], key[..., -1, :] = 0, key[..., -1, :] * 1e20
    return [query, key, value], grad


def huge_query(query, key, value, grad):
    """In a channel where the keys are zero, so that it spoils only the keys' gradient."""
    key[..., 0], query[..., 0, 0] = 0, 1e20
    return [query, key, value], grad


def tiny(query, key, value, grad):
    return [query * 1e30, key * 1e-30, value * 1e-37], grad * 1e30


def heavy_tails(query, key, value, grad):
    return [query, key, value * (5 * torch.randn_like(value)).exp()], grad * (
        5 * torch.randn_like(grad)
    ).exp()


def sharp(query, key, value, grad):
    return [query * 8, key * 8, value], grad


HARMLESS = [against_each_other, unlike_values, unlike_rows_of_the_gradient]
HARMFUL = [huge_future_value, huge_future_key]


def case(make, device):
    tensors = draw(device, 300 if device.type == "cuda" else 70, heads=1)
    return make(*tensors, torch.randn_like(tensors[0]))


@pytest.fixture
def unguarded(kernels, monkeypatch):
    """Nothing is redone, so a flagged row keeps its first result, and NaN for its logarithm."""
    from dotwise.ops.attention.launches import Job

    launches = Job.launches

    def without_redoing(job):
        found = launches(job)
        return replace(found, steps=tuple(each for each in found.steps if "redo" not in each.name))

    monkeypatch.setattr(Job, "launches", without_redoing)
    monkeypatch.setattr("dotwise.runtime.selfcheck.is_trusted", lambda _: True)
    forget_routes()
    yield kernels
    forget_routes()


@pytest.mark.parametrize("precision", ["fp16x3", on_gpu("fp16x1")])
@pytest.mark.parametrize("make", [*HARMLESS, *HARMFUL, sink, huge_query, tiny, heavy_tails, sharp])
def test_awkward_values_keep_the_bound(device, make, precision):
    assert_within_bound(precision, *case(make, device), is_causal=True)


@pytest.mark.parametrize("make", HARMLESS)
def test_scales_alone_serve_unlike_channels_and_rows(unguarded, make):
    assert_within_bound("fp16x3", *case(make, unguarded), is_causal=True)


@pytest.mark.parametrize("make", HARMFUL)
def test_huge_tokens_need_the_guard(unguarded, make):
    assert shares("fp16x3", *case(make, unguarded), is_causal=True)[0] > 1


@pytest.mark.parametrize("kind", ["boolean", "bias"])
def test_huge_values_in_masked_tokens_do_no_harm(device, kind):
    query, key, value = draw(device, 36, 48, heads=1)
    key[..., 40:, :], value[..., 40:, :] = 1e15, -1e30
    seen = (torch.arange(48, device=device) < 40).expand(1, 1, 36, 48)
    mask = seen if kind == "boolean" else torch.where(seen, 0, torch.finfo(torch.float32).min)
    assert_within_bound("fp16x3", [query, key, value, mask])


@pytest.mark.parametrize("special", [inf, nan])
@pytest.mark.parametrize("place", ["query", "key", "value", "bias", "grad"])
def test_inf_and_nan_land_where_unfused_attention_puts_them(device, place, special):
    *tensors, grad = *draw(device, 20, 24), torch.randn(1, 2, 20, 24, device=device), draw(device, 20)[0]
    named = dict(zip(["query", "key", "value", "bias", "grad"], [*tensors, grad], strict=True))
    named[place][0, 1, 7, 3] = special
    given, options = (tensors, {}) if place == "bias" else (tensors[:3], {})
    found, expected = (with_gradients(each, given, grad, **options) for each in (ours("fp16x3"), unfused))
    assert any(kinds_of(each).any() for each in expected)
    for x, y in zip(found, expected, strict=True):
        assert torch.equal(kinds_of(x), kinds_of(y))
        assert not kinds_of(x[:, 0]).any()
    assert max(each or 0 for each in shares("fp16x3", given, grad, **options)) <= 1


def test_the_guard_stays_quiet_on_a_pretrained_model(kernels):
    if not (name := os.environ.get("DOTWISE_TEST_MODEL")):
        pytest.skip("DOTWISE_TEST_MODEL names no model")
    layers = record(name, 1024 if kernels.type == "cuda" else 96)
    chosen = layers if kernels.type == "cuda" else [[x[:, ::6] for x in each] for each in layers[::5]]
    assert [flagged_heads(*(x.to(kernels) for x in each)) for each in chosen] == [[0, 0]] * len(chosen)


def test_only_the_head_that_needs_it_is_flagged(kernels):
    query, key, value = draw(kernels, 40, heads=3)
    value[0, 1, -1] *= 1e30
    assert flagged_heads(query, key, value, torch.randn_like(query)) == [1, 1]
