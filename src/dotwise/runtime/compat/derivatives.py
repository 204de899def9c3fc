"""What an operator's kernel for the Autograd key needs, to nest under transforms as PyTorch's own do.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dotwise.runtime.compat.feature import Feature

_NESTING = Feature("torch.func and forward-mode derivatives may refuse dotwise's own functions")
_INSIDE_KERNELS = Feature("the report cannot run PyTorch's backward pass of attention beside ours")

_set_forward_mode = _NESTING.bind("torch.autograd.forward_ad._set_fwd_grad_enabled", lambda _: nullcontext())
_set_excluded = _INSIDE_KERNELS.bind("torch._C._SetExcludeDispatchKeyGuard", lambda *_: nullcontext())


def _without_gradients(operator: Any, keys: Any, *arguments: Any) -> Any:
    with torch.no_grad():
        return operator.redispatch(keys.remove(torch.DispatchKey.AutogradFunctionality), *arguments)


@_NESTING.or_else(_without_gradients)
def below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Compute an operator's result from inside its kernel for the Autograd key."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Switch autograd on again inside a kernel, which runs below it."""
    keys = torch.DispatchKey
    with _set_excluded(keys.AutogradFunctionality, False), _set_excluded(keys.ADInplaceOrView, False):  # noqa: SIM117
        with torch.enable_grad():
            yield


@_NESTING.or_else(lambda function, *arguments: function.apply(*arguments))
def apply_at_this_level(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """Do `function.apply` in a kernel for the Autograd key, which torch.func calls once for each level."""
    with torch._functorch.utils.enable_single_level_autograd_function():
        return _subclass(function, torch.autograd.function._SingleLevelFunction).apply(*arguments)


@cache
def _subclass(function: type[torch.autograd.Function], base: type) -> Any:
    """Return a class with the same passes as `function`, on another base."""
    methods = {name: vars(function)[name] for name in ("forward", "backward", "jvp")}
    return type(function.__name__, (base,), methods)


@contextmanager
def primals(*duals: Tensor) -> Iterator[list[Tensor]]:
    """Yield the primals of dual tensors with forward mode on, so that a `jvp` keeps the outer tangents."""
    with _set_forward_mode(True):
        yield [forward_ad.unpack_dual(each, level=0).primal for each in duals]
