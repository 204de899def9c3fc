"""Refuse a precision for a module whose calls no hook can see, so that none is silently ignored."""

from collections.abc import Mapping
from inspect import getattr_static

import torch
from torch import nn

_SCRIPTED = getattr(torch.jit, "ScriptModule", ())
"""Newer releases of PyTorch have no TorchScript."""


def check_reachable(
    modules: Mapping[str, nn.Module], wanted: Mapping[str, str | None], fixed: Mapping[nn.Module, str]
) -> None:
    """Raise unless each name would run at the precision that is `wanted` for it.

    The names of `modules` go from the outside in. `fixed` has the modules whose hooks set one precision.
    """
    holding: dict[str, str | None] = {}
    hidden: dict[str, str | None] = {}
    for name, module in modules.items():
        parent = name.rpartition(".")[0]
        hidden[name] = (hidden[parent] or _hides(modules[parent], module)) if name else None
        called = is_called(module)
        own = fixed.get(module) if called and not hidden[name] else None
        holding[name] = own or holding.get(parent)
        if wanted[name] not in (None, holding[name]) and (called or hidden[name]):
            why = (
                hidden[name] or "it stands under several names, and its hooks cannot tell which one is called"
            )
            raise ValueError(
                f"cannot give {name!r} the precision {wanted[name]!r}: {why}; "
                "name a module around it that is called"
            )


def is_called(module: nn.Module) -> bool:
    """Return False for a container such as `ModuleList`, which has no `forward`."""
    return _forward_of(module) is not nn.Module.forward


def check_can_widen(module: nn.Module) -> None:
    """Raise for a module whose calls would stay in 16 bits, since no `__torch_function__` sees them."""
    if isinstance(module, _SCRIPTED):
        raise TypeError(
            f"dotwise.assign cannot take the TorchScript module {getattr(module, 'original_name', '')} "
            "out of autocast or 16 bits; use it unscripted, or run it in float32"
        )


def _forward_of(module: nn.Module) -> object:
    return getattr_static(module, "forward")


def _hides(parent: nn.Module, child: nn.Module) -> str | None:
    """Return why that parent runs the child's work without calling it, if it does."""
    if isinstance(parent, _SCRIPTED):
        return "it lies inside a TorchScript module, which calls no hooks"
    if _forward_of(parent) is nn.MultiheadAttention.forward and child is parent.out_proj:
        return "MultiheadAttention uses its weight and never calls it"
    if isinstance(parent, torch.fx.GraphModule) and type(child) is nn.Module and not _calls_modules(parent):
        return "it lies inside a traced graph, which uses its weights and never calls it"
    return None


def _calls_modules(traced: torch.fx.GraphModule) -> bool:
    """Return whether a graph calls its layers, as one from `symbolic_trace` does and an exported one not."""
    calls = traced.graph.find_nodes(op="call_module")
    return any(not str(each.target).startswith("_guards") for each in calls)
