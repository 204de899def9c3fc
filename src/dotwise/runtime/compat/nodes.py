"""The nodes of autograd's graph, by which a backward pass finds the precision of its forward pass.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

from typing import Any

import torch
from torch import Tensor

from dotwise.runtime.compat.feature import Feature, do_nothing

_FOLLOWING = Feature("a backward pass does not get the precision or the module's name of its forward pass")

running_node = _FOLLOWING.bind("torch._C._current_autograd_node", do_nothing)
"""A function that returns the node whose backward pass this thread is in, or None."""

next_node_number = _FOLLOWING.bind("torch._C._autograd._get_sequence_nr", lambda: 0)
"""A function that returns the sequence number of the next autograd node that this thread makes."""

AFTER_A_VIEW = 2
"""The number of nodes that autograd makes after the kernel of an in-place operator on a view."""

_forward_mode_is_allowed = _FOLLOWING.bind("torch._C._is_fwd_grad_enabled", lambda: True)

STARTS_BACKWARD = _FOLLOWING.bind("torch.autograd.graph._engine_run_backward.__code__", None)
"""The code of the function that starts a backward pass, at which a walk up the Python stack stops."""


@_FOLLOWING.or_else(lambda node: -1)
def number_of(node: Any) -> int:
    return node._sequence_nr()


def inside_custom_forward() -> bool:
    """Return whether gradients are off because an `autograd.Function`, or compiled code, is running."""
    return not (_forward_mode_is_allowed() or torch.is_inference_mode_enabled())


@_FOLLOWING.or_else(lambda x: [x.grad_fn])
def nodes_behind(x: Tensor) -> list[Any]:
    """Return a tensor's `grad_fn`, and under torch.func those of the tensors that it wraps."""
    wrappers = torch._C._functorch
    inner = nodes_behind(wrappers.get_unwrapped(x)) if wrappers.is_functorch_wrapped_tensor(x) else []
    return [x.grad_fn, *inner]
