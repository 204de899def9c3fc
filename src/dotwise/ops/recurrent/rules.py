"""What the routing policy needs to know of a pass of a recurrent layer.

With `named`, the caller has asked for a scheme, which must run whatever it costs. A chain is one block of
sequences in one direction, and each of its tiles takes a ticket.

`baseline_time` is the time that a plan must beat. `plain_time` is cuDNN's likely time without dotwise,
`mode_time` that with TF32 on or off, and `declined_time` that of a pass which gets no plan. `owner` starts
the error for a scheme that is not among `schemes`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import FP16X1, FP16X3, Scheme
from dotwise.ops import policy
from dotwise.ops.names import CUDNN_RECURRENT
from dotwise.ops.policy import Estimate, round_size
from dotwise.ops.recurrent import baseline, cost
from dotwise.ops.recurrent.plan import Plan, make_plans
from dotwise.ops.recurrent.problem import Problem

MIN_FLOPS = 2**28
"""With fewer FLOPs in its forward pass, cuDNN is done before our kernels would be launched."""


@dataclass(frozen=True)
class Rules(policy.Rules):
    """A pass with rounded sizes, so that similar calls share a route, and the estimates that the policy
    compares."""

    problem: Problem
    is_backward: bool
    is_training: bool
    """Whether a forward pass must pay for its backward pass too."""
    tf32: bool
    """Whether cuDNN would use TF32 without dotwise."""
    falls_to_float64: bool = False
    """Whether the precision forbids that TF32, so that cuDNN would have to run in float64."""

    owner = "recurrent layers have"
    schemes = (FP16X3.name, FP16X1.name)

    def plans(self, scheme: Scheme, gpu: Gpu, named: bool) -> Iterable[Plan]:
        return make_plans(self.problem, self.is_backward, scheme, gpu, named)

    def scheme_of(self, plan: Plan, scheme: Scheme) -> Scheme:
        return plan.scheme

    def why_unusable(self, plan: Plan, named: bool) -> str | None:
        """Refuse a plan whose buffers, or whose count of tiles over all steps, 32 bits cannot index."""
        problem, gates = self.problem, self.problem.directions * self.problem.gates * self.problem.units
        tickets = problem.steps * plan.count_chains(problem) * sum(plan.count_tiles(problem))
        states = plan.slices * problem.batch * max(gates, problem.directions * problem.outputs)
        most = max(tickets, states, gates * problem.outputs, problem.steps * problem.batch)
        return policy.TOO_LARGE if most > policy.INDEX_LIMIT else None

    def time(self, plan: Plan, gpu: Gpu) -> Estimate:
        return cost.plan_time(self.problem, plan, gpu)

    def baseline_time(self, gpu: Gpu) -> float:
        return self.plain_time(gpu) / baseline.USUAL_SLOWDOWN

    def plain_time(self, gpu: Gpu) -> float:
        return self.mode_time(gpu, self.tf32)

    def mode_time(self, gpu: Gpu, tf32: bool) -> float:
        rate = baseline.float32_rate(tf32, gpu)
        return baseline.USUAL_SLOWDOWN * baseline.torch_time(self.problem, self.is_backward, rate, gpu)

    def declined_time(self, gpu: Gpu) -> float:
        return (
            baseline.FLOAT64_SLOWDOWN * self.mode_time(gpu, tf32=False)
            if self.falls_to_float64
            else self.plain_time(gpu)
        )

    def tf32_library(self, declined: bool) -> str | None:
        return CUDNN_RECURRENT if self.tf32 and not (declined and self.falls_to_float64) else None

    @property
    def backward(self) -> "Rules | None":
        return replace(self, is_backward=True, is_training=False) if self.is_training else None


def rules_for(
    problem: Problem, is_backward: bool, is_training: bool, tf32: bool, falls_to_float64: bool
) -> Rules:
    """Return the rules for a pass, with its steps and its batch rounded."""
    steps, batch, rows = (round_size(each) for each in problem[1:4])
    rows = min(rows, steps * batch - 1) if problem.is_ragged else steps * batch
    rounded = problem._replace(steps=steps, batch=batch, rows=rows)
    return Rules(
        problem.flops(backward=False) < MIN_FLOPS, rounded, is_backward, is_training, tf32, falls_to_float64
    )
