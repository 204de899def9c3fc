"""On a machine with no GPU, give a target's answers to what a kernel library asks about its device."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.overrides import TorchFunctionMode

from dotwise.hardware import Target, devices
from dotwise.hardware.toolchain import gpu_target

SMS = 4
"""The number of SMs is small, so that a persistent kernel goes round its loop on a test's problem."""
# The emulated GPU reports these registers and threads per SM, and these bytes of memory.
REGISTERS = 2**16
THREADS = 2048
MEMORY = 16 * 2**30
VENDORS = {"cuda": "NVIDIA", "hip": "AMD", "xpu": "Intel"}


@contextmanager
def answering_for(target: Target) -> Iterator[None]:
    """Answer questions about the device as that target.

    `is_available()` stays false, since PyTorch acts on it.
    """
    driver = _Driver(target)
    with (
        patch.multiple(triton.runtime.driver, _active=driver, _default=driver),
        patch.multiple(torch.cuda, **driver.answers),
        patch.multiple(torch.xpu, **driver.answers) if driver.is_intel else nullcontext(),
    ):
        yield


@contextmanager
def standing_in(target: Target) -> Iterator[None]:
    """Answer for the target, and put on the CPU each tensor that is asked for on a GPU."""
    with answering_for(target), _OnTheCpu():
        yield


def standing_in_if_absent(target: Target) -> AbstractContextManager[None]:
    """Stand in for the target on a machine with no GPU, and otherwise leave the real one to answer."""
    return nullcontext() if devices.has_any_gpu() else standing_in(target)


class _Driver:
    """A stand-in for Triton's driver."""

    def __init__(self, target: Target) -> None:
        self._target, self._card, self.utils = target, _card(target), self
        self.is_intel = gpu_target(target.name).backend == "xpu"
        self.answers: dict[str, Any] = {
            "get_device_properties": lambda device=None: self._card,
            "get_device_name": lambda device=None: self._card.name,
            "get_device_capability": self.get_device_capability,
            "is_bf16_supported": lambda including_emulation=True: target.multiplies("bf16"),
            "current_device": self.get_current_device,
            "set_device": self.set_current_device,
            "synchronize": lambda device=None: None,
            "device": _Selection,
        }
        """The stand-ins for these functions of `torch.cuda`."""

    def get_current_target(self) -> Any:
        return gpu_target(self._target.name)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: Any) -> None:
        """Do nothing, since there is only one device."""

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return self._card.major, self._card.minor

    def get_device_properties(self, device: Any = None) -> dict[str, Any]:
        return {
            "max_shared_mem": self._target.shared_memory,
            "max_num_regs": REGISTERS,
            "multiprocessor_count": SMS,
            "warpSize": self._card.warp_size,
            "max_threads_per_sm": THREADS,
            "arch": self._target.name,
        }

    def get_device_interface(self) -> SimpleNamespace:
        return SimpleNamespace(Event=_Event, **self.answers)

    def get_benchmarker(self) -> Callable[..., Any]:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(0)

    def clear_cache(self, cache: torch.Tensor) -> None:
        """Do nothing, since the interpreter's time depends on no cache."""


def _card(target: Target) -> SimpleNamespace:
    """Return the target's properties, as `torch.cuda.get_device_properties` names them."""
    gpu = gpu_target(target.name)
    major, minor = divmod(gpu.arch, 10) if gpu.backend == "cuda" else (0, 0)
    if gpu.backend == "hip":
        # ROCm counts gfx942 as 9.4.
        major, minor = int(gpu.arch[3:-2]), int(gpu.arch[-2], 16)
    return SimpleNamespace(
        name=f"{VENDORS[gpu.backend]} {target.cards.partition(',')[0]}",
        gcnArchName=target.name,
        major=major,
        minor=minor,
        warp_size=gpu.warp_size,
        multi_processor_count=SMS,
        max_threads_per_multi_processor=THREADS,
        regs_per_multiprocessor=REGISTERS,
        shared_memory_per_block=target.shared_memory,
        shared_memory_per_block_optin=target.shared_memory,
        shared_memory_per_multiprocessor=target.shared_memory,
        total_memory=MEMORY,
    )


class _Selection(nullcontext):
    """A stand-in for `with torch.cuda.device(...)`."""


class _Event:
    """A stand-in for `torch.cuda.Event`, which reads the host's clock."""

    def __init__(self, enable_timing: bool = False) -> None:
        self._seconds = 0.0

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._seconds - self._seconds)


class _OnTheCpu(TorchFunctionMode):
    """A mode that puts on the CPU each tensor that is asked for on a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.cuda, torch.Tensor.xpu):
            return args[0]
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _cpu_for_cuda(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _cpu_for_cuda(kwargs["device"])}
        return func(*args, **kwargs)


def _cpu_for_cuda(device: Any) -> Any:
    named = isinstance(device, str | torch.device) and str(device).startswith(("cuda", "xpu"))
    return "cpu" if named or isinstance(device, int) else device
