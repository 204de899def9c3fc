"""The route of a grouped product. The groups' sizes stay on the device, so it depends only on their total.

A forecast is the estimate of a call's route and time on a GPU, which need not be in this machine. A kernel
that has failed is barred from all routes. An `imitation` is set where Triton's interpreter stands in for a
GPU. A problem's `grouped` names the size that its groups share out: "m", "n" or "k".

`Rules` are what this operator tells the shared routing policy. Sums of under `SHORT_K` terms take shallow
blocks, which lose less to truncation. `will_do` tells whether PyTorch's kernel is accurate enough under its
present setting.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from dotwise.hardware import Gpu, toolchain
from dotwise.numerics.schemes import FP16X1, FP16X3, Scheme, level_of, lookup
from dotwise.ops import policy
from dotwise.ops.gemm import cost
from dotwise.ops.gemm.groups import as_even_batch
from dotwise.ops.gemm.plan import SHORT_K, Plan, Split, make_plan
from dotwise.ops.gemm.problem import Problem
from dotwise.ops.gemm.route import Route
from dotwise.ops.gemm.rules import MIN_FLOPS, MIN_K, Rules, round_problem
from dotwise.ops.policy import Estimate
from dotwise.runtime.fallback import cache_routes
from dotwise.runtime.machine import find_machine
from dotwise.runtime.settings import will_do

GROUP_HOST = 12e-6
"""The host's time for each group in PyTorch's loop."""
READING_ENDS = 20e-6
"""The time that PyTorch takes to bring the groups' ends to the host."""
MOST_PADDING = 128
"""The most rows, or values of K, that the kernels add to a group."""


@dataclass(frozen=True)
class GroupedRules(Rules):
    """What the routing policy needs to know of a grouped product. Its estimates assume groups of one size."""

    owner = "grouped products have"
    schemes = (FP16X3.name, FP16X1.name)

    def limit(self) -> str | None:
        problem = self.problem
        rows = problem.matrices * (problem.a.rows + problem.b.rows) if problem.grouped == "k" else 0
        rows = rows or problem.rows(problem.a) + problem.rows(problem.b)
        most = max(2 * rows, problem.longest + MOST_PADDING * problem.matrices)
        return policy.TOO_LARGE if most > policy.INDEX_LIMIT else None

    def why_level_declines(self, gpu: Gpu) -> str | None:
        if (k := as_even_batch(self.problem, padding=0).k) < MIN_K:
            return f"a group's K averages {k}, which is under {MIN_K}, where splitting would cost accuracy"
        return None

    def plans(self, scheme: Scheme, gpu: Gpu, named: bool) -> Iterable[Plan]:
        short = not named and as_even_batch(self.problem, padding=0).k < SHORT_K and scheme.steps is not None
        for small in (False,) if named else (False, True):
            plan = make_plan(Split.BEFOREHAND, scheme, gpu.target, short, small)
            yield replace(plan, swap_ab=self.problem.grouped == "n")

    def time(self, plan: Plan, gpu: Gpu) -> Estimate:
        even = as_even_batch(self.problem, plan.tile.m // 2)
        return Estimate(cost.card_time(even, plan, gpu.rates, gpu.sms), cost.host_time(plan))

    def baseline_time(self, gpu: Gpu) -> float:
        # At its best PyTorch finds all the work in one group, and reads no other group's matrix.
        alone = self.problem._replace(batch=(1,), grouped="")
        return READING_ENDS + max(
            cost.torch_time(alone, gpu.rates, gpu.sms, self.tf32), GROUP_HOST * self.problem.matrices
        )

    def plain_time(self, gpu: Gpu) -> float:
        one = as_even_batch(self.problem, padding=1)._replace(batch=(1,))
        each = max(cost.torch_time(one, gpu.rates, gpu.sms, self.tf32), GROUP_HOST)
        return READING_ENDS + self.problem.matrices * each


class Request(NamedTuple):
    """All that a grouped product's route depends on, apart from the kernels that are barred."""

    problem: Problem
    device: torch.device
    precision: str | None
    setting: str
    """PyTorch's own precision setting."""
    imitation: toolchain.Imitation | None = None
    card: Gpu | None = None
    """The GPU that stands in for the tensors' device in a forecast."""
    short_of_memory: bool = False

    def route(self) -> Route:
        return _find(self)


@cache_routes
def _find(request: Request) -> Route:
    """Route the call. PyTorch's kernel is a loop of `mm`, whose calls the drop-in then meets one by one."""
    problem, machine = request.problem, find_machine(request, request.device)
    precision = level_of(request.setting) if request.precision is None else lookup(request.precision)
    if machine.gpu is None:
        return Route(precision, machine, "torch", machine.why_no_kernels, request=request)
    # Where TF32 is too coarse, the loop's calls do not get it either.
    tf32 = request.setting != "ieee" and will_do(request.precision, request.setting)
    rules = GroupedRules(problem.flops < MIN_FLOPS, round_problem(problem), tf32)
    route = Route.of(policy.choose(rules, precision, machine), problem, precision, machine)
    route.request, route.shape = request, problem.grouped_shape
    return route
