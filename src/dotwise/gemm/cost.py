"""Estimated times, in seconds. They lean PyTorch's way, so that a close call is left to it."""

from dotwise.gemm.plan import Plan
from dotwise.gemm.problem import Problem
from dotwise.hardware import Rates

TORCH_CALL = 10e-6
OUR_CALL = 40e-6


def torch_time(problem: Problem, rates: Rates, processors: int, tf32: bool) -> float:
    arithmetic = problem.flops / (rates.tf32 if tf32 else rates.fp32)
    elements = problem.elements(problem.a) + problem.elements(problem.b) + problem.results
    return TORCH_CALL + max(arithmetic, 4 * elements / rates.memory) / processors


def plan_time(problem: Problem, plan: Plan, rates: Rates, processors: int) -> float:
    tile = plan.tile
    waves = -(-plan.tiles(problem) * plan.slices // processors)
    flops = 2 * tile.rows * tile.columns * (plan.slice_k(problem.k) + 200) * plan.scheme.products
    return (
        OUR_CALL
        + waves * flops / rates.fp16
        + 8 * (problem.elements(problem.a) + problem.elements(problem.b)) / rates.memory / processors
    )
