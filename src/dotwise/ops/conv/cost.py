"""Seconds that a pass of a convolution takes, by our kernels and by cuDNN, as fitted on Hopper.

cuDNN's time for like layers varies several times over, with the method that it picks. A route takes it at its
best, so that a close call is left to it.
"""

from math import ceil, inf, prod

from dotwise.hardware import Gpu, Rates
from dotwise.ops.conv.grid import Grids
from dotwise.ops.conv.plan import Plan, find_work
from dotwise.ops.conv.problem import Pass, Problem
from dotwise.runtime.cost import KERNEL_START, LAUNCH, MEMORY_SHARE, TORCH_START, TWO_LAUNCHES, rate_of

PRODUCT_HOST = 55e-6
"""Host time of a pass that is a plain product."""
ARGUMENTS_HOST = {False: 12e-6, True: 37e-6}
"""What the hook of the forward and of the backward operator takes beyond a product's."""
PRODUCTS = 0.8
"""The time of a block's products, as a share of what the card's sustained rate would give."""
CACHE = 3.6
"""How many times as fast as from memory a processor gets pieces from the cache. That bounds narrow tiles."""
BLOCK = 0.085e-6
"""What a block takes beyond the longer of those two."""
STORING, SCATTERED = 1.15, 3
"""A tile's store over the time of its bytes in memory, and its factor where pixels lie apart."""
SHARING = 0.6
"""What is left of a block's extra time and of the store where two programs share a processor."""
STARVED = 1.5
"""How much longer a tile of two stages takes with no second program to fill its waits."""
PADDING = 0.6
"""What the split takes for a value of padding, beside one that it reads."""
PORTABLE = 1.8
"""How much longer the portable kernels are taken to need."""

DIRECT = {Pass.NARROW: 0.85, Pass.WIDE: 0.85, Pass.WEIGHT: 0.72}
"""Of a card's float32 rate, what cuDNN's implicit product reaches at best, its traffic aside."""
SPREADING = 1.3
"""How much longer it takes toward the wide side of a stride."""
COLUMNS, MOST_IDLE = 32, 10
"""The fewest filters in its tiles, and how much longer fewer make it take at most."""
VOLUMES, VOXEL = 1.5, 1.2e-9
"""How much longer it takes for a weight's gradient in three dimensions, and the least for each voxel."""
TF32 = {False: 0.87, True: 0.5}
"""Of its TF32 rate, for images and for a weight's gradient."""
TURNING = 1.8
"""For TF32, cuDNN copies channels last and back, which takes so many times the bytes of a pass."""
WINOGRAD_TILE, WINOGRAD_WEIGHTS = 4, 6
"""The side of its tiles of outputs, and how many times the weight's bytes it moves."""
FFT_SIDES, FFT_TAPS, FFT_SLOWNESS = {1: 256, 2: 32, 3: 16}, 16, 2
"""Its FFT's tiles by their dimensions, the fewest taps that it pays for, and its time over the ideal."""
TRANSFORMED_IMAGES, TRANSFORMED_LARGE = 1.3, 2
"""How much longer both methods take for images, and for a large filter's gradient over several tiles."""
USUALLY = 1.3
"""How many times as long as at its best cuDNN is expected to take, in a prediction."""
FLOAT64 = 4
"""How many times as long it takes in float64."""


def host_time(plan: Plan) -> float:
    return TWO_LAUNCHES + LAUNCH * (_launches(plan) - 2)


def plan_time(problem: Problem, grids: Grids, plan: Plan, gpu: Gpu) -> float:
    """On the card."""
    rates, work, tile, scheme = _rates(gpu), find_work(problem, grids, plan), plan.tile, plan.scheme
    sizes = [prod(x.shape) for x in problem.tensors]
    read = sum(max(size, PADDING * rows * tile.width) for size, rows in zip(sizes, work.rows, strict=False))
    moved = 8 * read + 2 * scheme.pieces * tile.width * sum(work.rows)
    moved += 4 * sizes[2] * (work.slices + 1) * plan.of_weight

    products = PRODUCTS * 2 * tile.rows * tile.columns / rate_of(scheme, rates)
    fetching = 2 * scheme.pieces * (tile.rows + tile.columns) / (CACHE * rates.memory)
    blocks = (
        work.depth / tile.depth if plan.of_weight else work.chunks[0] * problem.taps / prod(grids.spreads)
    )
    scattered = grids.spreads[-1] > 1 and problem.images[2].channel_stride != 1
    storing = STORING * 4 * tile.rows * tile.columns / rates.memory * (SCATTERED if scattered else 1)
    shared = tile.resident > 1 and work.tiles > gpu.processors
    exposed = SHARING if shared else 1
    each = blocks * tile.depth * max(products, fetching) + exposed * (blocks * BLOCK + storing)
    slowness = PORTABLE if not plan.warp_specialised else 1 if shared or tile.stages > 2 else STARVED
    multiplying = ceil(work.tiles / gpu.processors) * each * slowness
    return (
        moved / (MEMORY_SHARE * rates.memory * gpu.processors) + multiplying + KERNEL_START * _launches(plan)
    )


