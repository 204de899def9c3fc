"""What only a GPU shows: cuDNN's flag, graphs, streams and large tensors."""

import pytest
import torch
from torch.nn import functional

import dotwise
from dotwise.numerics.judge import normwise
from dotwise.ops.conv.lookup import route_of
from tests.ops.conv.support import LAYOUTS, Layer, assert_right
from tests.support import DEVICE, assert_same_bits

pytestmark = pytest.mark.gpu

LARGE = Layer((16, 256, 64, 64), 256)
LEFT = {
    "small": Layer((2, 64, 12, 12), 64),
    "stem": Layer((4, 4, 40, 40), 32, 7, 2, 3),
    "transposed": Layer((2, 64, 9, 9), 32, 4, 2, 1, 1, 1, True),
    "line": Layer((4, 64, 50), 64, 3, 2),
    "transposed line": Layer((4, 64, 25), 32, 3, 2, 1, 1, 2, True, 1),
    "volume": Layer((2, 16, 8, 8, 8), 16),
    "depthwise": Layer((4, 64, 20, 20), 64, groups=64),
}


def errors(found, layer, tensors):
    exact = layer.passes(*(x.double() for x in tensors))
    return [normwise([x], [y]) for x, y in zip(found[:3], exact, strict=False)]


@pytest.mark.parametrize("layout", ["first", "last", "gaps"])
@pytest.mark.parametrize("name", LEFT)
def test_the_highest_level_holds_for_what_cudnn_runs_and_writes_no_flag(name, layout):
    layer = LEFT[name]
    tensors = layer.draw(DEVICE, LAYOUTS[layout])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        theirs = layer.passes(*tensors)
        with dotwise.enabled("highest"):
            # From its third call on, a layer takes a shortcut.
            found = [layer.passes(*tensors) for _ in range(4)][-1]
            assert torch.backends.cudnn.allow_tf32
    # TF32 errs by 2^-12 in these sums, and float32 by a few times 2^-24.
    assert max(errors(found, layer, tensors)) < 2.0**-18
    assert [x.stride() for x in found] == [x.stride() for x in theirs]


@pytest.mark.usefixtures("fast")
@pytest.mark.parametrize(("tf32", "scheme"), [(False, "fp16x3"), (True, "fp16x1")])
def test_a_large_layer_follows_cudnns_flag_with_no_more_error(taken, tf32, scheme):
    tensors = LARGE.draw(DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        theirs = errors(LARGE.passes(*tensors), LARGE, tensors)
        with dotwise.enabled():
            ours = errors(LARGE.passes(*tensors), LARGE, tensors)
    assert {step.scheme.name for step in taken} == {scheme}
    # One piece and TF32 keep the same bits, so their errors differ by chance.
    assert all(x <= y * (1.05 if tf32 else 1) for x, y in zip(ours, theirs, strict=True))


@pytest.mark.usefixtures("fast")
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_layer_of_patches_runs_as_products_with_float32s_accuracy(layout):
    layer = Layer((64, 3, 224, 224), 768, 16, 16, 0)
    tensors = layer.draw(DEVICE, LAYOUTS[layout])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        theirs = layer.passes(*tensors)
        assert [route_of(x, "highest").steps[-1].way for x in layer.arguments(*tensors)] == ["product"] * 2
        with dotwise.enabled("highest"):
            found = [layer.passes(*tensors) for _ in range(4)][-1]
    assert max(errors(found, layer, tensors)) < 2.0**-18
    assert [x.stride() for x in found] == [x.stride() for x in theirs]


def test_a_graph_replays_on_new_data_with_its_guard():
    layer = Layer((2, 40, 9, 9), 40)
    tensors = layer.draw(DEVICE)
    with dotwise.enabled("fp16x3"):
        with torch.cuda.stream(torch.cuda.Stream()):
            layer.passes(*tensors)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = layer.passes(*tensors)
    for scale in (1e20, 1e-20):
        tensors[0][..., :4] *= scale
        tensors[3][..., :6] /= scale
        graph.replay()
        assert_right(found, layer, tensors)


def test_the_host_never_waits():
    tensors = LARGE.draw(DEVICE)
    with dotwise.enabled("fp16x3"):
        first = LARGE.passes(*tensors)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = LARGE.passes(*tensors)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for x, y in zip(first, second, strict=True):
        assert_same_bits(x, y)


def test_extra_memory_stays_near_the_operands_size():
    input, weight, bias, _ = LARGE.draw(DEVICE)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with dotwise.enabled("fp16x3"):
        output = LARGE(input, weight, bias)
    assert torch.cuda.max_memory_allocated() - before - output.nbytes < 1.2 * (input.nbytes + weight.nbytes)


@pytest.mark.large
@pytest.mark.parametrize("taps", [1, 3])
def test_an_image_may_have_2_to_the_31_values(taken, taps):
    """With one tap, PyTorch's report 43476."""
    image = torch.ones(1, 32, 512, 512, 256 + (taps > 1), device=DEVICE)
    image[0, -1, -1, -1, -1] = 2
    with dotwise.enabled("fp16x3"):
        found = functional.conv3d(image, torch.ones(1, 32, 1, 1, taps, device=DEVICE)).flatten()
    assert (found[:-1] == 32 * taps).all()
    assert (found[-1].item(), taken[0].scheme.name) == (32 * taps + 1, "fp16x3")
