"""The seconds that a pass of attention takes, by our kernels and by PyTorch's, as fitted on an H100.

Work on the tensor cores and on memory follows the card's rates. The rest is scaled by its float32 rate.

A main kernel holds a tile of one operand in pieces, and streams blocks of the others past it. Each warpgroup
takes `GROUP_ROWS` of the tile's rows. The tables are keyed by what a kernel computes: the output, or the
gradient of the queries, keys or values, or of "both" the last two. Pairs are for the forward and the backward
pass. A step is one launch of a main kernel, and a slab the channels that one program of the split pass takes.

`problem.batch[-1]` query heads share each key head. `KERNEL_START` is the card's time for an empty kernel.
PyTorch's pointwise kernels reach `MEMORY_SHARE` of the memory's rate.
"""

import numpy

from dotwise.hardware import TARGETS, Gpu, Rates
from dotwise.numerics.schemes import Scheme
from dotwise.ops.attention import schedule
from dotwise.ops.attention.kernels.constants import GROUP_ROWS
from dotwise.ops.attention.plan import Plan, Step
from dotwise.ops.attention.problem import Problem
from dotwise.runtime.cost import KERNEL_START, MEMORY_SHARE, rate_of
from dotwise.runtime.shapes import round_up

HOST_SECONDS = (60e-6, 260e-6)
"""The host's time for a routed forward pass, and for a backward pass with autograd's share."""
UNFUSED_HOST = (110e-6, 400e-6)
"""The host's time for PyTorch's unfused path, forward and backward."""

SOFTMAX = {"forward": 0.45e-6, "queries": 0.4e-6, "both": 0.6e-6, "keys": 0.45e-6, "values": 0.4e-6}
"""What a warpgroup spends between its products, on 64 x 64 scores in two pieces."""
SINGLE_PIECE = 0.67
"""The share of that time which is left if the weights are cut into one piece."""
MASKS = {None: 0, "boolean": 0.25e-6, "bias": 0.4e-6}
DROPOUT, BIAS_GRAD = 0.15e-6, 0.45e-6
"""What a mask, dropout and a bias's gradient each add to the time in `SOFTMAX`."""
OVERLAPPED = 0.55
"""The share of the softmax's time that each further warpgroup adds to a block."""
OPENING = {"forward": 3.6e-6, "queries": 7.5e-6, "both": 6.5e-6, "keys": 5e-6, "values": 3.6e-6}
"""The time to open and close a tile with heads of 64."""
LEAST_BLOCKS = 2.5
"""A tile that meets fewer blocks takes as long, since its loads have nothing to hide behind."""
ONE_STAGE = 2.6
"""How much longer a block takes if the next cannot be fetched meanwhile. Those kernels spill too."""
PORTABLE = 2.0
"""How much longer the portable kernels are taken to need. On an H100 it is 1.3 to 1.5."""
SPLIT_RATE = 30e9
"""The bytes of its operand that one program of the split pass takes in a second."""

TORCH_SIZES = (32, 64, 65, 128, 256)
TORCH_SCORE = ((0.88e-9, 1.0e-9, 1.48e-9, 1.48e-9, 3.0e-9), (2.15e-9, 2.45e-9, 4.75e-9, 4.75e-9, 9.6e-9))
"""What one SM takes for a score in PyTorch's fused kernel, at the head sizes above, in each pass."""
TORCH_TOKEN = (80e-9, 180e-9)
"""What one program of that kernel takes for each key forward, and for each query backward, on an idle
card."""
TORCH_TILE = 64
"""The side of a tile of scores in PyTorch's fused kernel."""
TORCH_DROPOUT = (1.3, 1.15)
"""How much longer that kernel takes with dropout, forward and backward."""
UNFUSED_PASSES = (8, 9)
"""How often PyTorch's unfused path reads or writes all scores, forward and backward."""
UNFUSED_SHARE = 0.8
"""The share of a card's rate that the unfused path's products reach."""


def _rates(gpu: Gpu) -> tuple[Rates, float]:
    """Return the card's rates, and how much slower than an H100's one of its SMs is taken to be."""
    rates, fitted = gpu.target.rates, TARGETS["sm_90"].rates
    assert rates is not None
    assert fitted is not None
    return rates, fitted.fp32 / rates.fp32


