"""Calls that dotwise replays as CUDA graphs, on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

import dotwise
from dotwise.ops.gemm.cases import DATA
from tests.support import DEVICE, assert_same_bits

pytestmark = pytest.mark.gpu

CALLS = {
    "product": (torch.mm, (2048, 2048), (2048, 2048)),
    "split-k": (torch.mm, (768, 32768), (32768, 768)),
    "attention": (lambda x, y: functional.scaled_dot_product_attention(x, y, y), *[(8, 16, 1024, 64)] * 2),
    "convolution": (functional.conv2d, (16, 256, 34, 34), (256, 256, 3, 3)),
}


@pytest.fixture
def graphs(fast, monkeypatch):
    from dotwise.runtime import graphs

    monkeypatch.setattr(graphs, "_table", graphs._Table())
    with dotwise.enabled("highest"):
        yield graphs


def until_replayed(graphs, call):
    before = len(graphs._table.graphs)
    for _ in range(3 * graphs.REPEATS):
        call()
    assert len(graphs._table.graphs) > before


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_has_the_bits_of_plain_launches_on_new_values_and_keeps_the_guard(graphs, monkeypatch, name):
    function, *shapes = CALLS[name]
    a, b = (torch.randn(each, device=DEVICE) for each in shapes)
    copies = list(a.new_empty(4, *a.shape))
    until_replayed(graphs, lambda: function(a, b))
    replay, replayed = graphs.replay, []
    monkeypatch.setattr(graphs, "replay", lambda *x: replayed.append(replay(*x)) or replayed[-1])
    for factor in (1e20, 1, 1e-20, 1):
        a.normal_().view(-1)[::1001] *= factor
        b.normal_().view(-1)[::3] /= factor
        plain, ways = function(copies.pop().copy_(a), b).cpu(), replayed[-1:]
        # The allocator's blocks may have moved, and the call then needs a new graph.
        for _ in range(5 * graphs.REPEATS):
            found = function(a, b).cpu()
            if replayed[-1]:
                break
        assert [*ways, replayed[-1]] == [False, True]
        assert_same_bits(found, plain)


def test_a_replayed_call_can_still_be_captured_by_the_program(graphs):
    a, b, out = torch.randn(3, 2048, 2048, device=DEVICE)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        until_replayed(graphs, lambda: torch.mm(a, b, out=out))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        for _ in range(2 * graphs.REPEATS):
            torch.mm(a, b, out=out)
    for operand, hostile in zip((a, b), DATA["hostile"](a, b), strict=True):
        operand.copy_(hostile)
    graph.replay()
    assert_same_bits(out, a @ b)


def test_threads_replay_on_streams_of_their_own_while_another_waits_for_the_device(graphs):
    pairs = torch.randn(3, 2, 2048, 2048, device=DEVICE)
    expected = [a @ b for a, b in pairs]
    torch.cuda.synchronize()

    def work(place):
        with torch.cuda.stream(torch.cuda.Stream()):
            same = [(torch.mm(*pairs[place]) == expected[place]).all() for _ in range(5 * graphs.REPEATS)]
            torch.cuda.synchronize()
            return all(same)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))
    assert graphs._table.graphs
