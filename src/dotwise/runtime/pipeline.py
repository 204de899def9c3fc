"""Run a list of launches over named buffers: allocate the results and the scratch memory, and launch.

A variant is the compiled kernels, which serve any sizes. A pipeline is a variant with the sizes of one shape.
A launch's `binary_key` is equal for launches which compile to the same code. Some drivers encode a TMA
descriptor wrongly unless it spans `LEAST_DESCRIBED` bytes.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from dotwise.runtime import compiling, driver, graphs
from dotwise.runtime.compat import cuda
from dotwise.runtime.launch import INTERPRETED, Descriptor, Launch
from dotwise.runtime.shapes import contiguous_strides, round_up

EPOCH = "epoch"
"""The name of a number that is new in each call. Meeting it by chance in old memory must cost only time."""

ALIGNMENT = 128
"""Scratch buffers are aligned to this many bytes. TMA needs 16, and reads fastest from whole cache lines."""

# An epoch fits an int32. Each variant counts from a start of its own, far from the others'.
_EPOCHS = 2**31
_first_epochs = itertools.count(0x2545F491, 0x1E3779B1)
_runtime, _address = triton.knobs.runtime, Tensor.data_ptr


class Sizes(NamedTuple):
    """All that differs between the shapes that one variant serves."""

    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype], ...]
    """The shape, strides and type of each result."""
    offsets: tuple[int, ...]
    """The byte at which each scratch buffer starts."""
    scratch_bytes: int
    grids: tuple[int, ...]
    """The number of programs in each step."""
    arguments: tuple
    """The `Launch.sizes` of one step after the other."""


@dataclass(frozen=True)
class Launches:
    """What a pipeline runs, and the names that its steps' buffers may have."""

    steps: tuple[Launch, ...]
    inputs: tuple[str, ...]
    """The names of the tensors that each call gives."""
    numbers: tuple[str, ...]
    """The names of the floats that each call gives."""
    outputs: dict[str, tuple[tuple[int, ...], torch.dtype]]
    """The shape and type of each result. They are contiguous."""
    scratch: dict[str, tuple[int, torch.dtype]]
    """The length and type of each buffer that lasts for one call. One allocation holds them all."""
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()
    """The shape and strides that a caller gets for each result, if they differ from those in `outputs`."""

    @property
    def binaries(self) -> tuple:
        return tuple(step.binary_key for step in self.steps)

    @property
    def has_small_descriptor(self) -> bool:
        """Whether a descriptor is so small that only Triton's launcher encodes it rightly."""
        kinds = (kind for step in self.steps for kind in step.kinds)
        return any(isinstance(each, Descriptor) and each.span < driver.LEAST_DESCRIBED for each in kinds)

    def sizes(self, device: int) -> Sizes:
        """Work out the layouts, offsets, grids and arguments of these launches' own shape."""
        shapes, dtypes = zip(*self.outputs.values(), strict=True)
        layouts = self.layouts or [(shape, contiguous_strides(shape)) for shape in shapes]
        lengths = (round_up(count * x.itemsize, ALIGNMENT) for count, x in self.scratch.values())
        *offsets, total = itertools.accumulate(lengths, initial=0)
        return Sizes(
            tuple((*layout, dtype) for layout, dtype in zip(layouts, dtypes, strict=True)),
            tuple(offsets),
            total,
            tuple(step.grid(device) for step in self.steps),
            tuple(each for step in self.steps for each in step.sizes),
        )


class Variant:
    """Compiled kernels on a device, for any sizes. The device is a GPU's index, or -1 for the interpreter."""

    def __init__(self, launches: Launches, device: int) -> None:
        self.launches, self.device, self.allocate = launches, device, cuda.allocator(device)
        self.lock, self.epoch = threading.Lock(), next(_first_epochs) % _EPOCHS
        self.given = dict.fromkeys((*launches.inputs, *launches.outputs), "pointer")
        """The name and type of each value that a call gives."""
        self.given |= dict.fromkeys(launches.numbers, "fp32") | {EPOCH: "i32"}
        self.given |= dict.fromkeys(launches.scratch, "pointer")
        self.direct: driver.Launcher | None = None
        """The launcher that calls CUDA's driver, or None unless it can launch every step."""
        if INTERPRETED:
            return
        kernels = compiling.compile_all(launches.steps, device)
        with torch.cuda.device(device):
            self.ensure_context()
            usable = driver.is_usable() and not launches.has_small_descriptor
            if usable and all(map(driver.can_launch, launches.steps, kernels)):
                self.direct = driver.Launcher(launches.steps, kernels, self.given)
            else:
                # A kernel that cannot be loaded fails now, before anything is written.
                self._loaded_by_triton  # noqa: B018

    def bind_by_triton(self, sizes: Sizes) -> list[tuple[Callable[[tuple], None], itemgetter]]:
        """Return each step's function of its buffers, and what picks those from the given values."""
        names, arguments = list(self.given), iter(sizes.arguments)
        return [
            (step.bind(kernel, grid, arguments), itemgetter(*(names.index(x) for x, _ in step.buffers)))
            for step, kernel, grid in zip(
                self.launches.steps, self._loaded_by_triton, sizes.grids, strict=True
            )
        ]

    def ensure_context(self) -> None:
        if driver.HAS_BINDINGS and not INTERPRETED:
            driver.ensure_context(self.device)

    @cached_property
    def _loaded_by_triton(self) -> list[Any]:
        return [None if INTERPRETED else compiling.load(each, self.device) for each in self.launches.steps]