def torch_time(problem: Problem, tf32: bool, gpu: Gpu) -> float:
    """At its best."""
    rates, traffic = _rates(gpu), problem.bytes / _rates(gpu).memory
    seconds = min(_directly(problem, gpu), _by_transforms(problem, rates))
    if tf32:
        arithmetic = problem.flops / (TF32[problem.kind is Pass.WEIGHT and problem.taps > 1] * rates.tf32)
        turns = problem.taps > 1 and problem.images[2].channel_stride != 1
        seconds = min(seconds, arithmetic + TURNING * traffic if turns else max(arithmetic, traffic))
    return TORCH_START + seconds / gpu.processors


def likely_time(problem: Problem, tf32: bool, gpu: Gpu) -> float:
    """It seldom picks a transform for images."""
    direct = 0 if tf32 or problem.kind is Pass.WEIGHT else _directly(problem, gpu)
    return USUALLY * max(torch_time(problem, tf32, gpu), direct / gpu.processors)


def unrouted_time(flops: float, values: int, itemsize: int, gpu: Gpu) -> float:
    """PyTorch's, in a type of 16 or of 64 bits."""
    rates = _rates(gpu)
    rate = TF32[True] * rates.fp16 if itemsize < 4 else rates.fp32 / FLOAT64
    return TORCH_START + max(flops / rate, values * itemsize / rates.memory) / gpu.processors


def floor(problem: Problem, products: int, gpu: Gpu) -> float:
    """The products alone, or the reading of the operands and the writing of the result."""
    rates = _rates(gpu)
    return max(problem.flops * products / rates.fp16, problem.bytes / rates.memory) / gpu.processors


def _directly(problem: Problem, gpu: Gpu) -> float:
    """On one processor, by an implicit product."""
    rates, window = _rates(gpu), problem.window
    arithmetic, least = problem.flops / (DIRECT[problem.kind] * rates.fp32), 0.0
    if problem.kind is Pass.WEIGHT:
        if len(window.stride) == 3:
            arithmetic, least = VOLUMES * arithmetic, VOXEL * problem.k * gpu.processors
    elif problem.kind is Pass.WIDE and max(window.stride) > 1:
        arithmetic *= SPREADING
    elif problem.kind is Pass.NARROW and window.groups == 1:
        arithmetic *= min(max(COLUMNS / problem.images[2].channels, 1), MOST_IDLE)
    return max(arithmetic + problem.bytes / rates.memory, least)


def _by_transforms(problem: Problem, rates: Rates) -> float:
    """On one processor, by Winograd's method or an FFT. Inf where cuDNN does not have or want them."""
    winograd = fft = inf
    rank, window, weights = len(problem.window.stride), problem.window, 4 * prod(problem.weight.shape)
    axes, images = problem.axes[-rank:], problem.bytes - weights
    if max(*window.stride, *window.dilation) > 1:
        return inf
    if problem.weight.shape[2:] in ((3, 3), (5, 5)):
        spread = prod(ceil(x.narrow / WINOGRAD_TILE) * (WINOGRAD_TILE + x.taps - 1) / x.narrow for x in axes)
        moved = images * (1 + 2 * spread) + WINOGRAD_WEIGHTS * weights
        winograd = problem.flops * spread / problem.taps / rates.fp32 + moved / rates.memory
    side = FFT_SIDES[rank]
    if problem.taps >= FFT_TAPS and 3 < max(x.taps for x in axes) < side:
        spread = prod(side / (side + 1 - x.taps) for x in axes)
        # Half of the frequencies, each with a complex product.
        moved = images * (1 + 2 * spread) + 2 * weights * side**rank / problem.taps
        fft = FFT_SLOWNESS * (2 * problem.flops * spread / problem.taps / rates.fp32 + moved / rates.memory)
    if problem.kind is not Pass.WEIGHT:
        return TRANSFORMED_IMAGES * min(winograd, fft)
    large = rank == 2 and problem.taps >= FFT_TAPS and max(x.wide for x in axes) > side
    return (TRANSFORMED_LARGE if large else 1) * min(winograd, fft)


def _launches(plan: Plan) -> int:
    return 7 if plan.of_weight else 5


def _rates(gpu: Gpu) -> Rates:
    assert gpu.target.rates is not None
    return gpu.target.rates
