"""Who runs a recurrent layer on each card, and at which precision. Tensors on "meta" stand in."""

import pytest
import torch
from torch import nn

from dotwise.hardware import TARGETS, Gpu, devices
from dotwise.ops.recurrent.operator import OPERATOR
from dotwise.ops.recurrent.problem import Problem
from dotwise.ops.recurrent.route import Request
from dotwise.ops.recurrent.whole import on_a_gpu

H100 = devices.usual_card("sm_90")
LARGE, MIDDLE, SMALL, TINY = (100, 256, 1024), (200, 64, 512), (500, 32, 64), (3, 2, 8)


def arguments(steps, batch, units):
    layer, state = nn.LSTM(units, units, device="meta"), torch.empty(1, batch, units, device="meta")
    x = torch.empty(steps, batch, units, device="meta")
    return x, [state, state], list(layer.parameters()), True, 1, 0.0, True, False, False


def routes(sizes, precision, tf32, card=H100):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        return [x.route_on(precision, card) for x in on_a_gpu("lstm.input", *arguments(*sizes))]


def schemes(*given):
    return [each.scheme and each.scheme.name for each in routes(*given)]


@pytest.mark.parametrize("sizes", [LARGE, MIDDLE, (200, 1024, 256)])
def test_with_tf32_off_a_layer_with_enough_work_is_taken(sizes):
    assert schemes(sizes, None, False) == ["fp16x3"] * 2


def test_with_no_precision_it_keeps_float32s_accuracy_and_must_beat_cudnns_tf32():
    assert schemes((200, 16, 256), None, True) == ["fp16x3"] * 2
    assert schemes(LARGE, None, True) == [None] * 2
    assert [each.coarse() for each in routes(LARGE, None, True)] == ["cuDNN's recurrent layer"] * 2


@pytest.mark.parametrize("sizes", [SMALL, TINY])
def test_a_small_layer_is_taken_only_to_keep_it_out_of_tf32(sizes):
    assert schemes(sizes, None, True) == schemes(sizes, "highest", False) == [None] * 2
    assert [each.plan.is_resident for each in routes(sizes, "highest", True)] == [True] * 2


@pytest.mark.parametrize("precision", ["highest", "ieee", "bf16x6"])
@pytest.mark.parametrize("card", [H100, Gpu(TARGETS["sm_89"], 128)])
def test_a_precision_that_is_finer_than_tf32_leaves_no_pass_to_it(precision, card):
    assert schemes(MIDDLE, precision, True, card) == ["fp16x3"] * 2


def test_a_card_without_tf32_and_a_coarse_scheme_that_the_kernel_lacks_stay_with_cudnn():
    assert schemes(MIDDLE, "highest", True, Gpu(TARGETS["sm_75"], 40)) == [None] * 2
    assert schemes(MIDDLE, "tf32", True) == [None] * 2


def test_a_level_splits_no_sum_of_under_128_terms_and_takes_shallow_blocks_under_256():
    forward, _ = routes((100, 4096, 96), "highest", True)
    assert forward.scheme.name == "ieee"
    assert routes((100, 4096, 192), "highest", True)[0].plan.k == 32


def test_the_hook_hands_back_only_what_the_route_calls_small():
    for sizes, small in ((TINY, True), ((20, 16, 128), True), ((100, 16, 128), False)):
        assert OPERATOR.composites["lstm.input"].too_small(*arguments(*sizes)) == small
        assert routes(sizes, None, False)[0].reason.startswith("PyTorch is done") == small


@pytest.mark.parametrize(
    ("problem", "is_taken"),
    [
        (Problem("gru", 200, 1024, 200 * 1024, 64, 256, 0, 1, 1), True),
        (Problem("gru", 227, 15, 227 * 15, 64, 64, 0, 2, 2), False),
        (Problem("gru", 6, 213, 6 * 213, 40, 768, 0, 1, 1), False),
        (Problem("rnn_tanh", 121, 397, 121 * 397, 40, 128, 0, 1, 1), False),
        (Problem("rnn_tanh", 121, 397, 121 * 397 - 1, 40, 128, 0, 1, 1), True),
    ],
    ids=["many rows", "a persistent kernel", "the host", "equal lengths", "different lengths"],
)
def test_the_route_knows_where_cudnn_is_slow_and_where_our_host_time_would_show(problem, is_taken):
    route = Request(problem, torch.device("cuda"), None, False, None, True, card=H100).route()
    assert (route.plan is not None) == is_taken


@pytest.mark.parametrize(("kind", "is_taken"), [(nn.RNN, False), (nn.GRU, True)])
def test_a_layer_stays_with_cudnn_if_its_gates_fit_the_persistent_kernel(kind, is_taken):
    """At 256 units cuDNN takes 3 us for a step of a plain RNN, and 18 for one of a GRU."""
    layer, state = kind(256, 256, 2, device="meta"), torch.empty(2, 64, 256, device="meta")
    given = (
        torch.empty(98, 64, 256, device="meta"),
        state,
        list(layer.parameters()),
        True,
        2,
        0.0,
        True,
        False,
        False,
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        forward, _ = on_a_gpu(f"{layer.mode.lower()}.input", *given)
        assert bool(forward.route_on(None, H100).scheme) == is_taken
