"""Run a plan on tensors: allocate, split, multiply, and add up the slices."""

import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from dotwise.hardware import toolchain
from dotwise.numerics.schemes import BF16, FP16, Format
from dotwise.ops.gemm.launches import Schedule, schedule
from dotwise.ops.gemm.plan import Plan
from dotwise.ops.gemm.problem import Epilogue, Problem, contiguous_strides
from dotwise.runtime.driver import bind_directly
from dotwise.runtime.launch import Launch
from dotwise.split.kernel import dotwise_split
from dotwise.split.statistics import FLAG_ROWS, RowStatistics

INTERPRETED = not isinstance(dotwise_split, triton.JITFunction)

ALIGNMENT = 128
"""Bytes. A descriptor needs 16, and reads fastest from whole lines of the cache."""

EPOCHS = 2**31
"""Each call has a epoch for the guard's flags. Meeting it by chance in old memory costs only time."""

_first_epochs = itertools.count(0x2545F491, 0x1E3779B1)
_runtime = triton.knobs.runtime
_gluon_failed = False


def piece_type(format: Format) -> torch.dtype:
    # On its own, Triton's interpreter cannot multiply bfloat16. Float32 holds the same values.
    if format == BF16 and (not INTERPRETED or toolchain.imitation.emulated):
        return torch.bfloat16
    return torch.float16 if format == FP16 else torch.float32


class _Runners(NamedTuple):
    """Each is a function of the stream and the buffers, or None for a step that the plan lacks."""

    gather_a: Any
    gather_b: Any
    split: Any
    product: Any
    guard: Any
    reduce: Any


class Pipeline:
    """The compiled launches of one plan, for one problem, on the current device."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        shape: tuple[int, ...],
        device: int,
        out_type: torch.dtype,
        epilogue: Epilogue,
        aligned: tuple[bool, bool],
    ) -> None:
        given = (piece_type(plan.scheme.format), out_type, epilogue, aligned)
        steps = schedule(problem, plan, *given)
        specialised = _load_specialised(steps, device)
        if plan.fallback and not specialised:
            plan = plan.fallback
            steps = schedule(problem, plan, *given)
            specialised = _load_specialised(steps, device)
        # Inductor's way to a new tensor. PyTorch's dispatcher would take as long as a launch.
        self.allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{'cuda' if device >= 0 else 'cpu'}")
        self.result = (shape, contiguous_strides(shape), out_type)
        self.device, self.swapped, self.presplit = device, plan.swapped, steps.presplit
        self.specialised, self.fused = specialised is not None, plan.fused
        product = specialised or steps.product
        self.launches = (*map(steps.gathers.get, (0, 1)), steps.split, product, steps.guard, steps.reduce)
        direct = [each and not INTERPRETED and bind_directly(each, device) for each in self.launches]
        complete = all(run or not each for each, run in zip(self.launches, direct, strict=True))
        self.direct = _Runners(*direct) if complete else None
        self.by_triton = None if complete else self._bind_by_triton()
        self.lock, self.epoch = threading.Lock(), next(_first_epochs) % EPOCHS

        # One allocation holds A's and B's copies, the pieces, statistics and flags, and the partial sums.
        copies = (
            problem.elements(x) * (side in steps.gathers) for side, x in enumerate((problem.a, problem.b))
        )
        self.regions = [
            *((torch.float32, count) for count in copies),
            (piece_type(plan.scheme.format), steps.pieces),
            (torch.int32, len(RowStatistics._fields) * steps.recorded_rows if plan.scheme.pieces else 0),
            (torch.int32, steps.recorded_rows // FLAG_ROWS.value + 3 if plan.scheme.pieces else 0),
            (torch.float32, steps.slices * problem.results if steps.reduce else 0),
        ]
        sizes = (-(-type.itemsize * count // ALIGNMENT) * ALIGNMENT for type, count in self.regions)
        *self.offsets, self.size = itertools.accumulate(sizes, initial=0)
        self.addresses = self.offsets

    def __call__(
        self, a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        """alpha * a @ b + beta * bias, in c if that is given: contiguous, aligned and none of the others.

        Memory is taken before c is touched.
        """
        c = self.allocate(*self.result) if c is None else c
        hook = _runtime.launch_enter_hook
        # A profiler of Triton's sees only what Triton launches.
        if self.direct is None or getattr(hook, "calls", hook):
            self.by_triton = self.by_triton or self._bind_by_triton()
            self._run(self.by_triton, None, (a, b, c, bias), alpha, beta, self._views(a))
            return c
        given = a.data_ptr(), b.data_ptr(), c.data_ptr(), None if bias is None else bias.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        start = torch._C._cuda_cudaCachingAllocator_raw_alloc(self.size, stream)
        try:
            with self.lock:
                if start != self.addresses[0]:
                    self.addresses = [start + offset for offset in self.offsets]
                self._run(self.direct, stream, given, alpha, beta, self.addresses)
        finally:
            # The allocator gives it only to later work on this stream.
            torch._C._cuda_cudaCachingAllocator_raw_delete(start)
        return c

    def _bind_by_triton(self) -> _Runners:
        return _Runners(*(each and _without_stream(each.bind(self.device)) for each in self.launches))

    def _views(self, like: Tensor) -> list[Tensor | None]:
        space = like.new_empty(self.size, dtype=torch.uint8)
        return [
            space[start : start + count * type.itemsize].view(type) if count else None
            for (type, count), start in zip(self.regions, self.offsets, strict=True)
        ]

    def _run(
        self, run: _Runners, stream: Any, given: tuple, alpha: float, beta: float, regions: list
    ) -> None:
        """The buffers are tensors for Triton's launcher, and addresses for the driver."""
        gather_a, gather_b, split, product, guard, reduce = run
        a, b, c, bias = given
        a_copy, b_copy, pieces, statistics, flags, partials = regions
        epoch = self.epoch = (self.epoch + 1) % EPOCHS
        if gather_a:
            gather_a(stream, a, a := a_copy)
        if gather_b:
            gather_b(stream, b, b := b_copy)
        operands = (b, a) if self.swapped else (a, b)
        # Without a bias the kernels take a pointer all the same, and never read it.
        result = (c, a if bias is None else bias, alpha, beta)
        stored = (partials, a, 1.0, 1.0) if reduce else result
        if split:
            x, y = operands[self.presplit[0]], operands[self.presplit[-1]]
            split(stream, x, y, pieces, statistics, flags, epoch)
        if self.fused:
            sources = (operands[0], pieces) if split else operands
            product(stream, *operands, *stored, *sources, statistics, flags, epoch)
        elif self.specialised:
            product(stream, *stored, pieces, pieces, statistics)
        else:
            product(stream, *operands, *stored, *((pieces, statistics) if split else ()))
        if guard:
            guard(stream, *operands, *stored, statistics, flags, epoch)
        if reduce:
            reduce(stream, partials, *result)


def _without_stream(run: Callable[..., None]) -> Callable[..., None]:
    return lambda _, *buffers: run(*buffers)


def _load_specialised(steps: Schedule, device: int) -> Launch | None:
    """Gluon is experimental. Where it fails once, the plain kernel serves from then on."""
    global _gluon_failed
    if steps.specialised is None or INTERPRETED or _gluon_failed:
        return None
    try:
        launch = steps.specialised()
        launch.load(device)
    except Exception:
        _gluon_failed = True
        return None
    return launch
