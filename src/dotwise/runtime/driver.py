"""Launch a compiled kernel straight through CUDA's driver, with its arguments packed once.

Triton's launcher converts every argument at every call, which takes longer than a product of 1024 cubed.
"""

import ctypes
import re
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

from dotwise.hardware import NEWEST_TRITON, toolchain
from dotwise.runtime.fallback import building
from dotwise.runtime.launch import Argument, Constant, Descriptor, Launch, leaves

_CODES = {"i32": "i4x", "i64": "q", "fp32": "f4x"}
"""Each argument gets a slot of 8 bytes."""
_SLOT, _MAP_BYTES = 8, 128
_MAP_TYPES = {"fp16": (6, 2), "fp32": (7, 4), "bf16": (9, 2)}
"""CUDA's number for each, and its bytes."""
LEAST_DESCRIBED = 2**17
"""Bytes. Drivers up to CUDA 13.1 encode the descriptor of fewer wrongly, which is left to Triton to mend."""
_SCRATCH_POINTERS = (Argument("i64", 0),) * 2
_EARLY_START, _PROMOTE_128_BYTES, _NO_CONTEXT, _RELAXED = 6, 2, 201, 2
_PREFER_SHARED, _MOST_SHARED = 1, 8
_UNASKED_BYTES = 48 * 1024
"""Of shared memory, what a kernel may use without asking."""

AVAILABLE = sys.platform == "linux" and not torch.version.hip
"""Whether a GPU's driver is CUDA's, under the name that is loaded here."""


class _Config(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint32 * 7),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint32),
    )


@cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def ensure_context(device: int) -> None:
    """A new thread has no context until PyTorch first needs one, and then gets the device's primary one."""
    context = c_void_p()
    _check(_cuda().cuCtxGetCurrent(byref(context)))
    if not context:
        _check(_cuda().cuCtxSetCurrent(_primary_context(device)))


@cache
def _primary_context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    _check(_cuda().cuDeviceGet(byref(handle), device))
    _check(_cuda().cuDevicePrimaryCtxRetain(byref(context), handle))
    return context


