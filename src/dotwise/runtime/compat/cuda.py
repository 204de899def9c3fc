"""The current device, its stream and its allocator, without the objects that PyTorch wraps them in.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
`PRIVATE_FAST_PATHS` is the feature of the private names that only stand in for a slower public function.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dotwise.runtime.compat.feature import PRIVATE_FAST_PATHS, Feature, do_nothing

_LATE_START = Feature("the drop-in starts CUDA as soon as it is enabled")

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def _public_exchange(device: int) -> int:
    """Make a device current, and return the one that was."""
    before = torch.cuda.current_device() if device >= 0 else device
    torch.cuda.set_device(device)
    return before


def _public_allocate(device: str, shape: tuple, strides: tuple, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _start_now(callback: Callable[[], None]) -> None:
    """Start CUDA and call back at once, where PyTorch cannot defer the call."""
    if torch.cuda.is_available():
        torch.cuda.init()
        callback()


# A build for the CPU lacks some of these, and never calls them.
exchange_device = PRIVATE_FAST_PATHS.bind("torch.cuda._exchange_device", _public_exchange)
restore_device = PRIVATE_FAST_PATHS.bind("torch.cuda._maybe_exchange_device", _public_exchange)
raw_stream = PRIVATE_FAST_PATHS.bind(
    "torch._C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
raw_allocate = PRIVATE_FAST_PATHS.bind(
    "torch._C._cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, stream=stream),
)
raw_free = PRIVATE_FAST_PATHS.bind(
    "torch._C._cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete
)
spin = Feature("the measured gain of a program with short kernels is too low").bind(
    "torch.cuda._sleep", do_nothing
)
"""A function that keeps the current stream busy for a given number of cycles."""
when_cuda_starts = _LATE_START.bind("torch.cuda._lazy_call", _start_now)


@PRIVATE_FAST_PATHS.or_else(lambda device: partial(_public_allocate, "cuda" if device >= 0 else "cpu"))
def allocator(device: int) -> Allocate:
    """Return Inductor's function for a new tensor on the current GPU, or for -1 on the CPU."""
    guards = torch._C._dynamo.guards
    return guards._empty_strided_cuda if device >= 0 else guards._empty_strided_cpu  # type: ignore[attr-defined]


@_LATE_START.or_else(torch.cuda.is_available)
def has_started() -> bool:
    """Return whether CUDA has started. PyTorch calls back from inside its start-up, which counts too."""
    return torch.cuda.is_initialized() or getattr(torch.cuda._tls, "is_initializing", False)