class Pipeline:
    """A variant with the sizes of one shape."""

    __slots__ = ("_by_triton", "_shape", "sizes", "variant")

    def __init__(self, variant: Variant, sizes: Sizes) -> None:
        self.variant, self.sizes = variant, sizes
        self._shape: bytes | None = None
        self._by_triton: list | None = None

    def __call__(
        self, inputs: Sequence[Tensor], numbers: Sequence[float], outputs: Sequence[Tensor] | None = None
    ) -> Sequence[Tensor]:
        """Launch, and return the outputs.

        Given ones must be 16-byte aligned, and are untouched if memory runs out.
        """
        variant, sizes = self.variant, self.sizes
        # This is `torch.cuda.device`, without the microseconds that its object takes.
        device = variant.device
        before = cuda.exchange_device(device)
        try:
            outputs = outputs or [*itertools.starmap(variant.allocate, sizes.layouts)]
            tensors, hook = (*inputs, *outputs), _runtime.launch_enter_hook
            # A profiler of Triton's sees only what Triton launches.
            if variant.direct is None or getattr(hook, "calls", hook):
                self._run_by_triton(tensors, numbers)
                return outputs
            stream = cuda.raw_stream(device)
            start = cuda.raw_allocate(sizes.scratch_bytes, stream)
            try:
                call = (self, start, *map(_address, tensors), *numbers)
                try:
                    if not graphs.replay(call, stream):
                        self._launch(variant.direct, call, stream)
                except driver.NoContext:
                    variant.ensure_context()
                    self._launch(variant.direct, call, stream)
            finally:
                # The allocator gives it only to later work on this stream.
                cuda.raw_free(start)
            return outputs
        finally:
            if before != device:
                cuda.restore_device(before)

    def _launch(self, direct: driver.Launcher, call: tuple, stream: int) -> None:
        """Launch through CUDA's driver.

        `call` has this pipeline, the scratch memory, the tensors' addresses and the numbers.
        """
        variant, sizes, start = self.variant, self.sizes, call[1]
        with variant.lock:
            epoch = variant.epoch = (variant.epoch + 1) % _EPOCHS
            given = (*call[2:], epoch, *map(start.__add__, sizes.offsets))
            if self._shape is None:
                self._shape = direct.encode(given, sizes.arguments)
                direct.launch(stream, sizes.grids)
            else:
                direct.load(given, self._shape)
                direct.launch(stream, sizes.grids)
                graphs.note(call, direct.steps, stream)

    def _run_by_triton(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
        """Launch through Triton's own launcher, or its interpreter."""
        variant, sizes = self.variant, self.sizes
        variant.ensure_context()
        steps = self._by_triton = self._by_triton or variant.bind_by_triton(sizes)
        space = tensors[0].new_empty(sizes.scratch_bytes, dtype=torch.uint8)
        spans = itertools.pairwise((*sizes.offsets, sizes.scratch_bytes))
        kinds = variant.launches.scratch.values()
        scratch = (
            space[start:end].view(dtype) for (start, end), (_, dtype) in zip(spans, kinds, strict=True)
        )
        epoch = variant.epoch = (variant.epoch + 1) % _EPOCHS
        values = [*tensors, *numbers, epoch, *scratch]
        for run, pick in steps:
            run(pick(values))


def for_one_shape(launches: Launches, device: int) -> Pipeline:
    """Compile launches into a pipeline for their own shape, with no formula for others."""
    return Pipeline(Variant(launches, device), launches.sizes(device))
