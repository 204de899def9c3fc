"""Run a list of launches over named buffers: allocate the results and the scratch memory, and launch."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
import triton
from torch import Tensor

from dotwise.runtime import compiling, driver
from dotwise.runtime.compat import cuda
from dotwise.runtime.launch import INTERPRETED, Launch
from dotwise.runtime.shapes import contiguous_strides

EPOCH = "epoch"
"""The name of a number that is new in each call. Meeting it by chance in old memory must cost only time."""

ALIGNMENT = 128
"""Bytes. A descriptor needs 16, and reads fastest from whole lines of the cache."""

_EPOCHS = 2**31
_first_epochs = itertools.count(0x2545F491, 0x1E3779B1)
_runtime, _address = triton.knobs.runtime, Tensor.data_ptr


@dataclass(frozen=True)
class Launches:
    """What a pipeline runs, and the names that its steps' buffers may have."""

    steps: tuple[Launch, ...]
    inputs: tuple[str, ...]
    """Tensors that each call gives."""
    numbers: tuple[str, ...]
    """Floats that each call gives."""
    outputs: dict[str, tuple[tuple[int, ...], torch.dtype]]
    """The shape and type of each result. They are contiguous."""
    scratch: dict[str, tuple[int, torch.dtype]]
    """The length and type of each buffer that lasts for one call. One allocation holds them all."""
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()
    """The shape and strides in which a caller gets each result's memory, if not as it is."""

    @property
    def binaries(self) -> tuple:
        return tuple(step.binary for step in self.steps)


class Pipeline:
    """Launches that are compiled for a device: a GPU's index, or -1 for the CPU under the interpreter."""

    def __init__(self, launches: Launches, device: int) -> None:
        self.launches, self.device, self._allocate = launches, device, cuda.allocator(device)
        shapes, dtypes = zip(*launches.outputs.values(), strict=True)
        layouts = launches.layouts or [(shape, contiguous_strides(shape)) for shape in shapes]
        self._outputs = [(*layout, dtype) for layout, dtype in zip(layouts, dtypes, strict=True)]
        sizes = (
            -(-count * dtype.itemsize // ALIGNMENT) * ALIGNMENT for count, dtype in launches.scratch.values()
        )
        *self._offsets, self._size = itertools.accumulate(sizes, initial=0)
        self._start, self._addresses = 0, self._offsets
        self._lock, self._epoch = threading.Lock(), next(_first_epochs) % _EPOCHS

        names = [*launches.inputs, *launches.outputs, *launches.numbers, EPOCH, *launches.scratch]
        self._picks = [
            itemgetter(*(names.index(name) for name, _ in each.buffers)) for each in launches.steps
        ]
        self.direct: list[tuple[Any, Any]] | None = None
        """The steps as the driver launches them, if it can launch every one."""
        if not INTERPRETED:
            kernels = compiling.compile_all(launches.steps, device)
            with torch.cuda.device(device):
                self._ensure_context()
                runs = [driver.bind_directly(*x, device) for x in zip(launches.steps, kernels, strict=True)]
                if all(runs):
                    self.direct = list(zip(runs, self._picks, strict=True))
                else:
                    # A kernel that cannot be loaded fails now, before anything is written.
                    self._bound_by_triton  # noqa: B018

    def __call__(
        self, inputs: Sequence[Tensor], numbers: Sequence[float], outputs: Sequence[Tensor] | None = None
    ) -> Sequence[Tensor]:
        """Outputs that are given start on a multiple of 16 bytes. Memory is taken before they are touched."""
        # This is `torch.cuda.device`, without the microseconds that its object takes.
        device = self.device
        before = cuda.exchange_device(device)
        try:
            outputs = outputs or list(itertools.starmap(self._allocate, self._outputs))
            tensors, hook = (*inputs, *outputs), _runtime.launch_enter_hook
            # A profiler of Triton's sees only what Triton launches.
            if self.direct is None or getattr(hook, "calls", hook):
                self._run_by_triton(tensors, numbers)
                return outputs
            stream = cuda.raw_stream(device)
            start = cuda.raw_allocate(self._size, stream)
            try:
                with self._lock:
                    if start != self._start:
                        self._start, self._addresses = start, [start + offset for offset in self._offsets]
                    epoch = self._epoch = (self._epoch + 1) % _EPOCHS
                    values = [*map(_address, tensors), *numbers, epoch, *self._addresses]
                    for run, pick in self.direct:
                        run(stream, pick(values))
            finally:
                # The allocator gives it only to later work on this stream.
                cuda.raw_free(start)
            return outputs
        finally:
            if before != device:
                cuda.restore_device(before)

    def _run_by_triton(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
        self._ensure_context()
        runs, space = self._bound_by_triton, tensors[0].new_empty(self._size, dtype=torch.uint8)
        scratch = (
            space[start : start + count * dtype.itemsize].view(dtype)
            for (count, dtype), start in zip(self.launches.scratch.values(), self._offsets, strict=True)
        )
        epoch = self._epoch = (self._epoch + 1) % _EPOCHS
        values = [*tensors, *numbers, epoch, *scratch]
        for run, pick in zip(runs, self._picks, strict=True):
            run(pick(values))

    @cached_property
    def _bound_by_triton(self) -> list[Callable[[tuple], None]]:
        device = self.device
        return [
            x.bind(device, None if INTERPRETED else compiling.load(x, device)) for x in self.launches.steps
        ]

    def _ensure_context(self) -> None:
        if driver.AVAILABLE and not INTERPRETED:
            driver.ensure_context(self.device)
