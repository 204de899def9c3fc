"""The FLOPs and the time of cuDNN's recurrent layers."""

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
from dotwise.runtime.shapes import spelt

SHARE, TENSOR_CORE_SHARE = 0.5, 0.25
"""The rough shares of a card's rates that cuDNN's recurrent layers reach, without and with tensor cores."""
AT_BEST = 0.8


def torch_time(problem: Problem, backward: bool, tf32: bool, gpu: Gpu) -> float:
    rate = TENSOR_CORE_SHARE * gpu.rates.tf32 if tf32 else SHARE * gpu.rates.fp32
    return max(problem.flops(backward) / rate / gpu.sms, 6e-6 * problem.steps * problem.layers)


def count(passes: int, _: Any, x: Tensor, weights: list[Tensor], *rest: Any) -> Counted:
    flops = 2 * passes * prod(x.shape[:-1]) * sum(each.numel() for each in storage.leaves(weights))
    found = Counted(spelt(x.shape), flops, CUDNN_RECURRENT, True, lambda rates: SHARE * rates.fp32)
    if x.dtype.itemsize < 4:
        return found._replace(rate=lambda rates: TENSOR_CORE_SHARE * rates.fp16)
    if x.dtype is not torch.float32:
        return found
    coarse = CUDNN_RECURRENT if recurrent_setting("cuda", None) == "tf32" else None
    return found._replace(tf32_rate=lambda rates: TENSOR_CORE_SHARE * rates.tf32, coarse=coarse)


def unrouted_time(problem: Problem, backward: bool, itemsize: int, gpu: Gpu) -> float:
    return torch_time(problem, backward, itemsize < 4, gpu)
