"""The seconds that cuDNN takes for a pass of a recurrent layer, as fitted on an H200.

Rates are those of one SM. A problem's `step_flops` are those that depend on the step before. A `Counted`
describes for the report a call that dotwise never takes.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.ops.base import Counted
from dotwise.ops.names import CUDNN_RECURRENT
from dotwise.ops.recurrent.problem import Problem
from dotwise.runtime.compat import storage
from dotwise.runtime.settings import recurrent_setting
from dotwise.runtime.shapes import format_sizes

SHARE, TENSOR_CORE_SHARE = 0.9, 0.46
"""The shares of a card's rates that cuDNN's large products reach, without and with tensor cores."""
STEP_SLOWNESS = 1.5
"""How much longer cuDNN's products take for each FLOP within a step."""
GATE_BYTES = {False: 20, True: 28}
"""The bytes that cuDNN moves for each value of the gates. The key tells whether the pass is backward."""
START = {False: 150e-6, True: 450e-6}
"""cuDNN's time for the smallest layer."""
STEP = {False: 13e-6, True: 18e-6}
"""The time in which cuDNN launches the kernels of a step."""
ROW = {False: 0, True: 35e-9}
"""What the biases' gradients take for each step of each sequence. The key tells whether it is a GRU."""
CELL = 6e-6
"""The least time that a step takes on the card beside its products."""
PERSISTENT_WEIGHT, PERSISTENT_STEP = {False: 5 * 2**14, True: 2**16}, 0.6e-6
"""cuDNN runs a pass in one persistent kernel if the weight of a step has up to this many values, and the
layer has neither a projection nor sequences of different lengths. A step of all directions then takes
`PERSISTENT_STEP` seconds."""
SPILLED_WEIGHT, SPILLED_STEP, SPILLED_TERM = 4 * 192**2, 4e-6, 1e-12
"""Up to `SPILLED_WEIGHT` values, a forward pass has a slower kernel of that kind. These are the least time of
its step, and the time for each term."""
USUAL_SLOWDOWN = 1.25
"""For a prediction, cuDNN's usual time over its best."""
FLOAT64_SLOWDOWN = 2.5
"""How many times as long a layer is taken to run in float64."""


def torch_time(problem: Problem, backward: bool, rate: float, gpu: Gpu) -> float:
    """Return cuDNN's seconds at its best, if its products have that rate on each SM."""
    steps, memory = problem.layers * problem.steps * problem.directions, gpu.rates.memory * gpu.sms
    flops = problem.flops(backward) + (STEP_SLOWNESS - 1) * problem.step_flops
    card = flops / (rate * gpu.sms) + GATE_BYTES[backward] * problem.gate_values / memory
    if backward:
        card += ROW[problem.cell == "gru"] * problem.layers * problem.directions * problem.rows
    values, is_plain = problem.gates * problem.units**2, not (problem.projection or problem.is_ragged)
    if is_plain and values <= PERSISTENT_WEIGHT[backward]:
        return START[backward] + card + steps // problem.directions * PERSISTENT_STEP
    if is_plain and values <= SPILLED_WEIGHT and not backward:
        return START[backward] + max(card, steps * max(SPILLED_STEP, problem.batch * values * SPILLED_TERM))
    weight = 4 * sum(n * k for n, k in problem.products(backward))
    return START[backward] + max(steps * STEP[backward], card + steps * max(CELL, weight / memory / 2))


def float32_rate(tf32: bool, gpu: Gpu) -> float:
    """Return the FLOP/s on each SM of cuDNN's large float32 products, with or without TF32."""
    return TENSOR_CORE_SHARE * gpu.rates.tf32 if tf32 else SHARE * gpu.rates.fp32


def unrouted_time(problem: Problem, backward: bool, itemsize: int, gpu: Gpu) -> float:
    """Return cuDNN's likely seconds in a dtype of 16 or of 64 bits."""
    rate = (
        TENSOR_CORE_SHARE * gpu.rates.fp16
        if itemsize < 4
        else float32_rate(tf32=False, gpu=gpu) / FLOAT64_SLOWDOWN
    )
    return USUAL_SLOWDOWN * torch_time(problem, backward, rate, gpu)


def count_cudnn_call(passes: int, _: Any, x: Tensor, weights: list[Tensor], *rest: Any) -> Counted:
    """Describe a call of cuDNN's own operator, for the report."""
    flops = 2 * passes * prod(x.shape[:-1]) * sum(each.numel() for each in storage.leaves(weights))
    found = Counted(
        format_sizes(x.shape),
        flops,
        CUDNN_RECURRENT,
        out_of_reach=False,
        rate=lambda rates: SHARE * rates.fp32,
    )
    if x.dtype.itemsize < 4:
        return found._replace(rate=lambda rates: TENSOR_CORE_SHARE * rates.fp16)
    if x.dtype is not torch.float32:
        return found
    tf32_library = CUDNN_RECURRENT if recurrent_setting("cuda", precision=None) == "tf32" else None
    return found._replace(tf32_rate=lambda rates: TENSOR_CORE_SHARE * rates.tf32, coarse=tf32_library)
