"""The FLOPs and the rough rate of cuDNN's recurrent layers, for the report."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.base import Counted
from dotwise.ops.names import CUDNN_RECURRENT
from dotwise.runtime.compat import storage
from dotwise.runtime.settings import recurrent_setting
from dotwise.runtime.shapes import spelt

SHARE, TENSOR_CORE_SHARE = 0.5, 0.25
"""The rough shares of a card's rates that cuDNN's recurrent layers reach, without and with tensor cores."""


def count(passes: int, _: Any, x: Tensor, weights: list[Tensor], *rest: Any) -> Counted:
    flops = 2 * passes * prod(x.shape[:-1]) * sum(each.numel() for each in storage.leaves(weights))
    found = Counted(spelt(x.shape), flops, CUDNN_RECURRENT, True, lambda rates: SHARE * rates.fp32)
    if x.dtype.itemsize < 4:
        return found._replace(rate=lambda rates: TENSOR_CORE_SHARE * rates.fp16)
    if x.dtype is not torch.float32:
        return found
    coarse = CUDNN_RECURRENT if recurrent_setting("cuda", None) == "tf32" else None
    return found._replace(tf32_rate=lambda rates: TENSOR_CORE_SHARE * rates.tf32, coarse=coarse)
