"""Where the hardware table has no record of a run, kernels first prove themselves on a small problem.

A variant is a list of compiled kernels, for any sizes. A judge holds a result's exact values in float64, and
the magnitudes that its error bound multiplies. `past_the_drop_in` runs a function on PyTorch's own kernels.
`beside_capture` lets a thread wait for another stream while a CUDA graph is captured.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.hardware import TENSOR_COLUMNS, devices, toolchain
from dotwise.numerics.judge import Judge, Relative
from dotwise.runtime import compiling, driver
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.compat import flags
from dotwise.runtime.fallback import CannotCheckNow, Failure, KernelError
from dotwise.runtime.launch import INTERPRETED, Launch
from dotwise.runtime.pipeline import Launches, Variant, for_one_shape


class Probe(NamedTuple):
    """A small problem that compiles to the very kernels of a real one. Its tensors are on the CPU."""

    launches: Launches
    inputs: tuple[Tensor, ...]
    """Each input's memory, from its first element on."""
    numbers: tuple[float, ...]
    judges: tuple[Judge, ...]
    """A judge for each output that is not empty."""
    bound: Relative
    """What the judges allow, relative to the size of an element's terms."""


_proven: set[tuple] = set()


def build(
    launches: Launches, device: int, probe: Callable[[], Probe], later: Callable[[], Iterable[Launch]] = tuple
) -> Variant:
    """Return a variant whose results can be used. Raises `KernelError` if it does not compile or is wrong.

    `later` gives launches that are worth compiling beside these, such as a backward pass's.
    """
    if not INTERPRETED:
        for each in zip(launches.steps, compiling.compile_all(launches.steps, device, later), strict=True):
            check_fit(*each)
    variant, identity = Variant(launches, device), (device, launches.binaries)
    if not is_trusted(device) and identity not in _proven:
        with flags.without_torch_function(), torch.no_grad():
            small = past_the_drop_in(probe)
            assert small.launches.binaries == launches.binaries, "the probe would prove other kernels"
            _prove(small, device)
        _proven.add(identity)
    return variant


def check_fit(launch: Launch, kernel: Any) -> None:
    """Refuse a kernel that needs too much tensor memory.

    Triton compiles it to a trap, which ends the program.
    """
    if (columns := getattr(kernel.metadata, "tmem_size", None) or 0) > TENSOR_COLUMNS:
        cause = f"needs {columns} columns of tensor memory, and the card has {TENSOR_COLUMNS}"
        raise KernelError(Failure(frozenset([launch.name]), cause))


def is_trusted(device: int) -> bool:
    """Return whether the GPU tests have passed on this architecture with this Triton and its own
    assembler."""
    if INTERPRETED:
        return True
    target = devices.describe_gpu(torch.device("cuda", device)).target
    return toolchain.triton_version() in target.run_on and toolchain.has_own_assembler(target.name)


def _prove(probe: Probe, device: int) -> None:
    """Run a probe, and raise `KernelError` if any result is outside its bound."""
    # One program of a persistent kernel takes every tile, as each takes many of a large problem's.
    steps = tuple(
        replace(each, programs=1) if each.programs_per_sm else each for each in probe.launches.steps
    )
    pipeline = for_one_shape(replace(probe.launches, steps=steps), device)
    place = torch.device("cuda", device) if device >= 0 else torch.device("cpu")
    with _aside(place) if device >= 0 else nullcontext():
        outputs = [
            torch.full(shape, torch.nan, dtype=dtype, device=place)
            for shape, dtype in probe.launches.outputs.values()
        ]
        pipeline([each.to(place) for each in probe.inputs], probe.numbers, outputs)
        outputs = [each.cpu() for each in outputs]
    for judge, output in zip(probe.judges, filter(Tensor.numel, outputs), strict=True):
        errors = judge.errors(output, probe.bound)
        assert errors is not None, "the probe has no element to compare"
        if errors.share > 1:
            cause = f"failed a self-check against float64, with {errors.share:.3g} times the allowed error"
            raise KernelError(Failure(frozenset(each.name for each in steps), cause))


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """Run on a side stream, so that the host waits for none of the program's work and no graph captures
    this."""
    with torch.cuda.device(device):
        capturing = torch.cuda.is_current_stream_capturing()
        if capturing and not driver.IS_CUDA:
            raise CannotCheckNow("cannot check a kernel whose first call is inside the capture of a graph")
        with driver.beside_capture() if capturing else nullcontext(), torch.cuda.stream(_stream(device)):
            yield


def _stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream other than the current one, which PyTorch's pool may hand out again."""
    stream = torch.cuda.Stream(device)
    return torch.cuda.Stream(device) if stream == torch.cuda.current_stream(device) else stream
