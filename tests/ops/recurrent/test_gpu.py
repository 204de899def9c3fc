"""What only a GPU shows: cuDNN's flag, programs that wait for each other, graphs, streams and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dotwise
from tests.ops.recurrent.support import LAYERS, assert_like_float32, with_gradients
from tests.support import DEVICE, assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", LAYERS)
def test_the_highest_level_holds_for_a_small_layer_and_writes_no_flag(kind):
    layer, x = LAYERS[kind]().to(DEVICE), torch.randn(5, 5, 24, device=DEVICE)
    with dotwise.enabled("highest"):
        found = with_gradients(layer, x, "packed")
        assert torch.backends.cudnn.rnn.fp32_precision == "tf32"
    assert_like_float32(found, layer, lambda *x: with_gradients(*x, "packed"), x)


@pytest.fixture
def middle():
    layer, x = nn.LSTM(512, 512, device=DEVICE), torch.randn(40, 64, 512, device=DEVICE)
    with dotwise.enabled("highest"):
        yield layer, x, with_gradients(layer, x, "batched")


def test_a_layer_of_512_units_has_float32s_error_and_the_host_never_waits(middle):
    layer, x, first = middle
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = with_gradients(layer, x, "batched")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_like_float32(found, layer, lambda *x: with_gradients(*x, "batched"), x)
    assert_same_bits(found[0], first[0])


def test_streams_that_share_the_gpu_neither_deadlock_nor_change_a_bit(middle):
    layer, x, first = middle

    def repeat(_):
        with torch.cuda.stream(torch.cuda.Stream()), dotwise.enabled("highest"), torch.no_grad():
            return all(torch.equal(each, first[0]) for each in [layer(x)[0] for _ in range(20)])

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, range(4)))


def test_a_graph_replays_on_new_data(middle):
    layer, x, _ = middle
    with torch.no_grad():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = layer(x)[0]
        x.mul_(-2)
        graph.replay()
        assert_same_bits(found, layer(x)[0])


def test_memory_stays_near_cudnns():
    layer, x, peaks = nn.LSTM(512, 512, 2, device=DEVICE), torch.randn(100, 128, 512, device=DEVICE), []
    for precision in ("tf32", "highest") * 2:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with dotwise.enabled(precision, ops=["recurrent"]):
            with_gradients(layer, x, "batched")
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[3] < 1.25 * peaks[2]
