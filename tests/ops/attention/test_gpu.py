"""What only a GPU shows: many tiles to a program, graphs, memory, and no wait for the device."""

from dataclasses import replace

import pytest
import torch

from dotwise.numerics.judge import normwise
from dotwise.ops.attention import route
from dotwise.runtime.fallback import forget_routes
from tests.ops.attention.support import assert_within_bound, draw, in_float64, ours, with_gradients
from tests.support import DEVICE, assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("precision", "size", "causal"),
    [("fp16x3", 32, True), ("fp16x3", 64, False), ("fp16x1", 64, False), ("fp16x3", 128, True)],
)
def test_programs_that_take_many_tiles_keep_the_bound_and_beat_pytorchs_error(precision, size, causal):
    tensors = draw(DEVICE, 1100, 1000, size, heads=12, batch=(5,))
    assert_within_bound(precision, tensors, grad := torch.randn_like(tensors[0]), is_causal=causal)
    exact = in_float64(tensors, grad, is_causal=causal)
    found, theirs = (
        with_gradients(each, tensors, grad, is_causal=causal)
        for each in (ours(precision), torch.nn.functional.scaled_dot_product_attention)
    )
    for x, y, z in zip(found, theirs, exact, strict=True):
        # One piece has TF32's eleven bits.
        assert normwise([x], [z]) < (normwise([y], [z]) if precision == "fp16x3" else 2.0**-10)


@pytest.mark.parametrize("descriptors", [True, False])
def test_the_portable_kernels_run_here_too(monkeypatch, descriptors):
    find = route.find_machine

    def plain(*arguments):
        machine = find(*arguments)
        target = replace(machine.gpu.target, descriptors=descriptors and machine.gpu.target.descriptors)
        return machine._replace(gluon=False, gpu=replace(machine.gpu, target=target))

    monkeypatch.setattr(route, "find_machine", plain)
    forget_routes()
    try:
        assert_within_bound("fp16x3", draw(DEVICE, 300, heads=4, key_heads=2), is_causal=True)
    finally:
        forget_routes()


def test_a_graph_replays_both_passes_with_the_guard_and_the_host_never_waits():
    tensors = draw(DEVICE, 300)

    def step():
        return with_gradients(ours("fp16x3"), tensors, is_causal=True)

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    for factor in (1e30, 1e-30):
        tensors[2][..., -1, :] *= factor
        graph.replay()
        for x, y in zip(found, step(), strict=True):
            assert_same_bits(x.contiguous(), y.contiguous())


def test_memory_grows_with_the_length_alone():
    tensors = draw(DEVICE, 65536, heads=2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, *_ = with_gradients(ours("highest"), tensors, is_causal=True)
    # The output, its gradient, three gradients and two operands' pieces, and statistics for each row.
    assert torch.cuda.max_memory_allocated() - before < 7.5 * tensors[0].nbytes
    assert normwise([out[..., -1:, :]], in_float64([tensors[0][..., -1:, :], *tensors[1:]])[:1]) < 2.0**-19
