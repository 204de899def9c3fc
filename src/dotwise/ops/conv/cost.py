"""The seconds that our kernels take for a pass of a convolution, as fitted on Hopper.

A block is one chunk of channels at one position of the filter. In the weight's gradient it is a run of
pixels. `grids` tells where the split puts each pixel. Its `spreads` are the strides in an input's gradient,
and otherwise ones. Rates are those of one SM. A problem's `images` describe its two operands and its result,
in that order. `work.chunks` counts each operand's chunks of channels.

`KERNEL_START` is the card's time for an empty kernel. PyTorch's pointwise kernels reach `MEMORY_SHARE` of the
memory's rate. `TWO_LAUNCHES` is the host's time for a routed call that makes two launches.
"""

from math import ceil, prod

from dotwise.hardware import Gpu
from dotwise.ops.conv.grid import Grids
from dotwise.ops.conv.plan import Plan, find_work
from dotwise.ops.conv.problem import Problem
from dotwise.runtime.cost import KERNEL_START, LAUNCH_SECONDS, MEMORY_SHARE, TWO_LAUNCHES, rate_of

ARGUMENTS_HOST = {False: 12e-6, True: 37e-6}
"""What a convolution's hook takes beyond a product's. The key tells whether it is the backward operator's."""
PRODUCTS = 0.8
"""The time of a block's products, as a share of what the card's sustained rate would give."""
CACHE = 3.4
"""How many times as fast as from memory an SM gets pieces from L2. That bounds narrow tiles."""
BLOCK = 0.085e-6
"""What a block takes beyond the longer of its products and its loads."""
STORING, SCATTERED = 1.15, 3
"""A tile's store over the time of its bytes in memory, and a further factor where pixels lie apart."""
PERMUTING = 0.4
"""The share of the memory's rate at which PyTorch copies a tensor into another order."""
SHARING = 0.6
"""The share of a block's extra time and of the store that is left where two programs share an SM."""
STARVED = 1.5
"""How much longer a tile of two stages takes with no second program to fill its waits."""
PADDING = 0.6
"""What the split takes for a value of padding, beside one that it reads."""
PORTABLE = 1.8
"""How much longer the portable kernels are taken to need."""


def host_time(plan: Plan) -> float:
    """Return the host's seconds to launch a plan's kernels."""
    return TWO_LAUNCHES + LAUNCH_SECONDS * (_launches(plan) - 2)


def plan_time(problem: Problem, grids: Grids, plan: Plan, gpu: Gpu) -> float:
    """Return a plan's seconds on the card."""
    rates, work, tile, scheme = gpu.rates, find_work(problem, grids, plan), plan.tile, plan.scheme
    sizes = [prod(x.shape) for x in problem.tensors]
    read = sum(max(size, PADDING * rows * tile.width) for size, rows in zip(sizes, work.rows, strict=False))
    moved = 8 * read + 2 * scheme.pieces * tile.width * sum(work.rows)
    moved += 4 * sizes[2] * (work.slices + 1) * plan.is_wgrad

    products = PRODUCTS * 2 * tile.m * tile.n / rate_of(scheme, rates)
    fetching = 2 * scheme.pieces * (tile.m + tile.n) / (CACHE * rates.memory)
    blocks = work.depth / tile.k if plan.is_wgrad else work.chunks[0] * problem.taps / prod(grids.spreads)
    scattered = grids.spreads[-1] > 1 and problem.images[2].channel_stride != 1
    storing = STORING * 4 * tile.m * tile.n / rates.memory * (SCATTERED if scattered else 1)
    shared = tile.programs_per_sm > 1 and work.tiles > gpu.sms
    exposed = SHARING if shared else 1
    each = blocks * tile.k * max(products, fetching) + exposed * (blocks * BLOCK + storing)
    multiplying = ceil(work.tiles / gpu.sms) * each
    if not plan.warp_specialised:
        multiplying *= PORTABLE
    elif tile.stages <= 2 and not shared:
        multiplying *= STARVED
    return moved / (MEMORY_SHARE * rates.memory * gpu.sms) + multiplying + KERNEL_START * _launches(plan)


def sum_time(problem: Problem, gpu: Gpu) -> float:
    """Return the seconds to add up a weight gradient for each image."""
    moved = 4 * problem.input.shape[0] * prod(problem.weight.shape)
    return KERNEL_START + moved / (MEMORY_SHARE * gpu.rates.memory * gpu.sms)


def copy_time(values: int, gpu: Gpu) -> float:
    """Return the seconds in which PyTorch copies the given number of values into another order."""
    return 2 * KERNEL_START + 8 * values / (PERMUTING * gpu.rates.memory * gpu.sms)


def least_seconds(problem: Problem, products: int, gpu: Gpu) -> float:
    """Return the seconds of the products alone, or of reading the operands and writing the result if that is
    longer."""
    rates = gpu.rates
    return max(problem.flops * products / rates.fp16, problem.bytes / rates.memory) / gpu.sms


def _launches(plan: Plan) -> int:
    return 7 if plan.is_wgrad else 5
