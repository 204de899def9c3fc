"""A factorisation or a solve, behind the `Call` interface that all operators share.

A `Kind` is the record of one sort of factorisation or solve. `given` holds a call's arguments. Its algorithm
runs on `steps`, which do the operations on blocks. A judge measures a result by its residual in float64. The
`imitation` is the GPU that Triton's interpreter stands in for.

A `Request` holds all that a route depends on.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.base import Call, Route
from dotwise.ops.linalg.arguments import Arguments, Result, why_uncovered
from dotwise.ops.linalg.judge import Residual
from dotwise.ops.linalg.route import Request, find_route
from dotwise.ops.linalg.steps import Steps
from dotwise.runtime.compat import solvers
from dotwise.runtime.cost import rate_of
from dotwise.runtime.machine import imitation_for
from dotwise.runtime.shapes import element_span, format_sizes

QUICK_SAMPLE, THOROUGH_SAMPLE = (2, 32), (4, 256)
"""The most matrices, and columns of each, that a judge holds."""


@dataclass(slots=True)
class LinalgCall(Call[Route]):
    """A call with its `out=` tensors, if any. With `check_errors`, a nonzero `info` raises."""

    given: Arguments
    outs: tuple[Tensor, ...] = ()
    check_errors: bool = False

    bound_relative_to = "the factors' magnitudes, in the residual,"

    def __str__(self) -> str:
        return f"{self.label}, on {self.given.a.device}"

    @property
    def makes_inner_calls(self) -> bool:  # type: ignore[override]
        return self.given.kind.calls_its_out_form and not self.outs

    @property
    def label(self) -> str:
        return f"{self.given.kind.name} {format_sizes(self.given.shaping.shape)}"

    @property
    def flops(self) -> float:
        return self.given.problem.flops * (4 if self.given.a.is_complex() else 1)

    def why_declined(self) -> str | None:
        return why_uncovered(self.given, self.outs)

    def route(self, precision: str | None) -> Route:
        device = self.given.a.device
        route = find_route(
            Request(self.given.problem, device, precision, imitation_for(device.type, precision))
        )
        if route.scheme and device.type == "cpu" and self.given.kind.is_refused_on_cpu(self.given):
            return Route(route.precision, route.machine, "torch", "PyTorch refuses these values")
        return route

    def run(self, route: Route) -> Any:
        given, outs = self.given, self.outs or (None,) * 4
        results = [self._place(each, out) for each, out in zip(given.kind.results(given), outs, strict=False)]
        steps, flat = _steps(route, given.a.get_device()), given.flat_results(results)
        with torch.cuda.device(given.a.device) if given.a.is_cuda else nullcontext():
            if not given.kind.compute(steps, route.request.problem, flat, given.flat()):
                return None
        return results[0] if len(results) == 1 else tuple(results)

    def run_out_of_place(self, route: Route) -> Any:
        return replace(self, outs=()).run(route)

    def finish(self, result: Any) -> Any:
        results = (result,) if isinstance(result, Tensor) else result
        for out, each in zip(self.outs, results, strict=False):
            if not out.numel():
                out.resize_(element_span(each.shape, each.stride()) if each.numel() else 0).as_strided_(
                    each.shape, each.stride()
                )
            if out is not each:
                out.copy_(each)
        if self.check_errors:
            solvers.check_errors(results[-1], self.given.kind.name_in_errors, self.given.a.ndim == 2)
        return (self.outs[0] if len(self.outs) == 1 else self.outs) if self.outs else result

    def run_pytorch(self) -> Any:
        return self.given.kind.by_torch(self.given)

    def judge(self, quick: bool) -> Residual:
        return Residual(self.given, *(QUICK_SAMPLE if quick else THOROUGH_SAMPLE))

    def bound(self, route: Route) -> float:
        kind, problem = self.given.kind, self.given.problem
        return kind.bound(problem, route.plan or kind.plan(problem, FP16X3, None))

    def route_on(self, precision: str | None, gpu: Gpu) -> Route:
        return find_route(Request(self.given.problem, torch.device("cuda"), precision, card=gpu))

    def least_seconds(self, route: Route) -> float | None:
        gpu = route.machine.gpu
        if gpu is None or gpu.target.rates is None or route.scheme is None or not route.plan.products:
            return None
        return self.flops / (rate_of(route.scheme, gpu.target.rates) * gpu.sms)

    def _place(self, result: Result, out: Tensor | None) -> Tensor:
        """Return `out` if the work can be done there without changing the arguments, and otherwise a new
        tensor."""
        given = self.given
        if out is not None and (out.shape, out.stride()) == result[:2] and out.data_ptr() % 16 == 0:
            inputs = (
                x.untyped_storage().data_ptr() for x in (given.a, given.b, given.pivots) if x is not None
            )
            if out.untyped_storage().data_ptr() not in inputs:
                return out
        return given.a.new_empty_strided(result.shape, result.strides, dtype=result.dtype)


def _steps(route: Route, device: int) -> Steps:
    """Return the operations on blocks: our kernels on a GPU, and otherwise PyTorch's operations."""
    if route.machine.gpu is None:
        return Steps(route.plan)
    # Triton is imported only when a kernel is first needed.
    from dotwise.ops.linalg.pipeline import Kernels

    return Kernels(route.plan, device, route.machine.gpu.sms)
