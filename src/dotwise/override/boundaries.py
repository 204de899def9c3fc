"""The hooks around assigned modules, which let a 16-bit model take their float32 results.

`Matching` is the mode that rounds such a result where a 16-bit operation would refuse it. A module counts as
called if it has a `forward` of its own. A container such as `ModuleList` has none. `regions` knows which
assignments reach a module, and counts how often assignments have changed. `narrow_models` enters, suspends
and leaves the mode, in eager and in traced code.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dotwise.override import narrow_models
from dotwise.override.casts import Matching
from dotwise.override.reach import is_called
from dotwise.runtime import regions
from dotwise.runtime.compat import dynamo, nn_modules
from dotwise.runtime.dtypes import FLOATS_OF_16_BITS

PICKLE_VERSION = 1


def add_boundaries(model: nn.Module, assigned: set[nn.Module], undo: list[Callable]) -> None:
    """Hook the outermost modules that are called, unless they are assigned themselves."""
    if model in assigned or assigned.isdisjoint(model.modules()):
        return
    if not is_called(model):
        for child in model.children():
            add_boundaries(child, assigned, undo)
        return
    parts = _unassigned_parts(
        model, assigned, nn_modules.has_weights_of(model, FLOATS_OF_16_BITS, recurse=True)
    )
    for module in dict.fromkeys((model, *parts)):
        hooks = Boundary(suspends=module is not model)
        nn_modules.add_hooks(module, hooks.before, hooks.after, undo)


def _unassigned_parts(model: nn.Module, assigned: set[nn.Module], recurse: bool) -> Iterator[nn.Module]:
    """Yield the submodules that hold nothing assigned, whose calls can skip the cost of `Matching`.

    Without `recurse` it yields children alone, since in a float32 model their hooks would only cost time.
    """
    for part in model.children():
        # A single layer would save too little, and a hook would cost an encoder layer its fast path.
        if part in assigned or not list(part.children()) or isinstance(part, nn.TransformerEncoderLayer):
            continue
        if is_called(part) and assigned.isdisjoint(part.modules()):
            yield part
        elif recurse:
            yield from _unassigned_parts(part, assigned, recurse)


@dataclass(eq=False)
class Boundary:
    """The hooks that enter `Matching` for a model, or suspend it for one of its submodules.

    A pickled model stores the names `before`, `after` and `restore`, so they must stay.
    """

    suspends: bool
    """Whether the hooks are on a submodule that holds nothing assigned, and not on the model itself."""
    _is_free: tuple[int, bool] = (-1, False)
    """A count of `regions.changes`, and whether no other assignment had reached into the part by then."""

    def before(self, module: nn.Module, *inputs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            if not self.suspends:
                narrow_models.begin_tracing(Matching, module, inputs)
        elif not self.suspends:
            narrow_models.match(module, inputs, sys._getframe(1))
        elif self._holds_nothing_assigned(module):
            narrow_models.suspend(inputs, sys._getframe(1))

    def _holds_nothing_assigned(self, part: nn.Module) -> bool:
        if self._is_free[0] != regions.changes:
            self._is_free = regions.changes, not any(map(regions.regions_of, part.modules()))
        return self._is_free[1]

    def after(self, module: nn.Module, arguments: Any, results: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            narrow_models.leave(results, sys._getframe(1))
        elif not self.suspends:
            narrow_models.end_tracing()

    def __reduce__(self) -> tuple:
        return restore, (PICKLE_VERSION, self.suspends)


def restore(version: int, suspends: bool) -> Boundary:
    """Make the hooks of a copied or loaded model."""
    check_version(version)
    return Boundary(suspends)


def check_version(version: int) -> None:
    if version != PICKLE_VERSION:
        raise RuntimeError(f"this model's precisions are in format {version}; upgrade dotwise to load it")


dynamo.never_compile_alone(Boundary.before)
dynamo.never_compile_alone(Boundary.after)
