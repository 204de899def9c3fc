"""Who computes a convolution on each card, and at which precision. Tensors on "meta" stand in."""

import pytest
import torch

from dotwise.hardware import TARGETS, Gpu, devices
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.conv.lookup import route_on
from dotwise.ops.conv.operator import OPERATOR
from dotwise.ops.names import TF32_BY_DEFAULT
from dotwise.ops.policy import MARGIN
from tests.ops.conv.support import LAYOUTS, Layer
from tests.support import setting

H100 = devices.usual_card("sm_90")
LARGE = Layer((16, 512, 32, 32), 512)
STEM = Layer((128, 3, 224, 224), 64, 7, 2, 3)
DEPTHWISE = Layer((64, 512, 56, 56), 512, groups=512)


def routes(layer, precision, tf32, card=H100, layout="first"):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        return [route_on(x, precision, card) for x in layer.arguments(*layer.draw("meta", LAYOUTS[layout]))]


def ways(*arguments, **options):
    """Of the forward pass and of the two gradients. For our kernels, the scheme."""
    steps = [step for route in routes(*arguments, **options) for step in route.steps]
    return [step.scheme.name if step.way == "kernels" else step.way for step in steps]


def test_with_no_precision_it_follows_cudnns_flag_and_not_that_of_products():
    assert ways(LARGE, None, tf32=True)[:2] == ["fp16x1"] * 2
    with setting("high"):
        assert ways(LARGE, None, tf32=False) == ["fp16x3"] * 3


@pytest.mark.parametrize(
    "layer",
    [
        Layer((16, 512, 56, 56), 256, 5, 1, 2, groups=2),
        Layer((16, 128, 32, 32, 32), 128),
        Layer((64, 1024, 32, 32), 64),
    ],
    ids=["grouped", "volume", "few filters"],
)
def test_with_no_precision_it_keeps_float32s_accuracy_where_cudnn_may_though_tf32_is_allowed(layer):
    assert "fp16x1" in ways(layer, "high", tf32=True)
    assert set(ways(layer, None, tf32=True)) <= {"fp16x3", "torch"}


def test_a_weights_gradient_keeps_float32s_accuracy_where_cudnn_may():
    assert [ways(LARGE, x, tf32=True)[2] == "fp16x1" for x in ("high", None)] == [True, False]


def test_the_highest_level_never_leaves_a_pass_to_tf32():
    assert ways(LARGE, "highest", tf32=True) == ["fp16x3"] * 3
    assert ways(STEM, "highest", tf32=True) == ["float32", "float32", "direct"]
    assert ways(DEPTHWISE, "highest", tf32=True, layout="last") == ["float32", "float32", "direct"]
    assert ways(Layer((2, 16, 1, 1), 4, 1, 1, 0), "highest", tf32=True) == ["float32", "float32", "direct"]
    assert ways(LARGE, "highest", True, Gpu(TARGETS["sm_89"], 128)) == ["float32", "float32", "fp16x3"]


def test_the_highest_level_leaves_a_card_without_tf32_alone():
    assert ways(LARGE, "highest", True, Gpu(TARGETS["sm_75"], 40)) == ["torch"] * 3


@pytest.mark.parametrize("tf32", [False, True])
def test_small_layers_and_the_images_of_few_channels_stay_with_cudnn(tf32):
    assert ways(Layer((1, 64, 14, 14), 64), None, tf32) == ["torch"] * 3
    assert ways(Layer((2, 64, 14, 14), 64, groups=64), None, tf32) == ["torch"] * 3
    assert ways(STEM, None, tf32) == ["torch", "torch", "torch" if tf32 else "direct"]


@pytest.mark.parametrize("tf32", [False, True])
def test_a_depthwise_layer_is_taken_unless_cudnn_has_a_kernel_that_is_tuned_for_it(tf32):
    large_filters = DEPTHWISE._replace(taps=7, padding=3)
    assert ways(DEPTHWISE, None, tf32) == ways(large_filters, None, tf32, layout="last") == ["direct"] * 3
    assert ways(DEPTHWISE, None, tf32, layout="last") == ["torch"] * 3
    assert routes(DEPTHWISE, None, tf32)[0].reason.startswith("ieee is estimated")


def test_only_what_no_kernel_can_index_is_widened_to_float64():
    assert ways(Layer((2**10, 64, 2**8, 2**8), 64, groups=64), "highest", True)[2] == "float64"


