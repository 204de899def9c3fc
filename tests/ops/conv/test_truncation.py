"""A tensor core cuts its sums toward zero. Over a network's layers, that must not add up."""

import pytest
import torch

import dotwise
from dotwise.hardware import devices, toolchain
from dotwise.numerics.bounds import U, truncation_share
from dotwise.numerics.schemes import FP16X1, FP16X3
from dotwise.numerics.units import CDNA3, HOPPER, TRITON_UNITS
from dotwise.ops.conv.rules import SCHEMES
from tests.ops.conv.support import Layer
from tests.support import assert_same_bits

LAYER = Layer((1, 64, 8, 8), 64, 2, padding=0)


@pytest.fixture
def truncating(kernels, request):
    """A device whose kernels run on a unit that truncates."""
    if toolchain.interpreting():
        request.getfixturevalue("emulating")("sm_90")
    elif devices.describe_gpu(kernels).target.unit != HOPPER:
        pytest.skip("needs Hopper's unit")
    return kernels


def test_a_layer_shrinks_by_no_more_than_chance_explains(truncating):
    """Uncorrected, it shrinks by 1.4 U. The mean of these 3136 errors has a deviation of 0.05 U."""
    input, weight, _, _ = LAYER.draw(truncating)
    exact = LAYER(input.relu_().double(), weight.double())
    with dotwise.enabled("fp16x3"):
        error = LAYER(input, weight) - exact
    assert abs((error * exact).sum() / exact.square().sum()) < 0.3 * U


def test_sums_that_float32_holds_stay_exact(truncating):
    """Whole numbers of 13 bits, such as a scanner's, need both pieces."""
    input = torch.randint(2**13, LAYER.input, device=truncating).float()
    weight = torch.randint(-2, 5, LAYER.weight, device=truncating).float()
    with dotwise.enabled("fp16x3"):
        found = LAYER(input, weight)
    assert_same_bits(found, LAYER(input.double(), weight.double()).float())


@pytest.mark.parametrize("unit", TRITON_UNITS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_what_is_given_back_is_one_place_at_most(scheme, unit):
    largest = torch.tensor(2 - 2 * U, dtype=torch.float64)
    assert (largest * (1 + truncation_share(scheme, unit.block_depth(scheme), unit))).float() <= 2


def test_nothing_is_given_back_where_the_loss_is_not_known():
    assert truncation_share(FP16X1, 64, HOPPER) == truncation_share(FP16X3, 32, CDNA3) == 0
