"""Data that one scale for an image, a filter or a channel does not cover."""

import pytest
import torch
from torch.nn import functional

import dotwise
from dotwise.split import host
from tests.ops.conv.support import LAYOUTS, Layer, assert_right, check
from tests.support import DEVICE, INF, LARGEST, NAN, assert_same_bits, on_oldest

PLAIN = Layer((2, 8, 6, 9), 12)
STRIDED = Layer((2, 8, 6, 9), 12, 3, 2, 1, 1, 2)
TRANSPOSED = STRIDED._replace(input=(2, 8, 3, 5), transposed=True)


def ramp(x, axis, span):
    """From 2^span down to 2^-span along that axis."""
    steps = torch.linspace(span, -span, x.shape[axis], device=x.device).round()
    return x * (2**steps).view(-1, *[1] * (x.ndim - 1 - axis))


def decaying(input, weight, bias, grad):
    return ramp(input, 3, 50), weight, None, ramp(grad, 3, -50)


def unlike_channels(input, weight, bias, grad):
    return ramp(input, 1, 40), ramp(ramp(weight, 1, -40), 0, -20), None, ramp(grad, 1, 20)


def unlike_images(input, weight, bias, grad):
    return ramp(input, 0, 55), weight, bias, ramp(grad, 0, -55)


def unlike_taps(input, weight, bias, grad):
    input[..., ::2] = 0
    return input, ramp(weight, 3, 45), None, grad


def subnormal(input, weight, bias, grad):
    return input * 2.0**-140, weight, None, grad * 2.0**-3


def huge(input, weight, bias, grad):
    return input.sign() * LARGEST, weight / 8, bias, grad * 2.0**-20


def not_finite(input, weight, bias, grad):
    input[0, 1, 0, 0], input[0, 2, 2, 4], input[1, 5, 2, 1] = INF, -INF, NAN
    grad[1, 3, 1, 1], weight[:, 1, 1, 1] = INF, 0
    return input, weight, bias, grad


KINDS = [decaying, unlike_channels, unlike_images, unlike_taps, subnormal, huge, not_finite]


@pytest.mark.parametrize("layer", [PLAIN, STRIDED, TRANSPOSED], ids=["plain", "strided", "transposed"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_element_is_within_the_bound(device, layer, kind):
    check(layer, kind(*layer.draw(device)))


@pytest.mark.parametrize("kind", [on_oldest(decaying), not_finite])
def test_every_element_is_within_the_bound_with_one_piece(device, kind):
    check(PLAIN, kind(*PLAIN.draw(device)), "fp16x1")


@pytest.mark.parametrize("kind", [decaying, unlike_channels, unlike_images, unlike_taps, not_finite])
def test_without_the_guard_those_would_be_wrong(cpu, monkeypatch, kind):
    monkeypatch.setattr(host, "judge_elements", lambda product, *_: [product.isnan() & False] * 2)
    tensors = kind(*PLAIN.draw())
    with dotwise.enabled("fp16x3"):
        found = PLAIN.passes(*tensors)
    with pytest.raises(AssertionError, match="are wrong"):
        assert_right(found, PLAIN, tensors)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_scattered_failures_are_found_in_every_band_of_windows_and_of_filters(kernels, layout):
    """A few far pixels are wholly faint, and so is one filter where its large weight meets zeros."""
    layer = Layer((2, 8, 20, 20), 136, 1, 1, 1)
    input, weight, _, _ = tensors = layer.draw(kernels, LAYOUTS[layout])
    input[..., 0, 0] *= 2.0**-45
    input[..., 9, 3] *= 2.0**-45
    input[1, :, 19, 19] *= 2.0**-45
    weight[131, 1:] *= 2.0**-45
    input[0, 0, 15] = 0
    tensors[2] = None
    with dotwise.enabled("fp16x3"):
        assert_right([layer(input, weight)], layer, tensors)


@pytest.mark.parametrize("channels", [1, 8], ids=["one by one", "as a tile"])
def test_weight_gradients_that_fail_are_redone_over_every_pixel(kernels, channels):
    """A huge value that meets only zeros makes the rest of its channel faint, for 70 filters."""
    layer = Layer((3, 40, 20, 20), 70, 1, 1, 1)
    input, _, _, grad = tensors = layer.draw(kernels)
    input[0, 33 - channels : 33, 4, 4], grad[0, :, 5, 5] = 2.0**45, 0
    check(layer, tensors)


def test_an_infinite_weight_reaches_only_the_input_pixels_that_its_tap_meets(device):
    input, weight, _, grad = STRIDED.draw(device)
    weight[2, 1, 0, 0] = INF
    with dotwise.enabled("fp16x3"):
        found = STRIDED.passes(input, weight, None, grad)[1]
    reached = torch.zeros_like(found, dtype=torch.bool)
    reached[:, 1, 1:4:2, 1:8:2] = True
    assert torch.equal(found.isinf(), reached)
    assert not found.isnan().any()


def test_a_nan_leaves_the_bits_of_the_windows_that_do_not_hold_it(device):
    input, weight, bias, _ = PLAIN.draw(device)
    input[0, 3, 2, 2] = 0
    with dotwise.enabled("fp16x3"):
        clean = PLAIN(input, weight, bias)
        input[0, 3, 2, 2] = NAN
        found = PLAIN(input, weight, bias)
    assert found[0, :, 1:4, 1:4].isnan().all()
    found[0, :, 1:4, 1:4] = clean[0, :, 1:4, 1:4]
    assert_same_bits(found, clean)


def test_an_identity_filter_and_an_impulse_are_exact(device):
    image, weight = torch.randn(2, 8, 5, 5, device=device), torch.randn(8, 8, 3, 3, device=device)
    impulse = torch.zeros(1, 8, 3, 3, device=device)
    impulse[0, 2, 1, 1] = 1
    with dotwise.enabled("fp16x3"):
        assert_same_bits(functional.conv2d(image, torch.nn.init.dirac_(weight.clone()), padding=1), image)
        assert_same_bits(functional.conv2d(impulse, weight, padding=1)[0], weight[:, 2].flip(1, 2))


def test_a_filter_that_meets_only_zeros_gives_exactly_zero(device):
    """PyTorch's report 35655."""
    image = torch.zeros(1, 512, 5, 5, device=device)
    image[..., 2:, 2:] = 1
    with dotwise.enabled("fp16x3"):
        assert functional.conv2d(image, 1 - image).item() == 0


def test_an_infinite_image_gives_inf_and_no_nan(device):
    """TensorFlow's report 60315."""
    image, weight = torch.full((1, 128, 6, 6), INF, device=device), torch.ones(4, 128, 3, 3, device=device)
    with dotwise.enabled("fp16x3"):
        assert (functional.conv2d(image, weight) == INF).all()


def test_a_batch_may_hold_more_than_65536_samples(cpu, taken):
    """TensorFlow's report 9870."""
    with dotwise.enabled("fp16x3"):
        found = functional.conv1d(torch.ones(65537, 1, 3, device=DEVICE), torch.ones(1, 1, 3, device=DEVICE))
    assert ((found == 3).all(), found.shape, taken[0].scheme.name) == (True, (65537, 1, 1), "fp16x3")
