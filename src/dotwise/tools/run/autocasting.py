"""Follow a program's autocast blocks on a device that does not carry them out, as "meta" does not.

`regions` tracks the running modules to which `assign` has given a precision.
"""

import warnings
from bisect import bisect_right
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from dotwise.runtime import regions
from dotwise.runtime.compat import nodes


class Autocasting:
    """A record of where autocast was on, for calls as they are made and for their backward passes."""

    def __init__(self) -> None:
        self._open: list[bool] = []
        """Whether each open block asks for 16 bits."""
        self._changes: list[tuple[int, bool]] = [(0, False)]
        """The numbers of the autograd nodes from which autocast was on or off."""

    def watch(self, patches: ExitStack) -> None:
        """Patch `torch.autocast` to report its blocks, until `patches` is closed."""
        make, enter, leave = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__

        def making(
            block: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **named: Any
        ) -> None:
            with warnings.catch_warnings():
                # PyTorch would say that there is no GPU, and forget what was asked for.
                warnings.filterwarnings("ignore", ".*Disabling")
                make(block, "cuda" if device_type == "meta" else device_type, dtype, enabled, *rest, **named)
            block.dotwise_is_asked = enabled and dtype is not torch.float32

        def entering(block: Any) -> Any:
            result = enter(block)
            self._change([*self._open, getattr(block, "dotwise_is_asked", False)])
            return result

        def leaving(block: Any, *error: Any) -> Any:
            self._change(self._open[:-1])
            return leave(block, *error)

        changes: dict[str, Any] = {"__init__": making, "__enter__": entering, "__exit__": leaving}
        patches.enter_context(patch.multiple(torch.autocast, **changes))

    def _change(self, blocks: list[bool]) -> None:
        self._open = blocks
        self._changes.append((nodes.next_node_number(), blocks[-1:] == [True]))

    def is_on(self) -> bool:
        """Return whether a GPU runs the call in 16 bits. A backward call follows its forward call.

        An assigned module leaves autocast.
        """
        if regions.precision_in_force():
            return False
        if (node := nodes.running_node()) is None or torch.is_grad_enabled():
            return self._open[-1:] == [True]
        return self._changes[bisect_right(self._changes, nodes.number_of(node), key=lambda x: x[0]) - 1][1]


def in_16_bits(x: Any) -> Any:
    """Return a bfloat16 stand-in on "meta" for a float32 tensor, and any other argument as it is."""
    if isinstance(x, list | tuple):
        return [in_16_bits(each) for each in x]
    if not (isinstance(x, Tensor) and x.dtype is torch.float32):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=torch.bfloat16, device="meta")
