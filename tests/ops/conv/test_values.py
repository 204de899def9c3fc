"""Every kind of layer, in every layout, through the drop-in."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dotwise
from tests.ops.conv.support import LAYOUTS, Layer, assert_right, check
from tests.support import DEVICE, assert_same_bits, on_oldest

LAYERS = {
    "plain": Layer((2, 40, 7, 6), 36),
    "line": Layer((3, 8, 30), 12, 5, 2, 3, 3),
    "volume": Layer((2, 4, 4, 5, 3), 8, (2, 3, 1), (1, 2, 1), (1, 1, 0)),
    "groups": Layer((2, 24, 5, 5), 12, groups=3),
    "depthwise": Layer((2, 3, 6, 6), 6, groups=3),
    "patches": Layer((2, 3, 9, 8), 8, 4, 4, 0),
    "stride past the filter": Layer((1, 4, 11, 9), 4, 2, 3, 0),
    "stride and dilation alike": Layer((2, 4, 9, 9), 4, 3, 2, (1, 2), 2),
    "padding past the filter": Layer((2, 4, 2, 3), 4, 2, 1, 4),
    "whole image": Layer((5, 4, 3, 4), 12, (3, 4), 2, 0),
    "whole image, transposed": Layer((5, 12, 1, 1), 4, (3, 4), 1, 0, transposed=True),
    "one tap": Layer((3, 8, 4, 5), 12, 1, 1, 0),
    "one tap, strided": Layer((3, 8, 7, 6), 12, 1, 2, 0),
    "one pixel": Layer((5, 8, 1, 1), 4),
    "transposed": Layer((2, 12, 4, 3), 8, 4, 2, 1, 1, 2, True, (1, 0)),
    "transposed line": Layer((2, 4, 6), 4, 3, 3, 2, 2, 1, True, 2),
    "transposed, padded past its stride": Layer((2, 4, 4, 4), 4, 2, 1, 1, 3, 1, True, 2),
}


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", [on_oldest(x) if x == "transposed" else x for x in LAYERS])
def test_each_pass_is_within_the_bound_and_has_pytorchs_strides(device, taken, name, layout):
    layer = LAYERS[name]
    tensors = layer.draw(device, LAYOUTS[layout])
    found, theirs = check(layer, tensors), layer.passes(*tensors)
    assert [step.scheme.name for step in taken] == ["fp16x3"] * 3
    assert [strides(x) for x in found] == [strides(x) for x in theirs]
    torch.testing.assert_close(found[3], theirs[3])


def strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


@pytest.mark.parametrize("layout", ["gaps", "last, with gaps"])
@pytest.mark.parametrize("name", ["transposed", "one tap"])
def test_nothing_is_read_between_the_values(kernels, name, layout):
    check(LAYERS[name], LAYERS[name].draw(kernels, LAYOUTS[layout]))


def test_a_broadcast_gradient_and_a_broadcast_bias_are_read_as_they_lie(device):
    layer = LAYERS["groups"]
    input, weight, bias, grad = layer.draw(device)
    check(layer, [input, weight, bias[:1].expand_as(bias), grad[:1, :1, :1, :1].expand_as(grad)])


def test_one_piece_has_tf32s_error_and_fails_the_bound_of_three(device):
    layer = LAYERS["plain"]
    found = check(layer, tensors := layer.draw(device), "fp16x1")
    for coarse in range(3):
        mixed = [
            x if number == coarse else y
            for number, (x, y) in enumerate(zip(found, exact(layer, tensors), strict=True))
        ]
        with pytest.raises(AssertionError, match="are wrong"):
            assert_right(mixed, layer, tensors)


def exact(layer, tensors):
    return [x.float() for x in layer.passes(*(each.double() for each in tensors))]


@st.composite
def layers(draw):
    rank, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.booleans())
    taps, stride, padding, dilation, spare = (
        draw(st.tuples(*[st.integers(*limits)] * rank)) for limits in ((1, 3), (1, 3), (0, 3), (1, 2), (0, 4))
    )
    reach = [d * (t - 1) + 1 - 2 * p for t, p, d in zip(taps, padding, dilation, strict=True)]
    sizes = [max(2 - x if transposed else x, 1) + more for x, more in zip(reach, spare, strict=True)]
    channels, filters = (groups * draw(st.sampled_from([1, 4, 36])) for _ in range(2))
    extra = tuple(more % each * transposed for more, each in zip(spare, stride, strict=True))
    input = draw(st.integers(1, 3)), channels, *sizes
    return Layer(input, filters, taps, stride, padding, dilation, groups, transposed, extra)


@settings(max_examples=40 if DEVICE.type == "cuda" else 6)
@given(layer=layers())
def test_any_layer_is_within_the_bound(device, layer):
    check(layer, layer.draw(device))


def test_the_same_call_gives_the_same_bits(kernels):
    layer = Layer((8, 40, 30, 30), 72) if kernels.type == "cuda" else LAYERS["groups"]
    tensors = layer.draw(kernels)
    for first, second in zip(check(layer, tensors), check(layer, tensors), strict=True):
        assert_same_bits(first, second)


OPERATORS = [f"nn.functional.conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.mark.parametrize("name", OPERATORS)
def test_pytorchs_own_samples_give_its_results_and_its_errors(cpu, taken, name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    def run(sample, change):
        leaves = [
            x if x is None else change(x).detach().requires_grad_() for x in (sample.input, *sample.args)
        ]
        output = info.op(*leaves, **sample.kwargs)
        return output, *torch.autograd.grad(output.sum(), [x for x in leaves if x is not None])

    info = next(each for each in op_db if each.name == name)
    for sample in info.sample_inputs(str(DEVICE), torch.float32):
        right, sizes = run(sample, torch.Tensor.double), run(sample, lambda x: x.double().abs())
        with dotwise.enabled("fp16x3"):
            found = run(sample, torch.Tensor.float)
        # The bound is 62 of these at K = 64, and grows to 94 at 256. The sums here are no longer.
        for actual, exact, size in zip(found, right, sizes, strict=True):
            assert ((actual - exact).abs() <= 94 * 2.0**-24 * size).all(), sample.summary()
    assert taken
    for wrong in info.error_inputs(str(DEVICE)) if info.error_inputs_func else ():
        sample = wrong.sample_input
        with dotwise.enabled("fp16x3"), pytest.raises(wrong.error_type, match=wrong.error_regex):
            info.op(sample.input, *sample.args, **sample.kwargs)
