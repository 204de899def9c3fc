"""`assign`: a precision for each module, through PyTorch's module hooks."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dotwise.override import marks, switch
from dotwise.override.names import resolve
from dotwise.runtime import compat, regions

PICKLE_VERSION = 1

_WITHOUT_PRODUCTS = {
    f"torch.nn.modules.{each}"
    for each in ("activation", "batchnorm", "dropout", "flatten", "normalization", "pooling", "sparse")
}
"""Where PyTorch keeps layers that multiply no matrices, `MultiheadAttention` aside. Hooks would slow them."""


def assign(model: nn.Module, precisions: Mapping[str, str]) -> "Assignment":
    """Give modules a precision of their own, forward and backward, with or without `enable`.

    Args:
        model: Its `state_dict` stays as it is.
        precisions: A level or a scheme for each name of `model.named_modules()`, in which `*` stands for any
            text. The innermost module that is named wins. Outside them all, the drop-in's state holds.
    """
    check_model(model)
    if not isinstance(precisions, Mapping):
        raise TypeError(f'precisions must be a dict such as {{"*": "high"}}, not {precisions!r}')
    switch.check(None, "assign")
    hooked, removals = [], []
    for module, precision, named in resolve(model, precisions, _is_named):
        if named or may_multiply(module):
            hooked.append(hooks := ModuleHooks(precision, named))
            removals.append(compat.add_hooks(module, hooks.before, hooks.after))
    _claim(hooked)
    return Assignment(hooked, removals)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def may_multiply(module: nn.Module) -> bool:
    return type(module).__module__ not in _WITHOUT_PRODUCTS or isinstance(module, nn.MultiheadAttention)


class Assignment:
    """What `assign` returns. As a context manager it removes itself at the end of the block."""

    def __init__(self, hooked: list["ModuleHooks"], removals: list[Callable[[], None]]) -> None:
        self._hooked, self._removals = hooked, removals

    def remove(self) -> None:
        """Undo the assignment, also for a backward pass that has yet to run."""
        while self._removals:
            self._removals.pop()()
        for each in self._hooked:
            each.active = False
        switch.claim([])

    def __enter__(self) -> "Assignment":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@dataclass(eq=False)
class ModuleHooks(regions.Region):
    """A model that is pickled whole stores the names `before`, `after` and `restore`, so they must stay."""

    def before(self, module: nn.Module, arguments: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            marks.enter(self.precision, assigned=True)
        else:
            regions.enter(self, sys._getframe(1))

    def after(self, module: nn.Module, arguments: Any, results: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            marks.leave()
        else:
            regions.leave(self, results)

    def __reduce__(self) -> tuple:
        return restore, (PICKLE_VERSION, self.precision, self.named)


def restore(version: int, precision: str, named: bool) -> ModuleHooks:
    """For a copy of a model, which keeps its precisions when the original's are removed."""
    if version != PICKLE_VERSION:
        raise RuntimeError(f"this model's precisions are in format {version}; upgrade dotwise to load it")
    _claim([hooks := ModuleHooks(precision, named)])
    return hooks


def _claim(hooked: list[ModuleHooks]) -> None:
    regions.follow_checkpoints()
    compat.recompile_for_new_hooks()
    switch.claim(hooked)


def regions_of(module: nn.Module) -> list[regions.Region]:
    """One for each assignment that reaches it."""
    owners = (getattr(each, "__self__", None) for each in compat.pre_hooks(module))
    return [each for each in owners if isinstance(each, ModuleHooks)]


def _is_named(module: nn.Module) -> bool:
    return any(each.named for each in regions_of(module))


if switch.HAS_DROP_IN:
    # A module with a graph break calls its hooks uncompiled, and they must then act for real.
    compat.never_compile_alone(ModuleHooks.before)
    compat.never_compile_alone(ModuleHooks.after)
