"""A pass of a recurrent layer as a `Call`, which is how the drop-in and the report see it.

`given` holds a call's arguments, and a `Request` all that its route depends on. That includes the
`imitation`, the GPU that Triton's interpreter stands in for. A route's engine is "reference" where the steps
run in PyTorch operations.

For the report, `baseline` gives the function that is timed beside ours. `bound` is a multiple of the error
that the same steps make in float32, whose unit roundoff is `U`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dotwise.hardware import Gpu
from dotwise.numerics.bounds import U, splitting_bound
from dotwise.numerics.schemes import is_float32
from dotwise.ops.base import Call, ErrorBaseline, Route
from dotwise.ops.gemm.api import linear
from dotwise.ops.recurrent import baseline, pipeline, reference
from dotwise.ops.recurrent.arguments import Arguments, why_uncovered
from dotwise.ops.recurrent.float64 import would_use_tf32
from dotwise.ops.recurrent.judge import MOST_OVER_FLOAT32, BesideFloat32
from dotwise.ops.recurrent.problem import Problem
from dotwise.ops.recurrent.route import Request, backward_route
from dotwise.runtime.compat import derivatives
from dotwise.runtime.machine import imitation_for
from dotwise.runtime.settings import recurrent_setting
from dotwise.runtime.shapes import format_sizes

Run = Callable[[Arguments], Sequence[Tensor]]


class Backward(NamedTuple):
    """What a backward pass gets beside the arguments."""

    saved: Sequence[Tensor]
    grads: Sequence[Tensor | None]
    wanted: Sequence[bool]


@dataclass(slots=True)
class Recurrent(Call[Route]):
    """A call of all layers. Forward it gives the output, the last states, and then what it has saved."""

    given: Arguments
    problem: Problem
    is_saving: bool
    masks: Sequence[Tensor] = ()
    """Dropout's masks, for the output of each layer but the last."""
    backward: Backward | None = None

    bound_relative_to = "the error of the same steps in float32"

    def __str__(self) -> str:
        return f"{'the gradients of ' * bool(self.backward)}{self.label}, on {self.given.input.device}"

    @property
    def label(self) -> str:
        cell, steps, batch, _, inputs, units, _, layers, directions = self.problem
        name = cell.partition("_")[0].upper()
        return (
            f"{name} {format_sizes((steps, batch, inputs))} by {format_sizes((layers * directions, units))}"
        )

    @property
    def flops(self) -> float:
        return self.problem.flops(self.backward is not None)

    def why_declined(self) -> str | None:
        return why_uncovered(self.given)

    def route(self, precision: str | None) -> Route:
        x = self.given.input
        tf32, imitation = would_use_tf32(x, precision), imitation_for(x.device.type, precision)
        forward = Request(self.problem, x.device, precision, tf32, imitation, self._is_training).route()
        return backward_route(forward) if self.backward else forward

    def route_on(self, precision: str | None, gpu: Gpu) -> Route | None:
        if self.why_declined():
            return None
        tf32 = recurrent_setting("cuda", precision) == "tf32" and gpu.target.has_tf32
        request = Request(
            self.problem,
            torch.device("cuda"),
            precision,
            tf32,
            imitation=None,
            is_training=self._is_training,
            card=gpu,
        )
        return backward_route(request.route()) if self.backward else request.route()

    def run(self, route: Route) -> Any:
        if route.engine == "reference":
            return self._by(self.steps_at(route.precision.name))()
        if self.backward:
            return pipeline.backward(route, self.given, self.masks, *self.backward)
        output, *rest = pipeline.forward(route, self.given, self.masks, self.is_saving)
        return self.given.from_rows(output), *rest

    def steps_at(self, precision: str) -> Run:
        """Return a function that runs the layers step by step, with each product at that precision."""
        return partial(reference.run_layers, masks=self.masks, linear=partial(linear, precision=precision))

    def run_pytorch(self) -> Any:
        """Run the pass by PyTorch's layer, or step by step if it has dropout, since that takes no masks."""
        return self._by(self._plain_steps if self.masks else _without_dropout)()

    def baseline(self) -> Callable[[], Any]:
        return self._by(_without_dropout)

    def judge(self, quick: bool) -> BesideFloat32:
        return BesideFloat32(
            self._by(self._plain_steps, torch.float64)(), self._by(self.steps_at("highest"))()
        )

    def bound(self, route: Route) -> float:
        scheme = route.scheme
        return MOST_OVER_FLOAT32 * (
            splitting_bound(scheme) / U if scheme and not is_float32(scheme.name) else 1
        )

    def error_baseline(self, route: Route) -> ErrorBaseline:
        """Return None, since the bound is already a multiple of float32's own error on this call."""
        return None

    def unrouted_time(self, gpu: Gpu) -> float:
        return baseline.unrouted_time(self.problem, bool(self.backward), self.given.input.dtype.itemsize, gpu)

    @property
    def _is_training(self) -> bool:
        """Whether the call is routed as one of training.

        A checkpoint's first run may save nothing, and must still drop the same values as its second.
        """
        return self.is_saving or (self.given.is_training and self.given.dropout > 0)

    def _plain_steps(self, given: Arguments) -> Sequence[Tensor]:
        return reference.run_layers(given, self.masks, functional.linear)

    def _by(self, run: Run, dtype: torch.dtype = torch.float32) -> Callable[[], Any]:
        """Return a function that computes this pass by another forward pass, in that dtype."""
        given = self.given.with_tensors([x.detach().to(dtype) for x in self.given.tensors])
        if self.backward is None:
            return partial(run, given)
        _, grads, wanted = self.backward
        with derivatives.with_autograd():
            gradients = reference.differentiate(run, given, wanted)
        return partial(torch.no_grad()(gradients), [x if x is None else x.to(dtype) for x in grads])


def _without_dropout(given: Arguments) -> Sequence[Tensor]:
    """Run PyTorch's layer, and leave the program's random numbers as they are."""
    return given._replace(dropout=0.0).by_torch()
