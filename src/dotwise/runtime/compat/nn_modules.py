"""The hooks, tensors and wrappers of a `torch.nn.Module`.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
`PRIVATE_FAST_PATHS` is the feature of the private names that only stand in for a slower public function.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dotwise.runtime.compat.feature import PRIVATE_FAST_PATHS, Feature

_SHARING = Feature("like blocks with an assigned precision are compiled once each")
_NESTING = Feature("a later assign() does not see the modules that an earlier one has named")
_NAMING = Feature("the report names lines in place of modules")
_LISTING = Feature("tune() leaves a parameter or a buffer that run() has set in place of None")

_CALLS_A_MODULE = _NAMING.bind("torch.nn.Module._call_impl.__code__", None)


def code_that_calls_a_module() -> object:
    """Return the code of `Module._call_impl`, by which a module's frames are found on the stack."""
    return _CALLS_A_MODULE if _NAMING.is_whole() else None


def _add_public_hooks(module: nn.Module, before: Callable, after: Callable, undo: list[Callable]) -> None:
    undo.append(module.register_forward_pre_hook(before, with_kwargs=True).remove)
    undo.append(module.register_forward_hook(after, prepend=True, always_call=True).remove)


@_SHARING.or_else(_add_public_hooks)
def add_hooks(module: nn.Module, before: Callable, after: Callable, undo: list[Callable]) -> None:
    """Add a forward pre-hook and a forward hook innermost. The second also runs on an error.

    What removes them is put into `undo` first, so that an interrupt cannot leave one behind. The public
    functions number all hooks apart, and so would have like blocks compiled once for each.
    """
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._forward_hooks_always_called,
        module._forward_pre_hooks_with_kwargs,
    )
    key = min([0, *tables[0]]) - 1
    undo.append(lambda: [table.pop(key, None) for table in tables])
    tables[0][key], tables[1][key], tables[2][key], tables[3][key] = before, after, True, True
    tables[1].move_to_end(key, last=False)  # type: ignore[attr-defined]


@_NESTING.or_else(lambda module: [])
def pre_hooks(module: nn.Module) -> list[Callable]:
    return list(module._forward_pre_hooks.values())


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the user's own model, inside what DDP and torch.compile put around it."""
    parallel = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
    inner = dict(module.named_children()).get("module" if isinstance(module, parallel) else "_orig_mod")
    return module if inner is None else unwrapped(inner)


def _public_tensors(module: nn.Module) -> list[tuple[str, Tensor | None, bool]]:
    found = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return [(name, x, False) for name, x in found]


@_LISTING.or_else(_public_tensors)
def tensors_of(module: nn.Module) -> list[tuple[str, Tensor | None, bool]]:
    """Return a module's own parameters and buffers by name, and whether `state_dict` leaves each out."""
    caches = module._non_persistent_buffers_set
    return [(name, x, name in caches) for name, x in (*module._parameters.items(), *module._buffers.items())]


def has_weights_of(module: nn.Module, dtypes: tuple[torch.dtype, ...], recurse: bool) -> bool:
    """Return whether a module has a parameter or a buffer of one of these dtypes."""
    if torch.compiler.is_dynamo_compiling():
        return _public_has_weights_of(module, dtypes, recurse)
    return _quickly_has_weights_of(module, dtypes, recurse)


def _public_has_weights_of(module: nn.Module, dtypes: tuple[torch.dtype, ...], recurse: bool) -> bool:
    return any(x.dtype in dtypes for x in (*module.parameters(recurse), *module.buffers(recurse)))


@PRIVATE_FAST_PATHS.or_else(_public_has_weights_of)
def _quickly_has_weights_of(module: nn.Module, dtypes: tuple[torch.dtype, ...], recurse: bool) -> bool:
    """Return whether a module has a parameter or a buffer in one of these dtypes."""
    # This runs in every step of a float32 model too, and `parameters()` would take ten times as long.
    modules: list = [module]
    for each in modules:
        for x in each._parameters.values():
            if x is not None and x.dtype in dtypes:
                return True
        for x in each._buffers.values():
            if x is not None and x.dtype in dtypes:
                return True
        if recurse and each._modules:
            modules += [child for child in each._modules.values() if child is not None]
    return False
