"""Seconds that a pass of a convolution takes, by our kernels and by cuDNN, as fitted on Hopper."""

from math import ceil, prod

from dotwise.hardware import Gpu, Rates
from dotwise.ops.conv.grid import Grids
from dotwise.ops.conv.plan import Plan, find_work
from dotwise.ops.conv.problem import Problem
from dotwise.runtime.cost import KERNEL_START, LAUNCH, TORCH_START, TWO_LAUNCHES, rate_of

CACHE = 2.5
SPLIT_SHARE = 0.8
OPENING = 1.5e-6
PORTABLE = 1.6
MATRIX_SHARE = 0.72
FLOAT64 = 5
PRODUCT_HOST = 55e-6


def rates_of(gpu: Gpu) -> Rates:
    assert gpu.target.rates is not None
    return gpu.target.rates


def host_time(plan: Plan) -> float:
    return TWO_LAUNCHES + LAUNCH * (5 if plan.of_weight else 3)


def plan_time(problem: Problem, grids: Grids, plan: Plan, gpu: Gpu) -> float:
    rates, work, tile = rates_of(gpu), find_work(problem, grids, plan), plan.tile
    bandwidth = rates.memory * gpu.processors
    read = 4 * sum(prod(x.shape) for x in problem.tensors[:2])
    splitting = (2 * read + 2 * plan.scheme.pieces * tile.width * sum(work.rows)) / (SPLIT_SHARE * bandwidth)
    blocks = (
        work.depth / tile.depth if plan.of_weight else work.chunks[0] * problem.taps / prod(grids.spreads)
    )
    products = 2 * tile.rows * tile.columns * tile.depth / rate_of(plan.scheme, rates)
    fetching = 2 * plan.scheme.pieces * (tile.rows + tile.columns) * tile.depth / (CACHE * rates.memory)
    each = blocks * max(products, fetching) + OPENING
    multiplying = ceil(work.tiles / gpu.processors) * each * (1 if plan.warp_specialised else PORTABLE)
    reducing = 4 * prod(problem.weight.shape) * (2 * work.slices + 1) / bandwidth * plan.of_weight
    return splitting + multiplying + reducing + KERNEL_START * (7 if plan.of_weight else 5)


def torch_time(problem: Problem, tf32: bool, gpu: Gpu) -> float:
    rates = rates_of(gpu)
    arithmetic = problem.flops / (MATRIX_SHARE * rates.tf32 if tf32 else rates.fp32)
    return TORCH_START + max(arithmetic, problem.bytes / rates.memory) / gpu.processors


def usual_time(flops: float, bytes: float, itemsize: int, gpu: Gpu) -> float:
    """PyTorch's, for a type that is not routed."""
    rates = rates_of(gpu)
    rate = MATRIX_SHARE * rates.fp16 if itemsize < 4 else rates.fp32 / FLOAT64
    return TORCH_START + max(flops / rate, bytes / rates.memory) / gpu.processors


def floor(problem: Problem, products: int, gpu: Gpu) -> float:
    """The products alone, or the reading of the operands and the writing of the result."""
    rates = rates_of(gpu)
    return max(problem.flops * products / rates.fp16, problem.bytes / rates.memory) / gpu.processors


def likely_time(problem: Problem, tf32: bool, gpu: Gpu) -> float:
    return torch_time(problem, tf32, gpu) * 1.3
