"""Replay a call's launches as one CUDA graph, once it has come often enough with the very same addresses.

PyTorch's allocator repeats its addresses in a steady loop, and a graph takes the host as long as one launch.
Graphs are built node by node, since a capture would fail if another thread synchronised the device meanwhile.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field

import torch

from dotwise.runtime import driver, fallback
from dotwise.runtime.driver import check

REPEATS = 8
"""After so many launches, a call has lost about the time that building its graph takes."""
MOST_GRAPHS = 512
"""The driver takes about 115 kB of GPU memory for each graph."""
PERIOD = 2**13
"""After so many calls without a graph, counting starts anew, and graphs that have lain unused are dropped."""

_EARLY_EDGE = (c_uint8 * 8)(1, 0, 1)
"""CUDA's `CUgraphEdgeData` for a kernel that may start while the one before it ends."""


class _Node(ctypes.Structure):
    """CUDA's `CUDA_KERNEL_NODE_PARAMS_v1`."""

    _fields_ = (
        ("function", c_void_p),
        ("programs", c_uint32),
        ("sizes", c_uint32 * 6),
        ("table", c_void_p),
        ("extra", c_void_p),
    )


class Graph:
    """A CUDA graph of steps, with the arguments that are loaded now.

    CUDA keeps a running graph until it has ended.
    """

    def __init__(self, steps: Sequence[driver.Step]) -> None:
        cuda, graph, before = driver.cuda(), c_void_p(), None
        self.handle, self.launch, self.used = c_void_p(), cuda.cuGraphLaunch, True
        with driver.beside_capture():
            check(cuda.cuGraphCreate(byref(graph), 0))
            try:
                for step in steps:
                    before = _append(graph, before, step)
                check(cuda.cuGraphInstantiateWithFlags(byref(self.handle), graph, c_uint64(0)))
            finally:
                cuda.cuGraphDestroy(graph)
        weakref.finalize(self, cuda.cuGraphExecDestroy, self.handle).atexit = False


def _append(graph: c_void_p, before: c_void_p | None, step: driver.Step) -> c_void_p:
    """Add a kernel's node that follows the node `before`, and return it."""
    (config, function, table), cuda, node = step, driver.cuda(), c_void_p()
    given = _Node(function, config.programs, config.sizes, ctypes.addressof(table))
    check(cuda.cuGraphAddKernelNode(byref(node), graph, None, c_size_t(0), byref(given)))
    if before is not None:
        edge = _EARLY_EDGE if config.attribute_count else None
        check(cuda.cuGraphAddDependencies_v2(graph, byref(before), byref(node), edge, c_size_t(1)))
    return node


@dataclass
class _Table:
    """The graphs and the counts of calls. A call is a tuple of a pipeline, its addresses and its numbers."""

    graphs: dict[tuple, Graph] = field(default_factory=dict)
    counts: dict[tuple, int] = field(default_factory=dict)
    calls: int = 0
    has_failed: bool = False


_table = _Table()


def replay(call: tuple, stream: int) -> bool:
    """Launch the call's graph, and return False if there is none, or if the stream is being captured."""
    if (graph := _table.graphs.get(call)) is None or (stream and torch.cuda.is_current_stream_capturing()):
        return False
    graph.used = True
    if status := graph.launch(graph.handle, c_void_p(stream)):
        check(status)
    return True


def note(call: tuple, steps: Sequence[driver.Step], stream: int) -> None:
    """Count a call whose steps have just been launched, and build its graph if it has come often enough."""
    table = _table
    table.calls += 1
    if table.calls >= PERIOD:
        table.calls, table.counts = 0, {}
        table.graphs = {key: graph for key, graph in table.graphs.copy().items() if graph.used}
        for graph in table.graphs.copy().values():
            graph.used = False
    if len(table.graphs) >= MOST_GRAPHS or len(steps) < 2 or table.has_failed:
        return
    count = table.counts[call] = table.counts.get(call, 0) + 1
    if count < REPEATS or (stream and torch.cuda.is_current_stream_capturing()):
        return
    # Drivers before CUDA 12.3 lack this, and so cannot let a kernel of a graph start early.
    if hasattr(driver.cuda(), "cuGraphAddDependencies_v2"):
        try:
            table.graphs[call] = Graph(steps)
        except driver.DriverError as error:
            table.has_failed = True
            fallback.warn_once(f"launches its kernels one by one, since a CUDA graph failed ({error})")