@contextmanager
def beside_capture() -> Iterator[None]:
    """Lets this thread wait for another stream while a CUDA graph is being captured."""
    mode = c_int(_RELAXED)
    _check(_cuda().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        _check(_cuda().cuThreadExchangeStreamCaptureMode(byref(mode)))


@cache
def _load(kernel: Any, device: int) -> c_void_p:
    """Into the current context. Triton would first build a launcher in C, which takes most of a second."""
    cuda, module, function = _cuda(), c_void_p(), c_void_p()
    _check(cuda.cuModuleLoadData(byref(module), kernel.kernel))
    _check(cuda.cuModuleGetFunction(byref(function), module, kernel.name.encode()))
    if kernel.metadata.shared > _UNASKED_BYTES:
        _check(cuda.cuFuncSetCacheConfig(function, _PREFER_SHARED))
        _check(cuda.cuFuncSetAttribute(function, _MOST_SHARED, kernel.metadata.shared))
    return function


def bind_directly(launch: Launch, kernel: Any, device: int) -> Callable[[int, tuple], None] | None:
    """A function of the stream and the buffers' addresses, for one thread at a time.

    None if the kernel does not take exactly what is expected of it. None too under a Triton that is newer
    than the table's, which could change an argument's meaning and keep its size.
    """
    if (
        not AVAILABLE
        or toolchain.table_version() > NEWEST_TRITON
        or not (arguments := lay_out(launch, kernel))
    ):
        return None
    with building(launch.name):
        cuda, function = _cuda(), _load(kernel, device)
    sizes = (launch.grid(device), 1, 1, 32 * kernel.metadata.num_warps, 1, 1, kernel.metadata.shared)
    config = _Config(sizes, None, ctypes.addressof(_early_start), launch.early)
    call, given = cuda.cuLaunchKernelEx, (byref(config), function, arguments.table, None)
    pack, slots, maps = arguments.pack, arguments.slots, arguments.maps

    def run(stream: int, buffers: tuple) -> None:
        config.stream = stream
        pack(slots, 0, *buffers)
        status = 0
        for each in maps:
            # PyTorch's allocator mostly hands out the same address again.
            if buffers[each.place] != each.address:
                status = status or each.aim(cuda, buffers[each.place])
        if status := status or call(*given):
            if status != _NO_CONTEXT:
                _check(status)
            ensure_context(device)
            for each in maps:
                _check(each.aim(cuda, buffers[each.place]))
            _check(call(*given))

    return run


_early_start = (c_uint64 * 9)(_EARLY_START, 1)


class _TensorMap:
    """The driver's form of the descriptor at one place among the buffers."""

    def __init__(self, place: int, descriptor: Descriptor, layout: dict[str, Any]) -> None:
        self.place, self.descriptor, self.layout, self.address = place, descriptor, layout, 0
        self.memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.pointer = c_void_p((ctypes.addressof(self.memory) // _MAP_BYTES + 1) * _MAP_BYTES)

    def aim(self, cuda: ctypes.CDLL, address: int) -> int:
        if self.address:
            status = cuda.cuTensorMapReplaceAddress(self.pointer, c_void_p(address))
        else:
            shape, (type, size) = self.descriptor.shape, _MAP_TYPES[self.descriptor.element]
            # The driver counts from the innermost dimension, and leaves out its stride.
            strides, rank = [size * each for each in self.descriptor.strides[-2::-1]], len(shape)
            matrix = (
                type,
                rank,
                c_void_p(address),
                (c_uint64 * rank)(*shape[::-1]),
                (c_uint64 * rank)(*strides),
            )
            block, steps = (
                (c_uint32 * rank)(*reversed(self.layout["block_size"])),
                (c_uint32 * rank)(*[1] * rank),
            )
            options = (0, self.layout["swizzle"], _PROMOTE_128_BYTES, 0)
            status = cuda.cuTensorMapEncodeTiled(self.pointer, *matrix, block, steps, *options)
        self.address = self.address if status else address
        return status


class _Arguments:
    """The memory that a launch reads its arguments from: first the buffers' slots, then the fixed ones."""

    def __init__(self, launch: Launch, kernel: Any) -> None:
        # Even a constant among the buffers is given at each call, and gets a slot that nothing reads.
        given = ["fp32" if isinstance(each, Constant) else each.type for each in launch.kinds]
        self.pack = struct.Struct("=" + "".join(_CODES.get(each, "Q") for each in given)).pack_into
        self.maps: list[_TensorMap] = []
        fixed: list[Argument] = []
        order: list[tuple[int | _TensorMap, str]] = []

        def add(*arguments: Argument) -> None:
            order.extend((len(given) + len(fixed) + i, each.type) for i, each in enumerate(arguments))
            fixed.extend(arguments)

        for place, each in enumerate(launch.kinds):
            if isinstance(each, Descriptor):
                self.maps.append(_TensorMap(place, each, kernel.metadata.tensordesc_meta[len(self.maps)]))
                order.append((self.maps[-1], "map"))
                add(*(Argument("i32", size) for size in each.shape))
                add(*(Argument("i64", stride) for stride in each.strides))
            elif isinstance(each, Argument):
                order.append((place, each.type))
        add(*(each for each in leaves(launch.fixed) if isinstance(each, Argument)), *_SCRATCH_POINTERS)

        self.slots = ctypes.create_string_buffer(_SLOT * (len(given) + len(fixed)))
        format = "=" + "".join(_CODES[each.type] for each in fixed)
        struct.pack_into(format, self.slots, _SLOT * len(given), *(each.value for each in fixed))
        start = ctypes.addressof(self.slots)
        pointers = (start + _SLOT * each if isinstance(each, int) else each.pointer for each, _ in order)
        self.table = (c_void_p * len(order))(*pointers)
        self.sizes = [{"map": _MAP_BYTES, "i32": 4, "fp32": 4}.get(type, _SLOT) for _, type in order]


def lay_out(launch: Launch, kernel: Any) -> _Arguments | None:
    """None unless the kernel is NVIDIA's, and its assembly declares parameters of just these sizes."""
    if "ptx" not in kernel.asm or kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size:
        return None
    spans = [_span(x) for x in launch.kinds if isinstance(x, Descriptor)]
    if len(spans) != len(kernel.metadata.tensordesc_meta or ()) or any(x < LEAST_DESCRIBED for x in spans):
        return None
    declared = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param .*?\.[bfsu](\d+) .*?(?:\[(\d+)\])?,?$", declared, re.MULTILINE)
    arguments = _Arguments(launch, kernel)
    return (
        arguments if arguments.sizes == [int(bits) // 8 * int(count or 1) for bits, count in found] else None
    )


def _span(descriptor: Descriptor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(descriptor.shape, descriptor.strides, strict=True))
    return (last + 1) * _MAP_TYPES[descriptor.element][1]


def _check(status: int) -> None:
    if status:
        words = ctypes.c_char_p()
        _cuda().cuGetErrorString(status, byref(words))
        cause = (words.value or b"unknown").decode()
        raise RuntimeError(f"a kernel of dotwise could not run: CUDA's driver gave error {status}, {cause}")
