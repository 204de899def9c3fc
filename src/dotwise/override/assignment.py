"""`assign`: a precision for each module, through PyTorch's module hooks.

A region is the work inside one module, with its precision. In a 16-bit model, `Widening` gives its products
float32 results. In compiled code the hooks leave marks in the graph instead. A region is `named` if its
module has an entry of its own, and `shared` if the module takes the precision of whichever parent calls it.
A boundary is a pair of hooks around assigned modules, which lets a 16-bit model take their results.

`refuse_to_be_dropped` raises under a tracer whose graph would lose the precision.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dotwise.override import marks, narrow_models, switch
from dotwise.override.boundaries import PICKLE_VERSION, add_boundaries, check_version
from dotwise.override.casts import Widening
from dotwise.override.names import resolve
from dotwise.runtime import regions
from dotwise.runtime.compat import dynamo, nn_modules
from dotwise.runtime.regions import regions_of

_WITHOUT_PRODUCTS = {
    f"torch.nn.modules.{each}"
    for each in ("activation", "batchnorm", "dropout", "flatten", "normalization", "pooling", "sparse")
}
"""The modules in which PyTorch keeps layers that multiply no matrices, but for `MultiheadAttention`."""


def assign(model: nn.Module, precisions: Mapping[str, str]) -> "Assignment":
    """Give modules a precision of their own, forward and backward, with or without `enable`.

    Under autocast and with 16-bit weights, their products give float32 results.

    Args:
        model: Its `state_dict` stays as it is.
        precisions: A level or a scheme for each name of `model.named_modules()`, in which `*` stands for any
            text. The innermost module that is named wins. Outside them all, the drop-in's state holds.

    Where two entries match one module, the one that spells out more of its name wins, and then the later one.
    A later `assign` wins too. A module that several parents share takes the precision of the one that calls
    it, unless it is named itself. Its names cannot be given two precisions.
    """
    check_model(model)
    if not isinstance(precisions, Mapping):
        raise TypeError(f'precisions must be a dict such as {{"*": "high"}}, not {precisions!r}')
    assignment = Assignment()
    try:
        assignment.apply(model, precisions)
    except BaseException:
        assignment.remove()
        raise
    return assignment


def _inheriting_from_elsewhere(model: nn.Module) -> set[nn.Module]:
    """Find the modules that have inherited a precision from a parent outside this model."""
    found = set[nn.Module]()
    for parent in model.modules():
        passed_on = {each.precision for each in regions_of(parent)}
        for child in parent.children():
            if any(not each.named and each.precision not in passed_on for each in regions_of(child)):
                found.update(child.modules())
    return found


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def may_multiply(module: nn.Module) -> bool:
    """Return False for PyTorch's layers that surely multiply no matrices, and so need no hooks."""
    return type(module).__module__ not in _WITHOUT_PRODUCTS or isinstance(module, nn.MultiheadAttention)


class Assignment:
    """What `assign` returns. As a context manager it removes itself at the end of the block."""

    def __init__(self) -> None:
        self._hooked: list[ModuleHooks] = []
        self._removals: list[Callable] = []

    def apply(self, model: nn.Module, precisions: Mapping[str, str]) -> None:
        """Add the hooks. `remove` undoes all that has been done, wherever this is interrupted."""
        found, foreign = resolve(model, precisions, _is_named), _inheriting_from_elsewhere(model)
        for module, precision, named, shared in found:
            if named or may_multiply(module):
                self._hooked.append(hooks := ModuleHooks(precision, named, shared=shared))
                nn_modules.add_hooks(module, hooks.before, hooks.after, self._removals)
        add_boundaries(model, {each.module for each in found}, self._removals)
        for region in (each for module in foreign for each in regions_of(module)):
            region.shared = not region.named
        _claim(self._hooked)

    def remove(self) -> None:
        """Undo the assignment, also for a backward pass that has yet to run."""
        while self._removals:
            # One that is interrupted stays in the list, for the next call.
            self._removals[-1]()
            self._removals.pop()
        for each in self._hooked:
            each.active = False
        narrow_models.end_finished()
        switch.claim(self._hooked)

    def __enter__(self) -> "Assignment":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@dataclass(eq=False)
class ModuleHooks(regions.Region):
    """A module's hooks. A pickled model stores the names `before`, `after` and `restore`, so they must
    stay."""

    def before(self, module: nn.Module, *inputs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            marks.enter(self.precision, assigned=True, shared=self.shared)
            narrow_models.begin_tracing(Widening, module, inputs)
        else:
            marks.refuse_to_be_dropped(self.precision, assigned=True)
            narrow_models.widen(module, inputs, sys._getframe(1))
            regions.enter(self, sys._getframe(1))

    def after(self, module: nn.Module, arguments: Any, results: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            narrow_models.end_tracing()
            marks.leave()
        else:
            narrow_models.leave(results, sys._getframe(1))
            regions.leave(self, results)

    def __reduce__(self) -> tuple:
        return (
            restore,
            (PICKLE_VERSION, self.precision, self.named),
            {"shared": True} if self.shared else None,
        )


def restore(version: int, precision: str, named: bool) -> ModuleHooks:
    """Make the hooks of a copied or loaded model, which keeps its precisions when the original's are
    removed."""
    check_version(version)
    _claim([hooks := ModuleHooks(precision, named)])
    return hooks


def _claim(hooked: list[ModuleHooks]) -> None:
    """Install all that these modules' hooks rely on, and tell the drop-in of their precisions."""
    regions.follow_checkpoints()
    narrow_models.follow_checkpoints()
    narrow_models.follow_autocast()
    dynamo.recompile_for_new_hooks()
    switch.claim(hooked)


def _is_named(module: nn.Module) -> bool:
    """Return whether an earlier assignment has named this module itself."""
    return any(each.named for each in regions_of(module))


# A module with a graph break calls its hooks uncompiled, and they must then act for real.
dynamo.never_compile_alone(ModuleHooks.before)
dynamo.never_compile_alone(ModuleHooks.after)
