"""Estimated times in seconds, from the hardware table's rates and from factors measured on an H100.

They lean PyTorch's way, so that a close call is left to it: its kernel is taken to run at its best on every
shape, and ours must win both in a loop of calls and in one call that is waited for. Rates are those of one
SM, and a wave is as many tiles as run at once.

A plan splits the operands in `presplit` into pieces beforehand, and any other in the product kernel's
registers. It `describes_operands` if TMA reads one as it lies, and has its `guard_apart` if the guard is a
launch of its own. It saves products if it `drops_low_pieces` of 16-bit operands when it is compiled, or
`finds_zero_pieces` as it runs.

An operand is narrow if it has 16 bits, and interleaved if only its batch is contiguous. Its `step` is how
many values memory delivers for each one wanted. `TORCH_START` is the time of PyTorch's kernel on the smallest
problem. `TWO_LAUNCHES` is the host's time for a routed call that makes two launches.
"""

from math import ceil
from typing import NamedTuple

from dotwise.hardware import Gpu, Rates
from dotwise.ops.gemm.plan import Plan, Split
from dotwise.ops.gemm.problem import Problem
from dotwise.runtime.cost import DELAY_SECONDS, LAUNCH_SECONDS, TORCH_START, TWO_LAUNCHES, rate_of
from dotwise.split.plan import split_time

COMPLEX_HOST = 120e-6
"""The host's time for the PyTorch operations that bring complex operands into real form."""
REDUCE_START = 5e-6
"""What the launch that adds up the slices of K takes before it moves any data."""

PLAIN_SHARE = 0.7
"""The share of the card's rate that an untuned kernel is taken to reach."""

SKIPPED_PRODUCT = 0.8
"""What a product of zero pieces saves where it is skipped, in the units of `Kernel.per_k`."""

TORCH_FIXED_K = 25
"""Starting and storing a tile cost PyTorch's kernel as much as this many values of K."""

TORCH_BATCH_STEP = {False: 16e-9, True: 2e-9}
"""cuBLAS has no split-K for a batch, so each value of K takes it at least this long, however few the tiles.
The key tells whether it uses TF32."""

LEAST_BATCH_SIDE = 17
"""The fewest rows and columns of a batch whose K cuBLAS sums with no split-K. For smaller matrices it has
kernels that are quicker, and that round less than ours do on a Gram matrix."""


class Kernel(NamedTuple):
    """A product kernel's time for a tile, in units of one full-rate product of depth 1."""

    per_k: dict[int, float]
    """The time for each value of K, by the number of products in the scheme."""
    fixed: float
    programs_per_sm: int
    """The number of programs that share an SM."""


KERNELS = {
    (Split.BEFOREHAND, True): Kernel({3: 2.7, 1: 1.0}, 450, 1),
    (Split.BEFOREHAND, False): Kernel({3: 3.0, 1: 1.4}, 700, 1),
    (Split.ONE_IN_KERNEL, True): Kernel({3: 4.0, 1: 2.1}, 420, 1),
    (Split.ONE_IN_KERNEL, False): Kernel({3: 5.8, 1: 5.0}, 700, 2),
    (Split.BOTH_IN_KERNEL, True): Kernel({3: 5.9, 1: 4.0}, 850, 1),
}
"""Each kernel's time, by where the split happens and whether the kernel is warp-specialised."""

# This is the time of the kernel with small tiles.
SMALL_TILES = Kernel({3: 3.8, 1: 2.0}, 550, 2)
WIDE_TILES = {192: Kernel({3: 3.7}, 450, 1), 256: Kernel({3: 3.5}, 450, 1)}
"""The times of the warp-specialised streamed kernel's wide tiles, by their columns."""


def torch_time(problem: Problem, rates: Rates, sms: int, tf32: bool) -> float:
    """Return the seconds of PyTorch's kernel at its best, with any copies that it needs first."""
    arithmetic = problem.flops * (1 + TORCH_FIXED_K / problem.k) / (rates.tf32 if tf32 else rates.fp32)
    # BLAS needs a stride of 1, so PyTorch copies an operand that has none. We gather an interleaved one too.
    rest = problem.gathered(problem.interleaved)
    copied = [rest.elements(x) * (1 + x.step) for x in (rest.a, rest.b) if x.step > 1]
    # It also writes a float32 copy of a 16-bit operand, and then reads that.
    copied += [2 * problem.elements(x) for x in (problem.a, problem.b) if x.is_narrow]
    seconds = max(arithmetic, _bytes(problem) / rates.memory) + 4 * sum(copied) / rates.memory
    return TORCH_START + LAUNCH_SECONDS * len(copied) + seconds / sms


