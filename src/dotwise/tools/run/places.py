"""The module and the line that make a call, read from Python's stack so that the program needs no hooks."""

import os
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

_NOT_THE_PROGRAM = ("<", *(os.path.dirname(str(each.__file__)) + os.sep for each in (torch, dotwise)))


class Place(NamedTuple):
    """The pass, model, module and source line of a call, as in the ledger's `Kind`."""

    direction: Literal["forward", "backward"]
    model: str | None
    module: str | None
    source: str | None


NOWHERE = Place("forward", None, None, None)
_FUNCTIONS_KEPT = 2**14


class Places:
    def __init__(self) -> None:
        self._tags, self._names = Tags[Place](), WeakIdKeyDictionary()
        self._in_functions = OrderedDict[int, Place]()
        """The places of calls inside an `autograd.Function` or compiled code, whose results get no node, by
        node number."""

    def find(self) -> Place:
        """Return the place of the running call. A backward call has the place of its forward call."""
        node, (modules, source) = nodes.running_node(), _look_up_the_stack()
        self._tags.settle()
        if node is not None and not modules:
            known = self._tags.of(node) or self._in_functions.get(nodes.number_of(node))
            if known:
                return known._replace(direction="backward")
        model, module = self._name(modules[0], modules[-1]) if modules else (None, None)
        if node is None:
            return Place("forward", model, module, source)
        return Place("backward", model, module, source or node.name())

    def note(self, operands: Iterable[Tensor], result: Any, place: Place) -> None:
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
            for name, each in model.named_modules():
                if name or each not in self._names:
                    self._names[each] = type(model).__name__, name
        return self._names[inner]


def _look_up_the_stack() -> tuple[list[nn.Module], str | None]:
    """Return the modules that are being called, innermost first, and the program's line.

    It stops at `backward`.
    """
    frame: FrameType | None = sys._getframe(2)
    modules, source, calls_a_module = [], None, nn_modules.code_that_calls_a_module()
    while frame is not None and frame.f_code is not nodes.STARTS_BACKWARD:
        path = frame.f_code.co_filename
        if frame.f_code is calls_a_module:
            modules.append(frame.f_locals["self"])
        elif source is None and not path.startswith(_NOT_THE_PROGRAM) and "torchinductor" not in path:
            source = f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return modules, source