def test_a_scheme_leaves_a_large_depthwise_layer_too_and_keeps_its_accuracy():
    assert ways(DEPTHWISE, "fp16x3", True, layout="last") == ["float32", "float32", "direct"]
    assert "mostly padding" in routes(DEPTHWISE, "fp16x3", False)[0].reason


def test_each_pass_is_routed_by_its_own_cost():
    backward = routes(Layer((64, 512, 56, 56), 64, 1, 1, 0), "highest", False)[1]
    assert backward.steps[0].way == "torch"
    assert backward.reason.startswith("for the input, K = 64 is under 128")


def test_a_filter_of_one_tap_is_a_plain_product():
    assert ways(Layer((64, 1024, 28, 28), 256, 1, 1, 0), "highest", False)[0] == "product"
    assert ways(Layer((2, 8, 4, 4), 8, 1, 1, 0), "fp16x3", False, layout="last") == ["product"] * 3


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_filter_as_large_as_the_image_is_a_plain_product(layout):
    assert ways(Layer((256, 512, 7, 7), 4096, 7, 1, 0), None, False, layout=layout) == ["product"] * 3


def test_a_grouped_layer_with_a_long_filter_is_taken():
    assert ways(Layer((16, 768, 499), 768, 128, 1, 64, groups=16), None, False)[0] == "fp16x3"


def test_a_route_says_when_its_tf32_was_not_asked_for():
    def unasked(layer, precision, tf32):
        return routes(layer, precision, tf32)[0].reason.endswith(TF32_BY_DEFAULT)

    assert [unasked(x, None, True) for x in (LARGE, STEM)] == [True, True]
    assert [unasked(STEM, *x) for x in ((None, False), ("high", True), ("highest", True))] == [False] * 3
    with setting("high"):
        assert not unasked(STEM, None, True)


def test_what_the_kernels_cannot_index_is_pytorchs():
    assert "too large" in routes(Layer((1, 128, 2**15, 2**15), 128), "highest", False)[0].reason


def test_a_forecast_has_cudnns_strides_which_differ_for_one_pixel():
    def channel_strides(layer):
        problems = layer.problems(layer.draw("meta", LAYOUTS["last"]))
        return [x.tensors[2].strides[1] for x in problems]

    assert channel_strides(Layer((5, 8, 4, 4), 4)) == [1, 1, 1]
    assert channel_strides(Layer((5, 8, 1, 1), 4)) == [1, 1, 9]


def test_few_channels_are_taken_where_cudnn_is_slower_still():
    assert ways(Layer((2, 1, 96, 96, 96), 32), None, False) == ["torch", "torch", "direct"]
    assert ways(Layer((2, 32, 96, 96, 96), 4, 1, 1, 0), None, False)[2] != "torch"
    assert ways(Layer((4, 128, 512, 512), 3), None, False)[0] == "fp16x3"


@pytest.mark.parametrize(("batch", "small"), [(4, [True, True]), (16, [False, True]), (64, [False, False])])
def test_the_hook_and_the_route_agree_on_what_is_small_without_tf32_and_with_it(batch, small):
    layer = Layer((batch, 128, 28, 28), 128)
    for tf32, expected in zip((False, True), small, strict=True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            assert OPERATOR.taken["convolution"].too_small(*layer.draw("meta")) == expected
        assert routes(layer, None, tf32)[0].reason.startswith("PyTorch is done") == expected


def test_passes_that_the_host_or_too_few_tiles_would_slow_stay_with_cudnn():
    gradient = routes(Layer((10, 32, 81, 81), 64), None, False)[1].steps[0]
    rules = gradient.choice.rules
    card = min(rules.time(each, H100).card for each in rules.plans(FP16X3, H100, False))
    assert (gradient.way, MARGIN * card < rules.baseline_time(H100)) == ("torch", True)
    assert ways(Layer((14, 1024, 10, 10), 256, 7, 1, 3), None, False, layout="last")[0] == "torch"


def test_a_level_declines_sums_that_would_be_mostly_padding():
    layer = Layer((64, 8, 112, 112), 256, 7, 1, 3)
    assert "the sums would be mostly padding" in routes(layer, "highest", False)[0].reason
    assert ways(layer, "fp16x3", False)[0] == "fp16x3"


@pytest.mark.parametrize(("taps", "depth"), [((1, 3), 32), ((2, 2), 64)])
def test_a_level_takes_shallower_blocks_for_a_short_sum(taps, depth):
    forward = routes(Layer((64, 64, 112, 112), 512, taps, 1, 0), "highest", False)[0]
    assert forward.plan.tile.k == depth
