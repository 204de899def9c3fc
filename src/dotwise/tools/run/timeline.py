"""Estimates of a card's time for operators that are bound by memory, and for a queue of operators."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.runtime.compat import dispatcher, storage
from dotwise.runtime.cost import KERNEL_START, MEMORY_SHARE

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_READ_NOTHING = {
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "zero_",
    "fill_",
}
_READ_A_PART = {"embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss_backward"}
"""The operators that read no more of their first operand than they write."""
_READ_TWICE = {f"native_{kind}_norm{way}" for kind in ("batch", "group") for way in ("", "_backward")}
"""The operators whose statistics take a kernel of their own."""
WAITS = "_local_scalar_dense"
"""The operator behind `item`, at which the host waits for the card."""


def traffic_time(function: Any, operands: Sequence[Tensor], result: Any, gpu: Gpu) -> float:
    """Estimate the time of an aten operator that reads its operands, and writes its result."""
    name = dispatcher.aten_name(function).partition(".")[0]
    written = sum(_bytes(x) for x in storage.leaves(result) if isinstance(x, Tensor))
    if function.is_view or name in _NO_KERNEL or torch.Tag.inplace_view in function.tags or not written:
        return 0
    read = 0 if name in _READ_NOTHING else written if name in _READ_A_PART else sum(map(_bytes, operands))
    read *= 1 + (name in _READ_TWICE)
    return KERNEL_START + (read + written) / (MEMORY_SHARE * gpu.rates.memory * gpu.sms)


def _bytes(x: Tensor) -> int:
    """Return a tensor's bytes, with a broadcast value counted once."""
    if x.layout != torch.strided or x.is_nested:
        return 0
    return x.element_size() * prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)


class Timeline:
    """A queue of launches. The host runs ahead of the card, so its time shows only where the card is idle."""

    def __init__(self) -> None:
        self._queued = 0.0

    def run(self, host: float, card: float) -> float:
        """Queue an operator, and return how much later the program ends for it."""
        idle = max(host - self._queued, 0)
        self._queued = max(self._queued - host, 0) + card
        return idle + card

    def wait(self) -> None:
        self._queued = 0
