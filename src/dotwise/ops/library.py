"""The namespace `dotwise` among PyTorch's operators, and the tensor subclasses that its operators work on.

`torch.compile` takes the result of a `read_while_tracing` function as a constant.
"""

import sys
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from dotwise.runtime.compat import dynamo, tracers

library = torch.library.Library("dotwise", "DEF")

_shardings: list[Callable[[], None]] = []


def with_dtensor(register: Callable[[], None]) -> None:
    """Have this function called once, when DTensor first needs to know how an operator shards."""
    _shardings.append(cache(register))


@dynamo.read_while_tracing
def prepare_for_dtensor() -> bool:
    """Tell DTensor how the operators shard, if the program has imported it, which takes a second."""
    if "torch.distributed.tensor" not in sys.modules:
        return False
    for register in _shardings:
        register()
    return True


def is_known_subclass(x: Tensor) -> bool:
    """Return whether this is a tensor subclass that the operators work on."""
    if prepare_for_dtensor() and isinstance(x, sys.modules["torch.distributed.tensor"].DTensor):
        return True
    return isinstance(x, tracers.TRACING_SUBCLASSES)
