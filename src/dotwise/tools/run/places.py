"""The module and the line that make a call, read from Python's stack so that the program needs no hooks.

A process's ledger has a row for each kind of call, with its counts and times.

`Tags` keep one value for each autograd node.
"""

import os
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import dotwise
from dotwise.runtime.compat import nn_modules, nodes
from dotwise.runtime.tags import Tags
from dotwise.tools.run.ledger import Kind

PACKAGE_FOLDER = os.path.dirname(dotwise.__file__) + os.sep
_NOT_THE_PROGRAM = ("<", PACKAGE_FOLDER, os.path.dirname(torch.__file__) + os.sep)


class Place(NamedTuple):
    """The pass, model, module and source line of a call, as in the ledger's `Kind`."""

    direction: Literal["forward", "backward"]
    model: str | None
    module: str | None
    source: str | None
    setup: bool = False
    """Whether the call is made by a module's constructor, or while a library is imported."""

    def kind(self, shape: str, route: str, why: str, gpu: str | None, **rest: Any) -> Kind:
        return Kind(shape, route, why, *self[:4], gpu, setup=self.setup, **rest)


def dtype_of(x: Tensor) -> str:
    """Return a tensor's dtype as a row of the ledger names it."""
    return str(x.dtype).removeprefix("torch.")


UNKNOWN_PLACE = Place("forward", None, None, None)
_GENERATED = re.compile(r"torchinductor|[/\\]triton[/\\]runtime[/\\]")
"""The paths of Inductor's code, and of Triton's launchers."""
# This caps the remembered places of calls that were made in an autograd function's forward pass.
_FUNCTIONS_KEPT = 2**14


class Places:
    """A finder of places, which remembers those of forward calls for their backward calls."""

    def __init__(self) -> None:
        self._tags, self._names = Tags[Place](), WeakIdKeyDictionary()
        self._misses = WeakIdKeyDictionary()
        """For each outermost module, how many modules with no name yet have been called inside it."""
        self._in_functions = OrderedDict[int, Place]()
        """The places of calls inside an `autograd.Function` or compiled code, whose results get no node, by
        node number."""

    def find(self) -> Place:
        """Return the place of the running call. A backward call has the place of its forward call."""
        node, (modules, source, setup) = nodes.running_node(), _look_up_the_stack()
        self._tags.settle()
        if node is not None and not modules:
            known = self._tags.of(node) or self._in_functions.get(nodes.number_of(node))
            if known:
                return known._replace(direction="backward")
        model, module = self._name(modules[0], modules[-1]) if modules else (None, None)
        if node is None:
            return Place("forward", model, module, source, setup)
        return Place("backward", model, module, source or node.name(), setup)

    def note(self, operands: Iterable[Tensor], result: Any, place: Place) -> None:
        """Remember a call's place, so that its backward call finds it."""
        if not torch.is_grad_enabled() and place.direction == "forward":
            self._in_functions.setdefault(nodes.next_node_number() - 1, place)
            if len(self._in_functions) > _FUNCTIONS_KEPT:
                self._in_functions.popitem(last=False)
        elif torch.is_grad_enabled() and any(x.requires_grad for x in operands):
            self._tags.note(result, place)

    def _name(self, inner: nn.Module, outer: nn.Module) -> tuple[str, str]:
        """Return a module's model and name, which are kept since a checkpoint calls a block with no model
        around it."""
        if inner not in self._names:
            model = nn_modules.unwrapped(outer)
            self._names[inner] = type(model if inner is outer else inner).__name__, ""
            # The modules of a plain list are missing from their model, so it is walked ever more rarely.
            misses = self._misses[outer] = self._misses.get(outer, 0) + 1
            for name, each in model.named_modules() if misses.bit_count() == 1 else ():
                if name or each not in self._names:
                    self._names[each] = type(model).__name__, name
        return self._names[inner]


def _look_up_the_stack() -> tuple[list[nn.Module], str | None, bool]:
    """Return the modules that are being called, innermost first, the program's line, and whether it sets up.

    It stops at `backward`.
    """
    frame: FrameType | None = sys._getframe(2)
    modules, source, setup, calls_a_module = [], None, False, nn_modules.code_that_calls_a_module()
    while frame is not None and frame.f_code is not nodes.STARTS_BACKWARD:
        path = frame.f_code.co_filename
        if frame.f_code is calls_a_module:
            modules.append(frame.f_locals["self"])
        elif source is None and not path.startswith(_NOT_THE_PROGRAM) and not _GENERATED.search(path):
            source = f"{path}:{frame.f_lineno}"
        if frame.f_code.co_name == "__init__":
            setup = setup or isinstance(frame.f_locals.get("self"), nn.Module)
        setup = setup or path.startswith("<frozen importlib")
        frame = frame.f_back
    return modules, source, setup


def is_constructing() -> bool:
    """Return whether this thread is inside a module's constructor, or importing."""
    return _look_up_the_stack()[2]
