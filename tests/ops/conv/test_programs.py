"""Convolutions among the rest of PyTorch. Whole numbers times LOST show the precision: one piece drops it."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dotwise
from dotwise.ops.base import follow_route
from dotwise.ops.conv import lookup, pipeline, pytorch, route
from dotwise.runtime import fallback
from tests.ops.conv.support import LAYOUTS, Layer, assert_right, check
from tests.support import DEVICE, LOST, whole

LAYER = Layer((2, 4, 5, 5), 4)


def network():
    model = nn.Sequential(
        nn.Conv2d(4, 48, 3, padding=1), nn.ReLU(inplace=True), nn.ConvTranspose2d(48, 4, 2, 2)
    )
    for each in model.parameters():
        each.data = whole(*each.shape).detach().sign()
    return model.to(DEVICE), whole(2, 4, 3, 3, device=DEVICE)


def step(run, model, x):
    output = run(x)
    return output, *torch.autograd.grad(output.sum(), [x, *model.parameters()])


@pytest.fixture
def spoiled(cpu):
    """A model, its input, and what a step gives if both of its layers take one piece."""
    model, x = network()
    with torch.backends.cudnn.flags(enabled=False):
        expected = step(model, model, x)
    for layer in model[::2]:
        layer.weight.data *= LOST
    return model, x, expected


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


WRAPPERS = {
    "eager": lambda model: model,
    "checkpoint": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "compiled": lambda model: torch.compile(
        model, backend="inductor" if DEVICE.type == "cuda" else "aot_eager"
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("how", ["enabled", "assigned"])
def test_both_passes_take_the_precision(spoiled, name, how):
    model, x, expected = spoiled
    torch.compiler.reset()
    with dotwise.enabled("fp16x1") if how == "enabled" else dotwise.assign(model, {"": "fp16x1"}):
        same(step(WRAPPERS[name](model), model, x), expected)


def test_a_precision_inside_a_compiled_function_is_written_into_its_graph(spoiled):
    model, x, expected = spoiled
    compiled = torch.compile(dotwise.enabled("fp16x1")(model.forward), fullgraph=True, dynamic=True)
    with torch.no_grad():
        same(compiled(x), expected[0])
        same(compiled(x.repeat(2, 1, 1, 1).contiguous(memory_format=torch.channels_last))[:2], expected[0])


def test_ops_keeps_convolutions_out(spoiled, taken):
    model, x, _ = spoiled
    with dotwise.enabled("fp16x1", ops=["matmul"]):
        step(model, model, x)
    assert not taken


def test_a_second_derivative_is_routed_and_right(device, taken):
    def penalty(input, weight):
        leaves = [x.detach().requires_grad_() for x in (input, weight)]
        first = torch.autograd.grad(
            functional.conv2d(*leaves, stride=2).square().sum(), leaves, create_graph=True
        )
        return torch.autograd.grad(sum(x.sum() for x in first), leaves)

    input, weight = whole(2, 4, 6, 5, device=device), whole(4, 4, 3, 2, device=device)
    with dotwise.enabled("fp16x3"):
        found = penalty(input, weight)
    same([x.double() for x in found], list(penalty(input.double(), weight.double())))
    assert len(taken) > 3


def test_gradients_for_each_sample_by_vmap(spoiled):
    model, x, expected = spoiled
    with dotwise.enabled("fp16x1"):
        same(torch.func.vmap(torch.func.grad(lambda one: model(one).sum()))(x), expected[1])


def test_autocast_other_types_and_empty_batches_stay_pytorchs(cpu, taken):
    input, weight, bias, _ = LAYER.draw(DEVICE)
    with dotwise.enabled("fp16x3"):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert functional.conv2d(input, weight, bias).dtype == torch.bfloat16
        assert LAYER(input.double(), weight.double()).dtype == torch.float64
        assert LAYER(input[:0], weight).shape == (0, 4, 5, 5)
    assert not taken


WRONG = {
    "channels": lambda x, w: functional.conv2d(x[:, :3], w),
    "bias": lambda x, w: functional.conv2d(x, w, w[0, 0, 0]),
    "type": lambda x, w: functional.conv2d(x, w.double()),
    "stride": lambda x, w: functional.conv2d(x, w, stride=0),
    "filter": lambda x, w: functional.conv2d(x, w, dilation=4),
    "groups": lambda x, w: functional.conv2d(x, w, groups=3),
    "output padding": lambda x, w: functional.conv_transpose2d(x, w, output_padding=1),
    "no output": lambda x, w: functional.conv_transpose2d(x, w, padding=9),
    "gradient": lambda x, w: nn.grad.conv2d_input(x.shape, w, x),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_call_gets_pytorchs_own_error(cpu, name):
    input, weight, *_ = LAYER.draw(DEVICE)
    with pytest.raises(RuntimeError) as theirs:
        WRONG[name](input, weight)
    with dotwise.enabled("fp16x3"), pytest.raises(RuntimeError) as ours:
        WRONG[name](input, weight)
    assert str(ours.value).splitlines()[0] == str(theirs.value).splitlines()[0]


@pytest.mark.parametrize("layer", [Layer((3, 4, 8, 7), 6, 3, 2), Layer((3, 4, 6), 6, 3, 2, 1, 1, 2, True, 1)])
def test_float64_gives_each_pass_with_its_strides(cpu, monkeypatch, layer):
    monkeypatch.setattr(
        route, "_find_step", lambda problem, *_: route.Step(problem, "float64", "", route.IEEE)
    )
    monkeypatch.setattr(pytorch, "WIDENED", 100)
    fallback.forget_routes()
    tensors = layer.draw(cpu, LAYOUTS["last"])
    found = check(layer, tensors, "fp16x3", "ieee")
    fallback.forget_routes()
    assert [x.stride() for x in found] == [x.stride() for x in layer.passes(*tensors)]


@pytest.fixture
def any_size(levels, monkeypatch):
    """A level takes our kernels wherever it may."""
    monkeypatch.setattr("dotwise.ops.policy.MARGIN", 0)
    monkeypatch.setattr(route, "MIN_FLOPS", {False: 0, True: 0})
    fallback.forget_routes()
    yield levels
    fallback.forget_routes()


def run_level(layer, tensors):
    """As the drop-in would, which installs no hook for a level on a CPU."""
    given = layer.arguments(*tensors)[0]
    return follow_route(lookup.route_of(given, "highest"), pipeline.run, given)


def test_a_level_that_runs_out_of_memory_falls_back_with_one_warning(any_size, lenient, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    layer = Layer((1, 32, 6, 6), 32)
    tensors = layer.draw(any_size)
    taken, result = run_level(layer, tensors)
    assert taken.scheme.name == "fp16x3"
    assert_right([result], layer, tensors)
    monkeypatch.setattr("dotwise.runtime.pipeline.Pipeline.__call__", fail)
    with pytest.warns(RuntimeWarning, match="ran out of GPU memory") as warned:
        routes = [run_level(layer, tensors)[0] for _ in range(2)]
    assert (len(warned), {x.steps[0].way for x in routes} <= {"torch", "float32"}) == (1, True)