def plan_time(problem: Problem, plan: Plan, gpu: Gpu) -> float:
    """Return a plan's seconds on the card."""
    main = sum(_step_time(problem, plan, step, gpu) for step in plan.steps)
    splits = _split_time(problem, plan, problem.keys, gpu)
    splits += _split_time(problem, plan, problem.queries * problem.batch[-1], gpu) * plan.backward
    launches = len(plan.steps) + 2 + 2 * plan.backward
    return main * (1 if plan.warp_specialised else PORTABLE) + splits + launches * KERNEL_START


def _step_time(problem: Problem, plan: Plan, step: Step, gpu: Gpu) -> float:
    """Return the seconds of one main kernel, which are those of its busiest SM."""
    (rates, slowness), tile, keys, values = _rates(gpu), step.tile, plan.keys.padded, plan.values.padded
    channels = (
        keys + values + keys * (step.role in ("queries", "both", "keys")) + values * (step.role == "both")
    )
    products = 2 * GROUP_ROWS * tile.block * channels / rate_of(plan.scheme, rates)
    between = SOFTMAX[step.role] * (SINGLE_PIECE if plan.scheme.pieces == 1 else 1)
    between += MASKS[problem.mask] + DROPOUT * bool(problem.dropout)
    between += BIAS_GRAD * (problem.bias_grad and step.role in ("both", "keys"))
    between *= slowness * tile.block / 64
    groups = max(tile.groups, 1)
    block = max(1.04 * groups * products, products + between * (1 + (groups - 1) * OVERLAPPED))
    opening = OPENING[step.role] * slowness * (0.4 + 0.6 * (keys + values) / 128)
    work = schedule.find_work(problem, tile.rows, tile.block, step.of_keys)
    work = work._replace(blocks=numpy.maximum(work.blocks, LEAST_BLOCKS))
    block *= ONE_STAGE if tile.stages == 1 else 1
    # The schedule counts in blocks, and charges each tile for its opening.
    return block * schedule.busiest(work, step.head_group, gpu.sms, opening / block)


def _split_time(problem: Problem, plan: Plan, tokens: int, gpu: Gpu) -> float:
    """Return the seconds to split the given number of tokens of each key head."""
    rates, slowness = _rates(gpu)
    moved = problem.key_heads * tokens * (4 * (problem.key_size + problem.value_size) + plan.token_bytes)
    alone = 4 * tokens * plan.slab * slowness / SPLIT_RATE
    return max(moved / (0.7 * rates.memory * gpu.sms), alone)


def fused_time(problem: Problem, backward: bool, gpu: Gpu) -> float:
    """Return the seconds of PyTorch's fused kernel at its best.

    It takes three TF32 products, whatever the flags.
    """
    slowness, size = _rates(gpu)[1], (problem.key_size + problem.value_size) / 2
    score = float(numpy.interp(size, TORCH_SIZES, TORCH_SCORE[backward]))
    queries, keys = round_up(problem.queries, TORCH_TILE), round_up(problem.keys, TORCH_TILE)
    seen = min(queries, keys) if problem.causal else keys
    # Tiles on the diagonal are computed whole.
    scores = (
        problem._replace(queries=queries, keys=keys).scores
        + problem.causal * problem.heads * seen * TORCH_TILE / 2
    )
    busy = score * scores / gpu.sms * (TORCH_DROPOUT[backward] if problem.dropout else 1)
    return slowness * max(busy, TORCH_TOKEN[backward] * (queries if backward else seen)) + KERNEL_START


def unfused_time(problem: Problem, backward: bool, tf32: bool, gpu: Gpu) -> float:
    """Return the seconds of PyTorch's unfused path, which skips no masked score."""
    rates, whole = _rates(gpu)[0], problem._replace(causal=False)
    passes = UNFUSED_PASSES[backward] + 2 * (problem.causal + bool(problem.mask)) * (not backward)
    products = (
        whole.flops(backward=False) * (1 + backward) / (UNFUSED_SHARE * (rates.tf32 if tf32 else rates.fp32))
    )
    return (products + 4 * passes * whole.scores / (MEMORY_SHARE * rates.memory)) / gpu.sms


def narrow_time(problem: Problem, backward: bool, gpu: Gpu) -> float:
    """Return the seconds of PyTorch's flash attention on 16-bit operands."""
    return problem.flops(backward) / (0.5 * _rates(gpu)[0].fp16 * gpu.sms)


def least_seconds(problem: Problem, scheme: Scheme, backward: bool, gpu: Gpu) -> float:
    """Return the seconds of the products alone, at the tensor cores' rate."""
    return problem.flops(backward) / (rate_of(scheme, _rates(gpu)[0]) * gpu.sms)
