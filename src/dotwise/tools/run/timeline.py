"""Estimates of a card's time for operators that are bound by memory, and for a queue of operators.

A `Forecast` has a call's seconds on the card: with dotwise, under the program's own flags, and in plain
float32 and TF32. Its `host` is what dotwise adds to the launch. A tally's `plain_seconds` are its time
without dotwise. `KERNEL_START` is the card's time for an empty kernel. PyTorch's pointwise kernels reach
`MEMORY_SHARE` of the memory's rate. A slow host takes `SLOW_HOST` times as long.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.ops.base import Forecast
from dotwise.runtime.compat import dispatcher, storage
from dotwise.runtime.cost import KERNEL_START, MEMORY_SHARE, SLOW_HOST
from dotwise.tools.run.ledger import Tally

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
SYNCHRONISING_OP = "_local_scalar_dense"
"""The operator behind `item`, at which the host waits for the card."""


def traffic_time(function: Any, operands: Sequence[Tensor], result: Any, gpu: Gpu) -> float:
    """Estimate the time of an aten operator that reads its operands, and writes its result."""
    name = dispatcher.aten_name(function).partition(".")[0]
    written = sum(_bytes(x) for x in storage.leaves(result) if isinstance(x, Tensor))
    if function.is_view or name in _NO_KERNEL or torch.Tag.inplace_view in function.tags or not written:
        return 0
    read = 0 if name in _READ_NOTHING else written if name in _READ_A_PART else sum(map(_bytes, operands))
    read *= 1 + (name in _READ_TWICE)
    return _moving(read + written, gpu)


def kernel_time(operands: Sequence[Tensor], gpu: Gpu) -> float:
    """Estimate the time of a Triton kernel that reads or writes each of its tensors once."""
    return _moving(sum(map(_bytes, operands)), gpu)


def _moving(size: int, gpu: Gpu) -> float:
    return KERNEL_START + size / (MEMORY_SHARE * gpu.rates.memory * gpu.sms)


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
        """Let the host wait until the card has emptied the queue."""
        self._queued = 0


class Timelines:
    """The queues of one program: with dotwise, in each of PyTorch's modes, and both ways on a slow host."""

    def __init__(self) -> None:
        self._queues = defaultdict[str, Timeline](Timeline)

    def run(self, host: float, found: Forecast) -> Tally:
        """Queue an operator whose launch takes PyTorch `host` seconds, and return its time in each queue."""
        launches = {
            "seconds": (host + found.host, found.dotwise_seconds),
            "plain_seconds": (host, found.pytorch_seconds),
            "float32_seconds": (host, found.float32),
            "tf32_seconds": (host, found.tf32),
            "slow_seconds": (SLOW_HOST * (host + found.host), found.dotwise_seconds),
            "slow_plain_seconds": (SLOW_HOST * host, found.pytorch_seconds),
        }
        times: dict[str, Any] = {name: self._queues[name].run(*each) for name, each in launches.items()}
        return Tally(**times)

    def wait(self) -> None:
        for each in self._queues.values():
            each.wait()
