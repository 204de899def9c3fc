"""Estimated times in seconds, from the hardware table's rates and from factors measured on an H100.

They lean PyTorch's way, so that a close call is left to it: its kernel is taken to run at its best on every
shape, and ours must win both in a loop of calls and in one call that is waited for.
"""

from math import ceil
from typing import NamedTuple

from dotwise.hardware import Gpu, Rates
from dotwise.ops.gemm.plan import Plan, split_block
from dotwise.ops.gemm.problem import Operand, Problem

LAUNCHES = 27e-6
"""What a routed call with two launches costs the host. No loop of calls runs faster."""
LAUNCH = 6e-6
"""And each further launch."""
FUSED_HOST = 2e-6
"""And the fused kernel's longer list of arguments."""
DELAY = 9e-6
"""How much longer than under `torch.matmul` the GPU waits for the host."""
DROP_IN = 20e-6
"""What the drop-in's hook adds to both."""
COMPLEX_HOST = 120e-6
REDUCE_START = 5e-6

TORCH_START = 10e-6
TORCH_FIXED_K = 25
"""Starting and storing a tile cost PyTorch's kernel as much as this many values of K."""

SPLIT_STEP = 1.0e-6
"""What a program of the split pass waits for each block."""
ACROSS = 1.5
"""How much longer the split pass takes to read across rows."""
SCATTERED = 8
"""The same where neither stride is 1, so that each value may take a memory sector of its own."""


class Kernel(NamedTuple):
    """A product kernel's time for a tile, in units of one full-rate product of depth 1."""

    per_k: dict[int, float]
    """By the number of products in the scheme."""
    fixed: float
    resident: int
    """Programs that share a processor."""


KERNELS = {
    "specialised": Kernel({3: 2.7, 1: 1.0}, 450, 1),
    "presplit": Kernel({3: 3.0, 1: 1.4}, 700, 1),
    "small": Kernel({3: 3.8, 1: 2.0}, 550, 2),
    "streamed": Kernel({3: 5.8, 1: 5.0}, 700, 2),
    "fused": Kernel({3: 4.0, 1: 2.1}, 420, 1),
    "both": Kernel({3: 5.9, 1: 4.0}, 850, 1),
}


def torch_time(problem: Problem, rates: Rates, processors: int, tf32: bool) -> float:
    arithmetic = problem.flops * (1 + TORCH_FIXED_K / problem.k) / (rates.tf32 if tf32 else rates.fp32)
    return TORCH_START + max(arithmetic, _bytes(problem) / rates.memory) / processors


def plan_time(problem: Problem, plan: Plan, rates: Rates, processors: int) -> float:
    k, bandwidth, tile = plan.slice_k(problem.k), rates.memory * processors, plan.best_tile
    kernel = KERNELS[_kernel_name(plan)]

    split = [plan.operands(problem)[side] for side in plan.presplit]
    size = 4 + plan.scheme.pieces * plan.scheme.format.itemsize
    traffic = sum(size * problem.elements(x) * _slowness(x) for x in split)
    steps = max((2 * ceil(k / split_block(x, k).depth) for x in split), default=0)
    splitting = max(traffic / bandwidth, steps * SPLIT_STEP)

    waves = ceil(plan.tiles(problem, tile) * ceil(problem.k / k) / (processors * kernel.resident))
    depth = ceil(k / tile.depth) * tile.depth * kernel.per_k[plan.scheme.products] + kernel.fixed
    multiplying = waves * kernel.resident * 2 * tile.rows * tile.columns * depth / rates.fp16
    # Arithmetic and traffic hide each other, but not fully where they take about as long.
    multiplying = (multiplying**4 + (_bytes(problem) / bandwidth) ** 4) ** 0.25

    time = DELAY + splitting + multiplying
    if plan.slices > 1:
        time += REDUCE_START + 4 * problem.results * (plan.slices + 1) / bandwidth
    further = plan.guard_apart + (plan.slices > 1) + len(plan.gathered)
    return max(time, LAUNCHES + LAUNCH * further + FUSED_HOST * plan.fused)


def complex_time(problem: Problem, gpu: Gpu | None) -> float:
    """What it takes to bring complex operands into the form of that real problem, with A copied too."""
    if gpu is None or gpu.target.rates is None:
        return 0.0
    traffic = 8 * problem.elements(problem.a) + 12 * problem.elements(problem.b)
    return COMPLEX_HOST + traffic / (gpu.target.rates.memory * gpu.processors)


def floor(problem: Problem, products: float, rates: Rates, processors: int) -> float:
    """The least time for so many 16-bit products, and for reading the operands and writing the result."""
    return max(problem.flops * products / rates.fp16, _bytes(problem) / rates.memory) / processors


def _kernel_name(plan: Plan) -> str:
    if plan.family == "streamed":
        return "both" if plan.both else "fused" if plan.fused else "streamed"
    return "specialised" if plan.specialised else "presplit" if plan.guard_apart else "small"


def _bytes(problem: Problem) -> int:
    return 4 * (problem.elements(problem.a) + problem.elements(problem.b) + problem.results)


def _slowness(operand: Operand) -> float:
    return 1 if operand.k_stride == 1 else ACROSS if operand.across else SCATTERED
