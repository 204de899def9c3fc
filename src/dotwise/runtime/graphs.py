"""Replay a call's launches as one CUDA graph, once it has come often enough with the very same addresses.

PyTorch's allocator repeats its addresses in a steady loop, and a graph takes the host as long as one launch.
Graphs are built node by node, since a capture would fail if another thread synchronised the device meanwhile.
A pipeline is a plan's compiled kernels with the sizes of one shape. `beside_capture` lets a thread wait for
another stream while a CUDA graph is captured.
"""

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dotwise.runtime import driver, fallback
from dotwise.runtime.driver import check, result_of

REPEATS = 8
"""After this many launches, a call has lost about the time that building its graph takes."""
MOST_GRAPHS = 512
"""The driver takes about 115 kB of GPU memory for each graph."""
PERIOD = 2**13
"""After this many calls without a graph, counting starts anew, and graphs that have lain unused are
dropped."""
LEAST_DRIVER = 12030
"""Drivers before CUDA 12.3 cannot let a kernel of a graph start early."""


class Graph:
    """A CUDA graph of a call's launches, its `steps`, with the arguments that are loaded now.

    CUDA keeps a running graph until it has ended.
    """

    def __init__(self, steps: Sequence[driver.Step]) -> None:
        cuda, before = driver.bindings(), None
        self.launch, self.used = cuda.cuGraphLaunch, True
        with driver.beside_capture():
            graph = result_of(cuda.cuGraphCreate(0))
            try:
                for step in steps:
                    before = _append(graph, before, step)
                self.handle = result_of(cuda.cuGraphInstantiate(graph, 0))
            finally:
                cuda.cuGraphDestroy(graph)
        weakref.finalize(self, cuda.cuGraphExecDestroy, self.handle).atexit = False


def _append(graph: Any, before: Any, step: driver.Step) -> Any:
    """Add a kernel's node that follows the node `before`, if there is one, and return it."""
    cuda = driver.bindings()
    given, edge = cuda.CUDA_KERNEL_NODE_PARAMS(), cuda.CUgraphEdgeData()
    for name in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"):
        setattr(given, name, getattr(step.config, name))
    given.func, given.kernelParams = step.function, ctypes.addressof(step.table)
    node = result_of(cuda.cuGraphAddKernelNode(graph, None, 0, given))
    # A launch's only attribute is programmatic dependent launch, which lets its kernel start early.
    if step.config.numAttrs:
        edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
    if before is not None:
        # CUDA 13 has dropped the suffix.
        connect = getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies)
        result_of(connect(graph, [before], [node], [edge], 1))
    return node


@dataclass
class _Table:
    """The graphs and the counts of calls. A call is a tuple of a pipeline, its addresses and its numbers."""

    graphs: dict[tuple, Graph] = field(default_factory=dict)
    counts: dict[tuple, int] = field(default_factory=dict)
    calls: int = 0
    is_off: bool = False
    """Whether the driver is too old for these graphs, or has failed to build one."""


_table = _Table()


def replay(call: tuple, stream: int) -> bool:
    """Launch the call's graph, and return False if there is none, or if the stream is being captured."""
    if (graph := _table.graphs.get(call)) is None or (stream and torch.cuda.is_current_stream_capturing()):
        return False
    graph.used = True
    if status := graph.launch(graph.handle, stream)[0]:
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
    if len(table.graphs) >= MOST_GRAPHS or len(steps) < 2 or table.is_off:
        return
    count = table.counts[call] = table.counts.get(call, 0) + 1
    if count < REPEATS or (stream and torch.cuda.is_current_stream_capturing()):
        return
    if result_of(driver.bindings().cuDriverGetVersion()) < LEAST_DRIVER:
        table.is_off = True
        return
    try:
        table.graphs[call] = Graph(steps)
    except driver.DriverError as error:
        table.is_off = True
        fallback.warn_once(f"launches its kernels one by one, since a CUDA graph failed ({error})")
