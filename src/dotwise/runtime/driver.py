"""Launch compiled kernels straight through CUDA's driver, from arguments that are packed once for each shape.

Triton's launcher converts every argument at every call, which takes longer than a product of 1024 cubed.

A pipeline is a plan's compiled kernels with the sizes of one shape.
"""

import ctypes
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import torch

from dotwise.hardware import NEWEST_TRITON, toolchain
from dotwise.runtime.fallback import as_kernel_error
from dotwise.runtime.launch import Argument, Descriptor, Launch, leaves

_CODES = {"i32": "i4x", "i64": "q", "fp32": "f4x"}
"""The `struct` code of each type. Every argument gets a slot of 8 bytes."""
# These are the sizes in bytes of that slot, and of a TMA tensor map.
_SLOT, _MAP_BYTES = 8, 128
_MAP_TYPES = {"fp16": (6, 2), "fp32": (7, 4), "bf16": (9, 2)}
"""CUDA's number for each element type of a tensor map, and that type's bytes."""
LEAST_DESCRIBED = 2**17
"""Drivers up to CUDA 13.1 encode the descriptor of fewer bytes wrongly. Triton's launcher corrects that."""
_PROMOTE_128_BYTES, _NO_CONTEXT, _RELAXED = 2, 201, 2
"""CUDA's numbers for a tensor map's L2 promotion, an invalid context, and the relaxed capture mode."""
_UNASKED_BYTES = 48 * 1024
"""A kernel may use so much shared memory without opting in."""

IS_CUDA = sys.platform == "linux" and not torch.version.hip
"""Whether a GPU's driver is CUDA's, under the name that is loaded here."""
HAS_BINDINGS = IS_CUDA and find_spec("cuda") is not None and find_spec("cuda.bindings") is not None
"""Whether the bindings are installed. A PyTorch that was built from source may lack them."""


@cache
def bindings() -> Any:
    """Return NVIDIA's bindings of the driver, which PyTorch's wheels for CUDA bring along."""
    from cuda.bindings import driver

    return driver


@cache
def library() -> ctypes.CDLL:
    """Return the driver itself, for the three calls that the bindings do not suit.

    They would copy each tensor map out of objects of their own, and older ones cannot set a capture mode.
    """
    return ctypes.CDLL("libcuda.so.1")


def result_of(outcome: tuple) -> Any:
    """Return the result of a call of the bindings, if it has one. Raise if the call has failed."""
    check(outcome[0])
    return outcome[-1]


def ensure_context(device: int) -> None:
    """Give a new thread the device's primary context, as PyTorch would when it first needs one."""
    if not int(result_of(bindings().cuCtxGetCurrent())):
        result_of(bindings().cuCtxSetCurrent(_primary_context(device)))


@cache
def _primary_context(device: int) -> Any:
    return result_of(bindings().cuDevicePrimaryCtxRetain(result_of(bindings().cuDeviceGet(device))))


@contextmanager
def beside_capture() -> Iterator[None]:
    """Let this thread wait for another stream while a CUDA graph is being captured."""
    mode = c_int(_RELAXED)
    check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))


@cache
def _load(kernel: Any, device: int) -> Any:
    """Load a kernel into the current context.

    Triton would first build a C launcher, which takes most of a second.
    """
    cuda, shared = bindings(), kernel.metadata.shared
    module = result_of(cuda.cuModuleLoadData(kernel.kernel))
    function = result_of(cuda.cuModuleGetFunction(module, kernel.name.encode()))
    if shared > _UNASKED_BYTES:
        most_shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        result_of(cuda.cuFuncSetCacheConfig(function, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED))
        result_of(cuda.cuFuncSetAttribute(function, most_shared, shared))
    return function


