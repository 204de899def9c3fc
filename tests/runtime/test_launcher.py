"""What CUDA's driver is handed for a pipeline's launches and graphs. A stand-in for it keeps the record."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")
pytest.importorskip("cuda.bindings")

from cuda.bindings import driver as bindings

from dotwise.runtime import driver, graphs, pipeline
from dotwise.runtime.launch import Argument, Constant, Descriptor, Launch, pointer_to
from dotwise.runtime.pipeline import Launches, Pipeline, Variant

SCRATCH = 2**40
FORMATS = {"split": ("Q", "Q", "i"), "product": ("Q", "3Q", "i", "i", "q", "q", "f", "q")}
"""Each kernel's parameters. The stand-in's tensor map holds an address and a shape."""


def launches_for(rows):
    vector, pieces = pointer_to(torch.float32), Descriptor("fp16", (rows, 64), (64, 1), (8, 64))
    sizes = Argument("i32", rows), Constant(5)
    split = Launch("split", None, rows // 8, (("a", vector), ("pieces", vector)), sizes, 4, 1)
    buffers = ("c", vector), ("pieces", pieces), ("alpha", Argument("fp32"))
    product = Launch("product", None, rows // 16, buffers, ((Argument("i64", rows << 32),),), 8, 1, pdl=True)
    scratch = {"flags": (1, torch.int32), "pieces": (rows * 64, torch.float16)}
    return Launches((split, product), ("a",), ("alpha",), {"c": ((rows,), torch.float32)}, scratch)


def expected(rows, a, c, alpha):
    pieces = SCRATCH + pipeline.ALIGNMENT
    return [
        ("split", rows // 8, a.data_ptr(), pieces, rows),
        ("product", rows // 16, c.data_ptr(), pieces, 64, rows, rows, 64, 64, 1, alpha, rows << 32),
    ]


class Driver:
    """Keeps each kernel that would run, with its grid and the values of its parameters."""

    def __init__(self):
        self.ran, self.graphs, self.edges, self.replays, self.destroyed, self.status = [], [], [], 0, 0, 0

    def __getattr__(self, name):
        """The bindings' own types and constants need no GPU."""
        return getattr(bindings, name)

    def read(self, function, programs, table):
        name = list(FORMATS)[int(function) - 1]
        places = ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))
        values = (
            struct.unpack(x, ctypes.string_at(places[i], struct.calcsize(x)))
            for i, x in enumerate(FORMATS[name])
        )
        return name, programs, *(x for each in values for x in each)

    def cuLaunchKernelEx(self, config, function, table, _):
        self.ran.append(self.read(function, config.gridDimX, table))
        return (0,)

    def cuTensorMapEncodeTiled(self, place, type, rank, address, shape, *_):
        ctypes.memmove(place, struct.pack("3Q", address.value, *shape), 24)

    def cuTensorMapReplaceAddress(self, place, address):
        ctypes.memmove(place, struct.pack("Q", address.value), 8)

    def cuGraphCreate(self, _):
        self.graphs.append([])
        return 0, len(self.graphs)

    def cuGraphAddKernelNode(self, graph, dependencies, count, given):
        self.graphs[-1].append(self.read(given.func, given.gridDimX, given.kernelParams))
        return 0, len(self.graphs[-1])

    def cuGraphAddDependencies_v2(self, graph, first, second, edges, count):
        self.edges.append(ctypes.string_at(edges[0].getPtr(), 8))
        return (0,)

    def cuGraphInstantiate(self, graph, _):
        return self.status, graph

    def cuGraphLaunch(self, handle, stream):
        self.ran += self.graphs[handle - 1]
        self.replays += 1
        return (0,)

    def cuGraphExecDestroy(self, _):
        self.destroyed += 1

    def cuDriverGetVersion(self):
        return 0, graphs.LEAST_DRIVER

    cuGraphDestroy = cuThreadExchangeStreamCaptureMode = staticmethod(lambda *_: 0)


