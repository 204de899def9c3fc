"""The seconds that our kernels take for a pass of a recurrent layer, as fitted on an H200."""

from math import ceil

from dotwise.hardware import Gpu
from dotwise.ops.policy import Estimate
from dotwise.ops.recurrent.plan import Plan
from dotwise.ops.recurrent.problem import Problem
from dotwise.runtime.cost import rate_of


def plan_time(problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
    step = 0.0
    for n, k in problem.products(plan.backward):
        tiles = plan.count_chains(problem) * ceil(n / plan.n) * plan.slices
        block = 0.3e-6 + 2 * plan.m * plan.n * plan.k / rate_of(plan.scheme, gpu.rates)
        step += (
            4e-6 + 0.2e-6 * plan.slices + ceil(tiles / gpu.sms) * (1e-6 + plan.slice_k(k) / plan.k * block)
        )
    return Estimate(problem.layers * problem.steps * step + problem.flops(plan.backward) / 200e12, 300e-6)
