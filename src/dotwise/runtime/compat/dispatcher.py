"""Which kernels an operator has, and how to call, add and remove one.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
`PRIVATE_FAST_PATHS` is the feature of the private names that only stand in for a slower public function.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dotwise.runtime.compat.feature import PRIVATE_FAST_PATHS, Feature, do_nothing

_REMOVAL = Feature("the drop-in's hooks stay installed while it is off")
_SHARING = Feature("another library needs allow_override=True to replace a kernel that the drop-in has")
_COMPILING = Feature("attention that was compiled once before enable() keeps its graph")


def _public_has_kernel(name: str, key: str) -> bool:
    """Return whether an operator has a kernel for that dispatch key, by public functions alone."""
    try:
        torch.library.get_kernel(name, key)
    except RuntimeError:
        return False
    return True


_has_kernel = PRIVATE_FAST_PATHS.bind(
    "torch._C._dispatch_has_computed_kernel_for_dispatch_key", _public_has_kernel
)


def has_kernel(namespace: str, name: str, key: str) -> bool:
    """Return whether this PyTorch has that operator, such as aten's "mm.out", with a kernel for the key."""
    packet, _, form = name.partition(".")
    known = hasattr(getattr(getattr(torch.ops, namespace), packet, None), form or "default")
    return known and _has_kernel(f"{namespace}::{name}", key)


def overload(name: str) -> Any:
    """Return aten's operator of a name such as "mm" or "mm.out"."""
    packet, _, form = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), form or "default")


def aten_name(operator: Any) -> str:
    """Return a name such as "mm.out", with the namespace in front if that is not aten."""
    return operator.name().removeprefix("aten::")


def is_composite(operator: Any) -> bool:
    """Return whether an operator is only ever made of other operators."""
    keys = torch.DispatchKey
    return operator.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd) and not any(
        map(operator.has_kernel_for_dispatch_key, (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd))
    )


@PRIVATE_FAST_PATHS.or_else(lambda operator: operator.decompose)
def steps_of(operator: Any) -> Callable[..., Any]:
    """Return the composite kernel that an eager call takes. `decompose` prefers a compiler's own."""
    return partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd)


@_COMPILING.or_else(do_nothing)
def forget_dispatch(operator: Any) -> None:
    """Make the compiler forget which kernel serves each key, so that it finds one that is newer."""
    operator._dispatch_cache.clear()


def run_kernel(operator: Any, device: torch.device, *arguments: Any, **options: Any) -> Any:
    """Run that device's own kernel, past any dispatch mode, which still sees the calls that it makes."""
    key = "Meta" if device.type == "meta" else device.type.upper()
    return operator.redispatch(torch.DispatchKeySet(getattr(torch.DispatchKey, key)), *arguments, **options)


@_SHARING.or_else(do_nothing)
def allow_replacing(library: torch.library.Library) -> None:
    """Let other libraries register over these kernels as they could over PyTorch's own."""
    torch.library._impls.difference_update(library._op_impls)
    library._op_impls.clear()


@_REMOVAL.or_else(lambda library: False)
def unregister(library: torch.library.Library) -> bool:
    """Remove a library's kernels, and return whether that was possible."""
    library._destroy()
    return True
