"""What a device offers to a route, which is the choice between dotwise's kernels and PyTorch's for a call.

A request's `card` is a GPU to predict for, in place of the real device. Its `imitation` is the GPU that
Triton's interpreter stands in for on CPU tensors. A failure names kernels that could not be compiled or
launched there, or that gave a wrong result.
"""

from typing import Any, NamedTuple

import torch

from dotwise.hardware import Gpu, devices, toolchain
from dotwise.numerics.schemes import SCHEMES, Scheme
from dotwise.runtime import fallback


class Machine(NamedTuple):
    """A device as one call finds it."""

    name: str
    gpu: Gpu | None
    """The GPU, or None where the kernels do not run."""
    why_no_kernels: str = ""
    """The reason why the kernels do not run, if they do not."""
    float64: bool = True
    gluon: bool = True
    """Whether kernels in Gluon can run. Triton's interpreter has none."""
    failures: tuple[fallback.Failure, ...] = ()
    short_of_memory: bool = False
    """Whether this call has already run out of memory, so that it must do without scratch buffers."""

    def barring(self, kernels: frozenset[str]) -> fallback.Failure | None:
        """Return the failure that keeps these kernels from running together, or None."""
        return next((each for each in self.failures if each.kernels <= kernels), None)

    def check_runs(self, scheme: Scheme) -> None:
        """Raise `ValueError` unless the scheme can run, in kernels or in PyTorch operations."""
        if self.gpu is None and (self.name.startswith("cuda") or not self.float64):
            raise ValueError(
                f"scheme {scheme.name!r} cannot run on {self.name}: {self.why_no_kernels}; use a level"
            )
        if self.gpu is not None and not (target := self.gpu.target).runs(scheme):
            usable = ", ".join(name for name, other in SCHEMES.items() if target.runs(other))
            raise ValueError(
                f"scheme {scheme.name!r} cannot run on {self.name} ({target.name}); use a level or {usable}"
            )


INTERPRETED_PRECISIONS = frozenset(SCHEMES)
"""The precisions at which CPU tensors take the kernels under Triton's interpreter."""


def imitation_for(device_type: str, precision: str | None) -> toolchain.Imitation | None:
    """Return the GPU that Triton's interpreter stands in for, if the interpreter would run this call."""
    interpreted = device_type == "cpu" and precision in INTERPRETED_PRECISIONS and toolchain.interpreting()
    return toolchain.imitation if interpreted else None


def find_machine(request: Any, device: torch.device, has_opaque_subclass: bool = False) -> Machine:
    """Describe the device for a request's `card`, `imitation` and `short_of_memory`.

    `has_opaque_subclass` is for a tensor subclass whose values need not lie in its memory.
    """
    if request.card:
        return Machine(str(device), request.card)
    why: str | None
    if device.type != "cuda" and not request.imitation:
        why = f"there are no kernels for {device.type} tensors"
    elif has_opaque_subclass:
        why = "the kernels cannot read this tensor subclass"
    else:
        why = toolchain.triton_shortfall()
    if why:
        return Machine(str(device), None, why, devices.has_float64(device))
    gpu = Gpu(request.imitation.target, sms=1) if request.imitation else devices.describe_gpu(device)
    failures, gluon = fallback.failures_on(gpu.target.name), not toolchain.interpreting()
    return Machine(str(device), gpu, gluon=gluon, failures=failures, short_of_memory=request.short_of_memory)
