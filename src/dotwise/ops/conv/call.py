"""A convolution or its backward pass as a `Call`, which is how the drop-in and the report see it.

A route has a step for each pass, whose `way` says what runs it. A judge holds a result's exact values in
float64, and the magnitudes that its error bound multiplies. The ways "torch", "float32" and "float64" are
PyTorch's kernel, as it is set or in that type. "kernels" is our split, and "pieces" the same in PyTorch
operations.

A `Sample` says how much of a result is judged. `past_the_drop_in` runs a function on PyTorch's own kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.numerics.bounds import relative_bound
from dotwise.numerics.judge import Judge
from dotwise.numerics.schemes import IEEE, SCHEMES
from dotwise.ops.base import Call, ErrorBaseline
from dotwise.ops.conv import baseline, cost, custom_op, pipeline
from dotwise.ops.conv.arguments import Arguments, OwnFlags, count_flops, describe_layer, why_uncovered
from dotwise.ops.conv.judge import Sample, join_judges, judge_pass
from dotwise.ops.conv.lookup import route_of, route_on
from dotwise.ops.conv.problem import Pass
from dotwise.ops.conv.route import Route, Step
from dotwise.ops.conv.rules import padded_k
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.shapes import format_sizes

QUICK, THOROUGH = Sample(images=2, channels=8), Sample(images=4, channels=32)
"""The images and channels that a quick judge and a thorough one compute in float64."""


@dataclass(slots=True)
class Convolution(Call[Route]):
    """One call of a convolution operator, with the steps that cuDNN's fused forms add to it."""

    given: Arguments
    flags: OwnFlags | None = None
    relu: bool = False
    addend: tuple[Tensor, float] | None = None
    """A tensor that is added before the ReLU, and its factor."""

    bound_relative_to = "the same of |input| and |weight|"

    def __str__(self) -> str:
        backward = "the gradients of " * (self.given.grad is not None)
        return f"{backward}a convolution of {self.label}, on {self.given.input.device}"

    @property
    def label(self) -> str:
        return f"{format_sizes(self.given.input.shape)} by {format_sizes(self.given.weight.shape)}"

    @property
    def flops(self) -> float:
        return count_flops(self.given)

    def why_declined(self) -> str | None:
        return why_uncovered(self.given)

    def route(self, precision: str | None) -> Route:
        return route_of(self.given, precision, self.flags)

    def run(self, route: Route) -> Any:
        return pipeline.run(route, self.given)

    def shortcut(self, route: Route) -> Callable[..., Any] | None:
        if self.given.grad is not None:
            # The settings run from the stride to the groups, and a backward pass has no bias.
            settings, wanted = self.given[3:9], self.given.wanted
            return lambda grad, input, weight, *_: past_the_drop_in(
                pipeline.run, route, Arguments(input, weight, None, *settings, grad, wanted)
            )
        # The other ways call operators that have hooks.
        if self.relu or route.steps[0].way in ("pieces", "float64"):
            return None
        launch = route.pipelines[0]
        return lambda input, weight, bias, *_: launch(input, weight, bias)

    def finish(self, result: Any) -> Any:
        if self.addend is not None:
            result = result.add_(self.addend[0], alpha=self.addend[1])
        return result.relu_() if self.relu else result

    def trace(self, precision: str | None) -> Any:
        return self.finish(custom_op.record(self.given, precision))

    def run_pytorch(self) -> Any:
        return self.given.by_torch()

    def judge(self, quick: bool) -> Judge:
        given, layer, sample = self.given, describe_layer(self.given), QUICK if quick else THOROUGH
        assert not isinstance(layer, str), layer
        judges = [judge_pass(x, *given.operands(x.kind), given.bias, sample) for x in layer.problems]
        return join_judges(
            judges, [None if given.grad is None else x.kind is Pass.WGRAD for x in layer.problems]
        )

    def bound(self, route: Route) -> tuple[float, ...] | None:
        """Return the bound of each part that `join_judges` gives."""
        return tuple(each for step in route.steps for each in _bound(step, route)) or None

    def error_baseline(self, route: Route) -> ErrorBaseline:
        """Compare with PyTorch's error, or with a model of float32's where PyTorch would use TF32."""
        if not route.request.uses_tf32:
            return "pytorch"
        # cuDNN's float32 may be Winograd's method, which errs more than the model allows.
        return None if any(step.way in ("float32", "torch") for step in route.steps) else "model"

    def route_on(self, precision: str | None, gpu: Gpu) -> Route | None:
        return None if why_uncovered(self.given) else route_on(self.given, precision, gpu)

    def unrouted_time(self, gpu: Gpu) -> float:
        values = sum(x.numel() for x in self.given.tensors)
        return baseline.unrouted_time(self.flops, values, self.given.input.dtype.itemsize, gpu)

    def least_seconds(self, route: Route) -> float | None:
        gpu, scheme = route.machine.gpu, route.scheme
        if gpu is None or gpu.target.rates is None or scheme is None:
            return None
        return sum(cost.least_seconds(step.problem, scheme.products, gpu) for step in route.steps)


def _bound(step: Step, route: Route) -> tuple[float, float]:
    """Return a pass's bound in two parts: relative to each element's own terms, and to the largest
    element's."""
    if step.scheme is not None and step.way != "float32":
        k = padded_k(step.problem, step.plan) if step.way == "kernels" else step.problem.k
        return relative_bound(step.scheme, k), 0
    tf32 = step.way == "torch" and route.request.uses_tf32
    return 0, relative_bound(SCHEMES["tf32"] if tf32 else IEEE, step.problem.k)