@pytest.fixture
def cuda(monkeypatch):
    """Gives the stand-in. Its `pipeline` makes the pipeline for so many rows, all of one variant."""
    found, launches = Driver(), launches_for(16)
    monkeypatch.setattr(driver, "bindings", lambda: found)
    monkeypatch.setattr(driver, "library", lambda: found)
    monkeypatch.setattr(driver, "_load", lambda kernel, _: bindings.CUfunction(kernel.number))
    monkeypatch.setattr(graphs, "_table", graphs._Table())
    monkeypatch.setattr(pipeline, "INTERPRETED", True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for name, value in {
        "exchange_device": -1,
        "raw_stream": 7,
        "raw_allocate": SCRATCH,
        "raw_free": 0,
    }.items():
        monkeypatch.setattr(pipeline.cuda, name, lambda *_, value=value: value)
    kernels = [
        SimpleNamespace(number=number, metadata=SimpleNamespace(num_warps=4, shared=0, tensordesc_meta=maps))
        for number, maps in ((1, None), (2, [{"block_size": [8, 64], "swizzle": 3}]))
    ]
    variant = Variant(launches, -1)
    variant.direct = driver.Launcher(launches.steps, kernels, variant.given)
    found.pipeline = lambda rows: Pipeline(variant, launches_for(rows).sizes(-1))
    return found


def test_shapes_that_take_turns_on_one_variant_each_get_their_own_arguments(cuda):
    pipelines, tensors = {rows: cuda.pipeline(rows) for rows in (32, 4096)}, torch.empty(6, 16)
    for a, rows, alpha in zip(tensors, (32, 4096, 32, 32, 4096, 32), range(6), strict=True):
        (c,) = pipelines[rows]((a,), (alpha,))
        assert (cuda.ran[-2:], c.shape) == (expected(rows, a, c, alpha), (rows,))


def repeat(run, a, c, alpha=1.0, times=graphs.REPEATS + 1):
    for _ in range(times):
        run((a,), (alpha,), (c,))


def test_a_repeated_call_becomes_one_graph_with_the_same_launches_and_the_early_start(cuda):
    a, c = torch.empty(2, 32)
    repeat(cuda.pipeline(32), a, c, times=graphs.REPEATS + 4)
    assert cuda.ran == expected(32, a, c, 1) * (graphs.REPEATS + 4)
    assert (len(cuda.graphs), cuda.replays, cuda.edges) == (1, 3, [bytes([1, 0, 1, 0, 0, 0, 0, 0])])


def test_a_graph_serves_no_call_with_another_address_number_or_shape(cuda):
    (a, c, other), run = torch.empty(3, 32), cuda.pipeline(32)
    repeat(run, a, c)
    for each, rows, *given in (
        (run, 32, other, c, 1),
        (run, 32, a, other, 1),
        (run, 32, a, c, 2),
        (cuda.pipeline(16), 16, a, c, 1),
    ):
        repeat(each, *given, times=1)
        assert cuda.ran[-2:] == expected(rows, *given)
    assert (len(cuda.graphs), cuda.replays) == (1, 0)


def test_a_programs_own_capture_gets_plain_launches(cuda, monkeypatch):
    (a, c, other), run = torch.empty(3, 32), cuda.pipeline(32)
    repeat(run, a, c)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    repeat(run, a, c)
    repeat(run, other, c)
    assert (len(cuda.graphs), cuda.replays) == (1, 0)


def test_graphs_are_bounded_and_only_those_that_lie_unused_make_room(cuda, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    monkeypatch.setattr(graphs, "PERIOD", 100)
    (a, c), run = torch.empty(2, 32), cuda.pipeline(32)
    for alpha in range(5):
        repeat(run, a, c, alpha)
    assert [each[-1][-2] for each in cuda.graphs] == [0, 1]
    for _ in range(300):
        for alpha in (0, 7, 8):
            repeat(run, a, c, alpha, times=1)
    assert ([each[-1][-2] for each in cuda.graphs], cuda.destroyed) == ([0, 1, 7], 1)


def test_calls_that_never_repeat_leave_no_more_than_a_periods_counts(cuda, monkeypatch):
    monkeypatch.setattr(graphs, "PERIOD", 10)
    (a, c), run = torch.empty(2, 32), cuda.pipeline(32)
    for alpha in range(95):
        repeat(run, a, c, alpha, times=1)
    assert (0 < len(graphs._table.counts) <= 10, cuda.graphs) == (True, [])


def test_a_graph_that_fails_warns_once_and_every_call_still_runs_once(cuda, lenient):
    (a, c), cuda.status = torch.empty(2, 32), 2
    with pytest.warns(RuntimeWarning, match="a CUDA graph failed .* error 2") as warned:
        repeat(cuda.pipeline(32), a, c, times=30)
    assert (len(warned), len(cuda.graphs), cuda.ran) == (1, 1, expected(32, a, c, 1) * 30)