def torch_batch_time(problem: Problem, tf32: bool) -> float:
    """Return the least seconds in which cuBLAS gets through the K of a batch, or 0 for other products."""
    if not is_matrix_batch(problem.matrices, problem.a.rows, problem.b.rows):
        return 0
    return TORCH_START + problem.k * TORCH_BATCH_STEP[tf32]


def is_matrix_batch(matrices: int, m: int, n: int) -> bool:
    """Return whether these sizes are a batch of matrices, whose K cuBLAS does not slice across the SMs."""
    return matrices > 1 and min(m, n) >= LEAST_BATCH_SIDE


def torch_time_in(itemsize: int, problem: Problem, rates: Rates, sms: int) -> float:
    """Return PyTorch's seconds for a dtype that is not routed.

    Float64's tensor cores are about as fast as float32.
    """
    arithmetic = problem.flops / (rates.fp16 if itemsize < 4 else rates.fp32)
    return TORCH_START + max(arithmetic, _bytes(problem) * itemsize / 4 / rates.memory) / sms


def plan_time(problem: Problem, plan: Plan, rates: Rates, sms: int) -> float:
    """Return the seconds of one call in a loop."""
    return max(card_time(problem, plan, rates, sms), host_time(plan))


def host_time(plan: Plan) -> float:
    """Return the host's seconds to launch a plan's kernels."""
    return TWO_LAUNCHES + LAUNCH_SECONDS * (plan.guard_apart + (plan.slices > 1))


def card_time(problem: Problem, plan: Plan, rates: Rates, sms: int) -> float:
    """Return the seconds that a plan's kernels take on a card with these rates and SMs."""
    if not plan.scheme.format.narrow:
        # This is rough, since no level picks such a scheme for its speed.
        rate = rate_of(plan.scheme, rates) * PLAIN_SHARE
        return DELAY_SECONDS + (problem.flops / rate + _bytes(problem) / rates.memory) / sms
    k, bandwidth, tile = plan.slice_k(problem.k), rates.memory * sms, plan.tile
    small = plan.split is Split.BEFOREHAND and not plan.guard_apart
    kernel = SMALL_TILES if small else KERNELS[plan.split, plan.warp_specialised]
    kernel = WIDE_TILES.get(tile.n, kernel) if plan.describes_operands else kernel

    split = (plan.operands(problem)[side] for side in plan.presplit)
    splitting = split_time([(x, problem.elements(x)) for x in split], k, plan.scheme, bandwidth)

    waves = ceil(plan.tiles(problem) * ceil(problem.k / k) / (sms * kernel.programs_per_sm))
    per_k = kernel.per_k[plan.scheme.products] - SKIPPED_PRODUCT * _count_skipped(problem, plan)
    depth = ceil(k / tile.k) * tile.k * per_k + kernel.fixed
    multiplying = waves * kernel.programs_per_sm * 2 * tile.m * tile.n * depth / rates.fp16
    # Arithmetic and traffic hide each other, but not fully where they take about as long.
    multiplying = (multiplying**4 + (_bytes(problem) / bandwidth) ** 4) ** 0.25

    time = DELAY_SECONDS + splitting + multiplying
    if plan.slices > 1:
        time += REDUCE_START + 4 * problem.results * (plan.slices + 1) / bandwidth
    return time


def complex_time(problem: Problem, gpu: Gpu) -> float:
    """Return the seconds that bring complex operands into the form of that real problem, with A copied."""
    traffic = 8 * problem.elements(problem.a) + 12 * problem.elements(problem.b)
    return COMPLEX_HOST + traffic / (gpu.rates.memory * gpu.sms)


def least_seconds(problem: Problem, products: float, rates: Rates, sms: int) -> float:
    """Return the least time for a number of 16-bit products, and for reading the operands and writing the
    result."""
    return max(problem.flops * products / rates.fp16, _bytes(problem) / rates.memory) / sms


def _count_skipped(problem: Problem, plan: Plan) -> int:
    """Return the products that 16-bit operands spare. Only the device knows what a float32 operand holds."""
    return (problem.a.is_narrow + problem.b.is_narrow) * (plan.drops_low_pieces or plan.finds_zero_pieces)


def _bytes(problem: Problem) -> int:
    """Return the bytes of both operands and of a float32 result."""
    return sum(x.itemsize * problem.elements(x) for x in (problem.a, problem.b)) + 4 * problem.results
