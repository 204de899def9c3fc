"""The seconds that our kernels take for a pass of a recurrent layer, as fitted on an H200.

A chain is one block of sequences in one direction. Its steps follow each other, and chains do not wait for
each other.

A step is a product and then the cell's pointwise work. The resident kernel holds the whole weight in
registers, and the other works by tiles of m sequences and n columns, k values of K at a time. Rates are those
of one SM.
"""

from math import ceil

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.policy import Estimate
from dotwise.ops.recurrent.plan import RESIDENT_WARPS, Plan
from dotwise.ops.recurrent.problem import Problem
from dotwise.runtime.cost import rate_of

BLOCK, BLOCK_VALUE, BLOCK_PRODUCT = 0.3e-6, 4.4e-9, 1.6
"""A block of K takes a fixed time, a time for each row of its two tiles, and a multiple of its products."""
TILE, TILE_VALUE = 2.1e-6, 0.27e-9
"""What a product's tile takes beside its blocks: once, and for each value of its result."""
SHARING = 1.27
"""How much longer a tile takes where two programs share an SM."""
UNALIGNED = 2.6
"""How much longer a step takes if the states have an odd size, and are read value by value."""
CELL = {False: 3e-6, True: 1.3e-6}
"""The latency of the cell's phase. The key tells whether the pass is backward."""
CELL_BYTES, SLICE_BYTES = 60, 2
"""The cell's time as bytes of memory: for each unit, and for each partial sum that it reads."""
RESIDENT_STEP, RESIDENT_WEIGHT = 0.6e-6, 20e-12
"""A step of the kernel that holds the weight: its latency, and the time for each value of the weight."""
SPILLING = 2
"""How much longer a weight takes if it does not fit the registers."""
GATE_BYTES = {False: 4, True: 16}
"""The bytes that the products over all steps move for each value of the gates."""
LARGE_SHARE = 0.8
"""The share of the scheme's rate that the products over all steps reach."""
HOST_SECONDS = {False: 600e-6, True: 1700e-6}
"""A slow host's time to launch a layer. Such a host slows us more than cuDNN, so close calls are cuDNN's."""


def plan_time(problem: Problem, plan: Plan, gpu: Gpu) -> Estimate:
    """Return the seconds of a pass of all layers, on the card and on the host."""
    rate = LARGE_SHARE * rate_of(plan.scheme if plan.scheme.pieces else FP16X3, gpu.rates)
    large = (problem.flops(plan.backward) - problem.step_flops) / rate
    large += GATE_BYTES[plan.backward] * problem.gate_values / gpu.rates.memory
    steps = problem.layers * problem.steps * _step_time(problem, plan, gpu)
    return Estimate(steps + large / gpu.sms, problem.layers * HOST_SECONDS[plan.backward])


def _step_time(problem: Problem, plan: Plan, gpu: Gpu) -> float:
    """Return the seconds of one step of one layer, in all its directions."""
    chains = plan.count_chains(problem)
    if plan.is_resident:
        values = plan.gates * plan.n**2 * (SPILLING if plan.is_spilling else 1)
        waves = ceil(chains / gpu.sms / (RESIDENT_WARPS // plan.warps))
        return waves * RESIDENT_STEP + ceil(chains / gpu.sms) * values * RESIDENT_WEIGHT
    products = 2 * plan.m * plan.n * plan.k / rate_of(plan.scheme, gpu.rates)
    block = (BLOCK + BLOCK_VALUE * (plan.m + plan.n)) * plan.k / 64 + BLOCK_PRODUCT * products
    seconds, states = 0.0, problem.directions * problem.batch
    for (n, k), tiles in zip(problem.products(plan.backward), plan.count_tiles(problem)[::2], strict=True):
        each = TILE + TILE_VALUE * plan.m * plan.n + plan.slice_k(k) / plan.k * block
        seconds += ceil(chains * tiles / gpu.sms / plan.programs) * each * SHARING ** (plan.programs - 1)
        moved = states * (CELL_BYTES * problem.units + SLICE_BYTES * plan.slices * n)
        seconds += CELL[plan.backward] + moved / (gpu.rates.memory * gpu.sms)
    return seconds * (UNALIGNED if problem.vector == 1 else 1)
