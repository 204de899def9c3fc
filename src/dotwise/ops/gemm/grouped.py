"""The drop-in's handling of `_grouped_mm`, by which a mixture of experts runs all its experts at once.

The groups are runs of A's rows, of B's columns or of K. Only the device reads where they end. A `Taken` holds
the operator's parser and its quick test for small calls.

A call's `Request` holds all that its route depends on, such as the `imitation`, the GPU that Triton's
interpreter stands in for. A call stays with PyTorch if, for example, an operand cannot be read four values at
a time. PyTorch then runs it as a loop of `mm`, and the drop-in sees each of those. Otherwise it gets a
pipeline of compiled kernels, with an empty `Epilogue`, which applies no bias, alpha or beta. For a repeated
call, a shortcut only launches it.

For `--check`, a judge holds the result's exact values in float64.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, devices
from dotwise.numerics.bounds import relative_bound
from dotwise.numerics.judge import Judge
from dotwise.ops.base import Call, ErrorBaseline, Taken
from dotwise.ops.gemm import pipeline
from dotwise.ops.gemm.call import QUICK_ROWS
from dotwise.ops.gemm.grouped_route import Request
from dotwise.ops.gemm.groups import index_groups, judge_groups
from dotwise.ops.gemm.problem import Epilogue, Problem
from dotwise.ops.gemm.route import Route
from dotwise.runtime.compat import dispatcher, storage
from dotwise.runtime.machine import imitation_for
from dotwise.runtime.settings import flag_reader, setting_in_force
from dotwise.runtime.shapes import format_sizes
from dotwise.split.operand import VECTOR_FLOATS, Operand

GROUPED = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}
"""The size that the groups share out, by the operands' numbers of dimensions."""


@dataclass(slots=True)
class GroupedProduct(Call[Route]):
    """A call of `_grouped_mm`, with that operator's arguments."""

    a: Tensor
    b: Tensor
    offs: Tensor | None = None
    """The end of each group."""
    bias: Tensor | None = None
    out_dtype: torch.dtype | None = None

    bound_relative_to = "|a| @ |b|"
    makes_inner_calls = True
    new_shape_host = 90e-6

    def __str__(self) -> str:
        return f"groups of {tuple(self.a.shape)} @ {tuple(self.b.shape)}, {self.a.dtype} on {self.a.device}"

    @property
    def label(self) -> str:
        problem = self.problem
        return f"{format_sizes((problem.a.rows, problem.b.rows, problem.k))} in {problem.matrices} groups"

    @property
    def flops(self) -> float:
        return self.problem.flops

    @property
    def problem(self) -> Problem:
        """The call as numbers, with a matrix for each group."""
        assert self.offs is not None
        a, b = (
            Operand(
                x.shape[-2], x.stride(-2), x.stride(-1), (x.stride(0) if x.ndim == 3 else 0,), aligned=True
            )
            for x in (self.a, self.b.mT)
        )
        return Problem((len(self.offs),), self.a.shape[-1], a, b, GROUPED[self.a.ndim, self.b.ndim])

    def why_declined(self) -> str | None:
        a, b, offs = self.a, self.b, self.offs
        if not a.dtype is b.dtype is (self.out_dtype or a.dtype) is torch.float32:
            return f"only float32 groups are routed, and this is {a.dtype}"
        if offs is None or self.bias is not None or (a.ndim, b.ndim) not in GROUPED:
            return "the call has no groups, or has a bias"
        if offs.dtype is not torch.int32 or offs.stride() != (1,) or not a.device == b.device == offs.device:
            return "the ends of the groups are not contiguous int32 on the operands' device"
        if a.shape[-1] != b.shape[-2] or any(x.ndim == 3 and len(x) != len(offs) for x in (a, b)):
            return "the shapes do not fit"
        if not (a.numel() and b.numel() and offs.numel()):
            return "there is nothing to multiply"
        # PyTorch pads the rows of any other result.
        if b.shape[-1] % VECTOR_FLOATS or not all(map(_is_aligned, (a, b))):
            return "a tensor has names, or rows that are not aligned to 16 bytes"
        return None

    def route(self, precision: str | None) -> Route:
        device = self.a.device
        setting, imitation = setting_in_force(device.type, precision), imitation_for(device.type, precision)
        return Request(self.problem, device, precision, setting, imitation).route()

    def run(self, route: Route) -> Tensor:
        if not route.pipelines:
            route.pipelines[None] = pipeline.build(route, self.a.get_device(), Epilogue())
        return _launch(route, self.a, self.b, self.offs)

    def shortcut(self, route: Route) -> Callable[..., Any]:
        return lambda a, b, offs, *_, **__: _launch(route, a, b, offs)

    def run_pytorch(self) -> Tensor:
        return dispatcher.overload("_grouped_mm")(self.a, self.b, self.offs)

    def judge(self, quick: bool) -> Judge:
        assert self.offs is not None
        rows = max(QUICK_ROWS // len(self.offs), 1) if quick else None
        return judge_groups(self.a, self.b, self.problem.grouped, self.offs.tolist(), rows)

    def bound(self, route: Route) -> float | None:
        assert self.offs is not None
        problem = self.problem
        deepest = (
            int(self.offs.diff(prepend=self.offs.new_zeros(1)).max()) if problem.grouped == "k" else problem.k
        )
        return relative_bound(
            route.scheme or route.precision.promised_scheme, deepest, devices.matrix_unit(self.a.device)
        )

    def error_baseline(self, route: Route) -> ErrorBaseline:
        """Compare with PyTorch's error, or with a model of float32's where PyTorch would use TF32."""
        return "pytorch" if route.request.setting == "ieee" else "model"

    def route_on(self, precision: str | None, gpu: Gpu) -> Route | None:
        if self.why_declined():
            return None
        setting = setting_in_force("cuda", precision)
        return Request(self.problem, torch.device("cuda"), precision, setting, card=gpu).route()


def _launch(route: Route, a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    return route.pipelines[None]((a, b, a, offs), (1.0, 1.0))[0]


def _is_aligned(x: Tensor) -> bool:
    """Return whether PyTorch takes an operand: a matrix or its transpose, with whole vectors between rows."""
    (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
    stride = across if down == 1 and across >= rows else down if across == 1 and down >= columns else 1
    return not (stride % VECTOR_FLOATS or (x.is_cuda and x.data_ptr() % 16) or storage.has_names(x))


def multiply_even_groups(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """Make the `mm` calls of PyTorch's loop on "meta" tensors, with groups of equal size.

    Return an empty result too, since PyTorch's own "meta" kernel refuses float32.
    """
    if offs is None:
        return torch.bmm(a, b)
    problem = GroupedProduct(a, b, offs).problem
    total, count = problem.shared_size, len(offs)
    for x, y, _place in index_groups(problem.grouped, [total * (each + 1) // count for each in range(count)]):
        torch.mm(a[x], b[y])
    return a.new_empty(problem.grouped_shape)


TAKEN = {"_grouped_mm": Taken(GroupedProduct, lambda a, *_: a.dtype is not torch.float32, flags=flag_reader)}
ON_META = {"_grouped_mm": multiply_even_groups}
