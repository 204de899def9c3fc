"""A factorisation or a solve, behind the `Call` interface that all operators share."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.base import Call, Route
from dotwise.ops.linalg.algorithms import compute
from dotwise.ops.linalg.arguments import Arguments, Result, refused_on_cpu, uncovered
from dotwise.ops.linalg.judge import Residual, residual_bound
from dotwise.ops.linalg.problem import Kind
from dotwise.ops.linalg.route import Request, find_route
from dotwise.ops.linalg.steps import Steps
from dotwise.runtime.compat import solvers
from dotwise.runtime.cost import rate_of
from dotwise.runtime.machine import imitation_for
from dotwise.runtime.shapes import spelt

QUICK, THOROUGH = (2, 32), (4, 256)
"""The most matrices, and columns of each, that a judge holds."""

_NAMES_IN_ERRORS = {Kind.CHOLESKY: "linalg.cholesky_ex", Kind.LU: "torch.linalg.lu_factor_ex"}


@dataclass(slots=True)
class LinalgCall(Call[Route]):
    given: Arguments
    outs: tuple[Tensor, ...] = ()
    check_errors: bool = False

    sizes = "the product of the factors' magnitudes, in the residual,"

    def __str__(self) -> str:
        return f"{self.label}, on {self.given.a.device}"

    @property
    def delegates(self) -> bool:  # type: ignore[override]
        """Return whether PyTorch's kernel calls another hooked operator, as `cholesky_inverse` calls its
        `out` form."""
        return self.given.kind is Kind.CHOLESKY_INVERSE and not self.outs

    @property
    def label(self) -> str:
        return f"{self.given.kind.value} {spelt(self.given.shaping.shape)}"

    @property
    def flops(self) -> float:
        return self.given.problem.flops * (4 if self.given.a.is_complex() else 1)

    def obstacle(self) -> str | None:
        return uncovered(self.given, self.outs)

    def route(self, precision: str | None) -> Route:
        device = self.given.a.device
        route = find_route(
            Request(self.given.problem, device, precision, imitation_for(device.type, precision))
        )
        if route.scheme and device.type == "cpu" and refused_on_cpu(self.given):
            return Route(route.precision, route.machine, "torch", "PyTorch refuses these values")
        return route

    def run(self, route: Route) -> Any:
        given, outs = self.given, self.outs or (None,) * 3
        results = [self._place(each, out) for each, out in zip(given.results, outs, strict=False)]
        flat = [given.flatten(x, x.ndim - len(given.batch or ())) for x in results]
        flat[0] = flat[0] if given.left else flat[0].mT
        with torch.cuda.device(given.a.device) if given.a.is_cuda else nullcontext():
            compute(_steps(route, given.a.get_device()), route.request.problem, flat, *given.flat())
        return results[0] if len(results) == 1 else tuple(results)

    def rehearse(self, route: Route) -> Any:
        return replace(self, outs=()).run(route)

    def finish(self, result: Any) -> Any:
        results = (result,) if isinstance(result, Tensor) else result
        for out, each in zip(self.outs, results, strict=False):
            if not out.numel():
                out.resize_(each.numel()).as_strided_(each.shape, each.stride())
            if out is not each:
                out.copy_(each)
        if self.check_errors:
            name = _NAMES_IN_ERRORS[self.given.kind]
            solvers.check_errors(results[-1], name, self.given.a.ndim == 2)
        return (self.outs[0] if len(self.outs) == 1 else self.outs) if self.outs else result

    def theirs(self) -> Any:
        return self.given.by_torch()

    def judge(self, quick: bool) -> Residual:
        return Residual(self.given, *(QUICK if quick else THOROUGH))

    def bound(self, route: Route) -> float:
        return residual_bound(self.given.problem, route.scheme or FP16X3)

    def route_on(self, precision: str | None, gpu: Gpu) -> Route:
        return find_route(Request(self.given.problem, torch.device("cuda"), precision, card=gpu))

    def floor(self, route: Route) -> float | None:
        gpu = route.machine.gpu
        if gpu is None or gpu.target.rates is None or route.scheme is None:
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
    if route.machine.gpu is None:
        return Steps(route.plan)
    # Triton is imported only when a kernel is first needed.
    from dotwise.ops.linalg.pipeline import Kernels

    return Kernels(route.plan, device, route.machine.gpu.sms)
