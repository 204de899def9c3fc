"""A call's arguments as a key, under which whatever has been worked out for such a call is found again."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dotwise.runtime.compat.storage import has_names

PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
"""The classes whose values lie in their memory, and which change no operator."""


def signature(arguments: Iterable[Any]) -> tuple:
    """Return all but the values and the addresses of the arguments that an aten kernel gets."""
    return tuple(
        [
            (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() & 15, has_names(x))
            if isinstance(x, Tensor)
            else tuple(x)
            if type(x) is list
            else x
            for x in arguments
        ]
    )
