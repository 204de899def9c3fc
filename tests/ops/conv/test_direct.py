"""The direct kernels, forced: depthwise passes, and the weight gradient of any layer."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

from dotwise.hardware import TARGETS, Gpu
from dotwise.ops.conv.direct.launches import DirectJob
from dotwise.ops.conv.direct.plan import make_plan
from dotwise.ops.conv.probe import make_probe
from dotwise.ops.conv.problem import Pass
from dotwise.runtime import selfcheck
from dotwise.runtime.fallback import KernelError
from dotwise.runtime.variants import find_pipeline
from tests.ops.conv.support import LAYOUTS, Layer, assert_right
from tests.support import INF, NAN

CARD = Gpu(TARGETS["sm_90"], 4)
DEPTHWISE = {
    "3x3": (Layer((3, 36, 9, 11), 36, groups=36), "last"),
    "7x7": (Layer((2, 12, 8, 7), 12, 7, 1, 3, groups=12), "last"),
    "5x5, stride 2": (Layer((3, 10, 13, 12), 10, 5, 2, 2, groups=10), "first"),
    "3x3, stride 2": (Layer((2, 8, 10, 12), 8, 3, 2, 1, groups=8), "last"),
    "dilated": (Layer((2, 5, 9, 14), 5, (2, 3), (1, 3), (0, 4), (3, 2), 5), "gaps"),
    "long": (Layer((3, 6, 200), 6, 31, 1, 15, groups=6), "first"),
    "volume": (Layer((2, 3, 4, 5, 6), 3, (2, 3, 2), (2, 1, 1), 1, groups=3), "last, with gaps"),
    "transposed": (Layer((2, 6, 5, 7), 6, 4, 2, 1, 1, 6, True, 1), "first"),
}
OTHERS = {
    "stem": (Layer((3, 3, 21, 18), 70, 7, 2, 3), "first"),
    "one tap": (Layer((5, 40, 7, 9), 24, 1, 1, 0), "last"),
    "grouped": (Layer((2, 6, 150), 9, 4, 3, 2, 2, 3), "gaps"),
    "two filters for each channel": (Layer((2, 4, 8, 8), 8, groups=4), "first"),
    "transposed volume": (Layer((2, 5, 3, 4, 5), 2, 3, 2, 1, 1, 1, True, 1), "first"),
}


def jobs(layer, tensors):
    """Return each pass's job, or None where there is no direct kernel."""
    plans = ((x, make_plan(x, CARD)) for x in layer.problems(tensors))
    return [plan and DirectJob(x, plan, bias) for (x, plan), bias in zip(plans, (2, None, None), strict=True)]


def run(layer, tensors):
    """Run the passes that have direct kernels into memory that holds NaN, and the others in float64."""
    (input, weight, bias, grad), results = tensors, []
    weight = weight.contiguous()
    pair = (grad, input) if layer.transposed else (input, grad)
    operands = (input, weight, bias), (grad, weight, grad), (*pair, grad)
    exact = layer.passes(*(x.cpu().double() for x in tensors))
    for job, given, right in zip(jobs(layer, tensors), operands, exact, strict=False):
        if job is None:
            results.append(right.float())
            continue
        results.append(input.new_empty_strided(*job.problem.tensors[2][:2]).fill_(NAN))
        find_pipeline(job, input.get_device(), make_probe)(given, (), results[-1:])
    return results


@pytest.mark.parametrize("name", DEPTHWISE | OTHERS)
def test_each_pass_is_within_float32s_bound(kernels, name):
    layer, layout = (DEPTHWISE | OTHERS)[name]
    tensors = layer.draw(kernels, LAYOUTS[layout])
    assert [x is not None for x in jobs(layer, tensors)] == [name in DEPTHWISE] * 2 + [True]
    assert_right(run(layer, tensors), layer, tensors, "ieee")


@pytest.mark.parametrize("name", ["5x5, stride 2", "long", "stem"])
def test_inf_and_nan_reach_only_the_sums_that_hold_them(kernels, name):
    layer, layout = (DEPTHWISE | OTHERS)[name]
    if name in DEPTHWISE:
        # The reference multiplies the zeros of padding, which these kernels skip.
        layer = layer._replace(padding=0)
    input, weight, _, grad = tensors = layer.draw(kernels, LAYOUTS[layout])
    input[1, 0, ..., 5], grad[0, 1, ..., 0], weight[2, ..., -1] = INF, NAN, -INF
    assert_right(run(layer, tensors), layer, tensors, "ieee")


def test_a_depthwise_layer_multiplies_no_padding(kernels):
    layer = DEPTHWISE["3x3"][0]
    _, weight, _, grad = tensors = layer.draw(kernels, LAYOUTS["last"])
    weight[0, 0, 0, 0], grad[0, 1, 0, 0] = NAN, NAN
    output, _, weight_grad = run(layer, tensors)[:3]
    # The first tap lies on padding for the first row and column, as do those taps for the first pixel.
    for reached in (output[0, 0].isnan(), weight_grad[1, 0].isnan()):
        assert reached[1:, 1:].all()
        assert reached.sum() == reached[1:, 1:].numel()


def test_a_gradient_that_is_one_expanded_value_is_read_as_it_lies(kernels):
    layer = DEPTHWISE["3x3"][0]
    tensors = layer.draw(kernels, LAYOUTS["last"])
    tensors[3] = torch.full((), 0.3, device=kernels).expand(tensors[3].shape)
    assert_right(run(layer, tensors), layer, tensors, "ieee")


@pytest.mark.parametrize("name", ["3x3, stride 2", "long", "dilated", "stem"])
def test_a_probe_proves_the_same_kernels_and_fails_wrong_ones(kernels, name):
    layer, layout = (DEPTHWISE | OTHERS)[name]
    for job in filter(None, jobs(layer, layer.draw(kernels, LAYOUTS[layout]))):
        probe, device = make_probe(job), kernels.index if kernels.type == "cuda" else -1
        assert probe.launches.binaries == job.launches().binaries
        selfcheck._prove(probe, device)
        if job.problem.kind is Pass.WGRAD:
            last = probe.launches.steps[-1]
            short = replace(probe.launches, steps=(*probe.launches.steps[:-1], replace(last, programs=1)))
            with pytest.raises(KernelError, match="failed a self-check"):
                selfcheck._prove(probe._replace(launches=short), device)