def can_launch(launch: Launch, kernel: Any) -> bool:
    """Return whether the kernel is NVIDIA's, and its assembly declares just the parameters expected here."""
    if "ptx" not in kernel.asm or kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size:
        return False
    described = [each for each in launch.kinds if isinstance(each, Descriptor)]
    if len(described) != len(kernel.metadata.tensordesc_meta or ()):
        return False
    declared = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param .*?\.[bfsu](\d+) .*?(?:\[(\d+)\])?,?$", declared, re.MULTILINE)
    expected = [{"map": _MAP_BYTES, "i32": 4, "fp32": 4}.get(x.type, _SLOT) for x in _parameters(launch)]
    return expected == [int(bits) // 8 * int(count or 1) for bits, count in found]


def is_usable() -> bool:
    """Return whether direct launches are safe.

    An unknown Triton could change an argument's meaning unnoticed.
    """
    return HAS_BINDINGS and toolchain.table_version() <= NEWEST_TRITON


class _Parameter(NamedTuple):
    """One parameter of a compiled kernel: its type, and where its value comes from."""

    type: str
    source: Literal["buffer", "map", "size", "null"]
    buffer: str = ""


def _parameters(launch: Launch) -> Iterator[_Parameter]:
    """List a kernel's parameters as its assembly has them. The sizes are in the order of `Launch.sizes`."""
    for name, kind in launch.buffers:
        if isinstance(kind, Descriptor):
            yield _Parameter("map", "map", name)
            yield from (_Parameter(type, "size") for type in ("i32", "i64") for _ in kind.shape)
        elif isinstance(kind, Argument):
            yield _Parameter(kind.type, "buffer", name)
    yield from (_Parameter(x.type, "size") for x in leaves(launch.fixed) if isinstance(x, Argument))
    # Triton adds two pointers to scratch memory of its own.
    yield from [_Parameter("i64", "null")] * 2


class Step(NamedTuple):
    """One launch as the driver takes it."""

    config: Any
    """The `CUlaunchConfig`."""
    function: Any
    table: ctypes.Array
    """The address of each argument."""


class Launcher:
    """A launcher for a pipeline's kernels, which one thread at a time may use.

    All arguments lie in one block of memory: first the call's buffers and numbers, and then its shape, which
    is the tensor maps and the sizes.
    """

    def __init__(self, launches: Sequence[Launch], kernels: Sequence[Any], given: dict[str, str]) -> None:
        """Lay the arguments out.

        `given` has the name and the type of each value that a call gives, in order.
        """
        parameters = [list(_parameters(each)) for each in launches]
        sizes = [x.type for each in parameters for x in each if x.source == "size"]
        maps = sum(x.source == "map" for each in parameters for x in each)
        self._pack_given, self._pack_sizes = (
            struct.Struct("=" + "".join(_CODES.get(each, "Q") for each in types)).pack_into
            for types in (given.values(), sizes)
        )
        length = _MAP_BYTES * maps + _SLOT * len(sizes)
        self._memory = ctypes.create_string_buffer(_SLOT * (len(given) + 1) + _MAP_BYTES + length)
        start = ctypes.addressof(self._memory)
        null = start + _SLOT * len(given)
        first_map = (null // _MAP_BYTES + 1) * _MAP_BYTES
        self._shape = memoryview(self._memory).cast("B")[first_map - start :][:length]
        self._sizes = self._shape[_MAP_BYTES * maps :]
        self._maps, self._loaded = list[_TensorMap](), b""
        self.steps: list[Step] = []

        slots, count = {name: _SLOT * place for place, name in enumerate(given)}, 0
        for launch, kernel, own in zip(launches, kernels, parameters, strict=True):
            kinds = (each for each in launch.kinds if isinstance(each, Descriptor))
            described, table = zip(kinds, kernel.metadata.tensordesc_meta or (), strict=True), []
            for _, source, buffer in own:
                if source == "map":
                    table.append(first_map + _MAP_BYTES * len(self._maps))
                    address = c_void_p.from_buffer(self._memory, slots[buffer])
                    self._maps.append(_TensorMap(table[-1], address, count, *next(described)))
                elif source == "size":
                    table.append(first_map + _MAP_BYTES * maps + _SLOT * count)
                    count += 1
                else:
                    table.append(start + slots[buffer] if source == "buffer" else null)
            self.steps.append(_step(launch, kernel, table))
        self._calls = [(x.config, x.function, ctypes.addressof(x.table)) for x in self.steps]
        self._launch, self._aim = bindings().cuLaunchKernelEx, library().cuTensorMapReplaceAddress

    def encode(self, given: Sequence[Any], sizes: Sequence[Any]) -> bytes:
        """Load the arguments of a shape's first call, and return the shape as `load` takes it."""
        self._loaded = b""
        self._pack_given(self._memory, 0, *given)
        self._pack_sizes(self._sizes, 0, *sizes)
        for each in self._maps:
            each.encode(sizes)
        self._loaded = bytes(self._shape)
        return self._loaded

    def load(self, given: Sequence[Any], shape: bytes) -> None:
        """Load a call's buffers and numbers, and a shape that `encode` has returned before."""
        if shape is not self._loaded:
            self._shape[:] = self._loaded = shape
        self._pack_given(self._memory, 0, *given)
        for each in self._maps:
            if status := self._aim(each.pointer, each.address):
                check(status)

    def launch(self, stream: int, grids: Sequence[int]) -> None:
        """Launch with the arguments that are loaded."""
        for (config, function, table), programs in zip(self._calls, grids, strict=True):
            config.gridDimX, config.hStream = programs, stream
            if status := self._launch(config, function, table, 0)[0]:
                check(status)


def _step(launch: Launch, kernel: Any, table: list[int]) -> Step:
    """Load a kernel, and return its launch with this table of the arguments' addresses."""
    with as_kernel_error(launch.name):
        function = _load(kernel, torch.cuda.current_device())
    cuda = bindings()
    config, early_start = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = 32 * kernel.metadata.num_warps, kernel.metadata.shared
    early_start.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early_start.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [early_start], int(launch.pdl)
    return Step(config, function, (c_void_p * len(table))(*table))


class _TensorMap:
    """The driver's form of a descriptor. `address` is the slot of its buffer."""

    def __init__(
        self, pointer: int, address: c_void_p, first: int, descriptor: Descriptor, layout: dict[str, Any]
    ) -> None:
        """Prepare the map. `first` is the place of its shape among the sizes, and its strides follow that."""
        (type, self._itemsize), rank = _MAP_TYPES[descriptor.element], len(descriptor.shape)
        self.pointer, self.address = c_void_p(pointer), address
        self._own_shape = slice(first, first + rank)
        self._own_strides = slice(first + rank, first + 2 * rank - 1)
        self._shape, self._strides = (c_uint64 * rank)(), (c_uint64 * (rank - 1))()
        block, steps = (c_uint32 * rank)(*reversed(layout["block_size"])), (c_uint32 * rank)(*[1] * rank)
        options = (0, layout["swizzle"], _PROMOTE_128_BYTES, 0)
        sizes = (self._shape, self._strides, block, steps)
        self._arguments = (self.pointer, type, rank, address, *sizes, *options)

    def encode(self, sizes: Sequence[int]) -> None:
        # The driver counts from the innermost dimension, and leaves out its stride.
        self._shape[:] = [*sizes[self._own_shape][::-1]]
        self._strides[:] = [self._itemsize * each for each in sizes[self._own_strides][::-1]]
        if status := library().cuTensorMapEncodeTiled(*self._arguments):
            check(status)


class DriverError(RuntimeError):
    """A call of CUDA's driver has failed."""


class NoContext(DriverError):
    """The thread has no CUDA context yet, so the driver has done nothing."""


def check(status: int) -> None:
    if status:
        cause = bindings().CUresult(status).name if HAS_BINDINGS else "unknown"
        error = NoContext if status == _NO_CONTEXT else DriverError
        raise error(f"a kernel of dotwise could not run: CUDA's driver gave error {int(status)}, {cause}")
