"""Keep a recurrent layer out of TF32 by running it in float64.

cuDNN reads a flag of the whole process for these layers, and PyTorch has no switch for a single call.
"""

from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.schemes import is_finer_than_tf32
from dotwise.ops.base import Offer
from dotwise.runtime.compat import dispatcher, storage, tracers
from dotwise.runtime.settings import is_tf32_supported, recurrent_setting
from dotwise.runtime.signature import PLAIN


def would_use_tf32(x: Tensor, precision: str | None) -> bool:
    """Return whether cuDNN would run a float32 layer on this input, and round to TF32 as it does."""
    if recurrent_setting(x.device.type, precision) != "tf32" or torch.is_autocast_enabled("cuda"):
        return False
    return bool(torch.backends.cudnn.is_acceptable(x)) and is_tf32_supported(x.device)


def take(name: str, offer: Offer, x: Tensor, *rest: Any) -> Any:
    """Run aten's operator of that name. A packed sequence's batch sizes come before the states."""
    if isinstance(x, tracers.TRACED):
        # The eager steps read addresses. A compiler's own are products, which the drop-in takes.
        return dispatcher.overload(name).decompose(x, *rest)
    if not (is_finer_than_tf32(offer.precision) and would_use_tf32(x, offer.precision)):
        return offer.theirs()
    place = int(name.endswith(".data"))
    states, weights = rest[place : place + 2]
    if any(each.dtype is not torch.float32 for each in storage.leaves((x, states, weights))):
        return offer.theirs()
    states = states.double() if isinstance(states, Tensor) else [each.double() for each in states]
    steps = dispatcher.steps_of(dispatcher.overload(name))
    results = steps(x.double(), *rest[:place], states, widen_weights(weights), *rest[place + 2 :])
    return tuple(each.float() for each in results)


def widen_weights(weights: list[Tensor]) -> list[Tensor]:
    """Return float64 copies that lie in one buffer as the weights do. Otherwise PyTorch warns, and copies."""
    if not all(type(x) in PLAIN and storage.has_memory(x) and x.is_contiguous() for x in weights):
        return [x.double() for x in weights]
    memory, ordered = weights[0].untyped_storage(), sorted(weights, key=Tensor.storage_offset)
    starts = [*map(Tensor.storage_offset, ordered), memory.nbytes() // weights[0].itemsize]
    ends = [0, *(x.storage_offset() + x.numel() for x in ordered)]
    # A layer without biases leaves gaps for them. Larger ones hold other layers' weights.
    gaps = [int(start - end) for start, end in zip(starts, ends, strict=True)]
    is_shared = all(x.untyped_storage() is memory for x in weights)
    if not is_shared or min(gaps) < 0 or 2 * sum(gaps) > starts[-1]:
        return [x.double() for x in weights]
    parts = [weights[0].new_zeros(gaps[0])]
    for x, gap in zip(ordered, gaps[1:], strict=True):
        parts += x.flatten(), x.new_zeros(gap)
    copies = torch.cat(parts).double().split([len(x) for x in parts])[1::2]
    found = {id(x): copy.view(x.shape) for x, copy in zip(ordered, copies, strict=True)}
    return [found[id(x)] for x in weights]
