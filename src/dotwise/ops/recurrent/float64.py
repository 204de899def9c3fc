"""The last resort for a recurrent layer that must stay out of TF32, where our kernel cannot run: float64.

cuDNN reads a flag of the whole process for these layers, and PyTorch has no switch for a single call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dotwise.ops.recurrent.arguments import Arguments
from dotwise.runtime.compat import storage
from dotwise.runtime.settings import is_tf32_supported, recurrent_setting
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES


def would_use_tf32(x: Tensor, precision: str | None) -> bool:
    """Return whether cuDNN would run a float32 layer on this input, and round to TF32 as it does."""
    if recurrent_setting(x.device.type, precision) != "tf32" or torch.is_autocast_enabled("cuda"):
        return False
    return bool(torch.backends.cudnn.is_acceptable(x)) and is_tf32_supported(x.device)


def run(given: Arguments) -> tuple[Tensor, ...]:
    """Run PyTorch's layer on float64 copies, and round its results to float32."""
    tensors = [x.double() for x in (given.input, *given.states)] + widen_weights(given.parameters)
    return tuple(each.float() for each in given.with_tensors(tensors).by_torch())


def widen_weights(weights: Sequence[Tensor]) -> list[Tensor]:
    """Return float64 copies that lie in one buffer as the weights do. Otherwise PyTorch warns, and copies."""
    if not all(
        type(x) in PLAIN_TENSOR_TYPES and storage.has_memory(x) and x.is_contiguous() for x in weights
    ):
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
