"""Enter and leave the modes of `casts.py` as modules are called. A float32 model gets neither mode.

`Widening` gives an assigned module's products float32 results. `Matching` rounds those results outside it,
where a 16-bit operation would refuse them.

A region is the work inside one assigned module. `Tags` keep one value for each autograd node. `spread` tags
the nodes that lead to some results. `torch.compile` takes the result of a `read_while_tracing` function as a
constant.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from dotwise.override.casts import Casting, Matching, Widening
from dotwise.override.reach import check_can_widen
from dotwise.runtime import regions
from dotwise.runtime.compat import checkpointing, dynamo, flags, function_modes, nn_modules, nodes, tracers
from dotwise.runtime.dtypes import FLOATS_OF_16_BITS
from dotwise.runtime.tags import Tags

_CONTAINERS = (tuple, dict, list)


class _Visit(NamedTuple):
    """One running call of a module, and the mode that it has entered or suspended."""

    caller: FrameType
    mode: Casting
    first: int | None
    """The number of the first autograd node of the call, or None if the call has suspended the mode."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.visits: list[_Visit] = []


_thread = _Thread()


def widen(module: nn.Module, inputs: tuple, caller: FrameType) -> None:
    """Enter `Widening` for the eager call of an assigned module, if it would run in 16 bits."""
    end_finished()
    # The outermost assigned module has already looked at the weights of all the modules inside it.
    if is_widening() or _would_use_16_bits(module, inputs, recurse=not regions.is_inside()):
        check_can_widen(module)
        if Widening not in _kinds_in_force():
            _enter(Widening(), caller)


def match(model: nn.Module, inputs: tuple, caller: FrameType) -> None:
    """Enter `Matching` for the eager call of a 16-bit model that holds assigned modules."""
    end_finished()
    if not _kinds_in_force() and _would_use_16_bits(model, inputs):
        _enter(Matching(), caller)


def suspend(inputs: tuple, caller: FrameType) -> None:
    """Suspend `Matching` for the call of an unassigned submodule, unless it is given a float32 tensor."""
    end_finished()
    mode = function_modes.innermost()
    if isinstance(mode, Matching) and not _holds(inputs, (torch.float32,)):
        mode.__exit__(None, None, None)
        _thread.visits.append(_Visit(caller, mode, None))


def leave(results: Any, caller: FrameType) -> None:
    """Undo what `widen`, `match` or `suspend` has done for this caller."""
    end_finished()
    if not _thread.visits or _thread.visits[-1].caller is not caller:
        return
    _end(visit := _thread.visits.pop())
    if visit.first is not None and visit.mode.inside_custom:
        for node in Tags[bool]().spread(results, range(visit.first, nodes.next_node_number()), value=True):
            if isinstance(node, BackwardCFunction):
                node.register_prehook(partial(_enter_for_node, type(visit.mode)))


def is_widening() -> bool:
    """Return whether this thread is in the forward pass of an assigned module that would run in 16 bits."""
    return any(isinstance(each.mode, Widening) for each in _thread.visits)


def end_finished() -> None:
    """End the calls that an error or Ctrl-C has cut short."""
    while _thread.visits and not regions.is_running(_thread.visits[-1].caller):
        _end(_thread.visits.pop())


def begin_tracing(kind: type[Casting], module: nn.Module, inputs: tuple) -> None:
    """Enter a mode for a module that would run in 16 bits, while `torch.compile` traces its call."""
    if _open_traced(kind is Widening, _would_use_16_bits(module, inputs)):
        function_modes.push_while_tracing(kind())


def end_tracing() -> None:
    if _close_traced():
        function_modes.pop_while_tracing(Matching())


@dynamo.read_while_tracing
def _open_traced(widens: bool, is_needed: bool) -> bool:
    """Note a traced call of a module, and return whether it must enter a mode."""
    opened, kind = dynamo.traced_marks("casts"), Widening if widens else Matching
    in_force = {*opened, *(type(each.mode) for each in _thread.visits)}
    enters = is_needed and Widening not in in_force and (widens or Matching not in opened)
    opened.append(kind if enters else None)
    return enters


@dynamo.read_while_tracing
def _close_traced() -> bool:
    """Note the end of a traced call, and return whether it had entered a mode."""
    opened = dynamo.traced_marks("casts")
    return bool(opened and opened.pop())


@cache
def follow_checkpoints() -> None:
    """Give a checkpoint's second run the casts of its first."""
    checkpointing.wrap_recomputations(_with_these_modes)


def follow_autocast() -> None:
    """Enter `Widening` when a float32 module that is assigned switches autocast on for itself."""
    # A prediction wraps that method too, and puts it back at its end.
    if (enter := torch.autocast.__enter__).__module__ == __name__:
        return

    def enter_and_widen(block: Any) -> Any:
        entered = enter(block)
        is_eager = regions.in_use and not (tracers.is_compiling() or tracers.computing_shapes())
        if is_eager and flags.any_autocast() and regions.is_inside() and (caller := _innermost_caller()):
            end_finished()
            if Widening not in _kinds_in_force():
                _enter(Widening(), caller)
        return entered

    dynamo.never_compile_alone(enter_and_widen)
    torch.autocast.__enter__ = enter_and_widen  # type: ignore[method-assign]


def _with_these_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function wrapped so that it runs under the modes which are in force now."""
    end_finished()
    if not (kinds := _kinds_in_force()):
        return function

    def again(*arguments: Any) -> Any:
        with ExitStack() as stack:
            for kind in kinds:
                stack.enter_context(kind())
            return function(*arguments)

    return again


def _innermost_caller() -> FrameType | None:
    """Return the frame that runs the hooks of the innermost assigned module, if one is being called."""
    frame, calls_a_module = sys._getframe(1), nn_modules.code_that_calls_a_module()
    while (outer := frame.f_back) is not None:
        if outer.f_code is calls_a_module and regions.regions_of(outer.f_locals["self"]):
            return frame
        frame = outer
    return None


def _kinds_in_force() -> list[type[Casting]]:
    return [type(each) for each in function_modes.entered() if isinstance(each, Casting)]


def _enter(mode: Casting, caller: FrameType) -> None:
    mode.caller = caller
    _thread.visits.append(_Visit(caller, mode, nodes.next_node_number()))
    mode.__enter__()


def _end(visit: _Visit) -> None:
    """Leave a visit's mode, or enter it again if the visit had suspended it."""
    if visit.first is None:
        visit.mode.__enter__()
    else:
        function_modes.remove(visit.mode)


def _enter_for_node(kind: type[Casting], _: Any) -> None:
    # Autograd puts the thread's state back after each node.
    kind().__enter__()


def _holds(inputs: Iterable, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Return whether these values, or the containers among them, hold a tensor of one of these dtypes."""
    for each in inputs:
        if isinstance(each, Tensor):
            if each.dtype in dtypes:
                return True
        elif isinstance(each, _CONTAINERS) and _holds(
            each.values() if isinstance(each, dict) else each, dtypes
        ):
            return True
    return False


def _would_use_16_bits(module: nn.Module, inputs: tuple, recurse: bool = True) -> bool:
    return (
        flags.any_autocast()
        or _holds(inputs, FLOATS_OF_16_BITS)
        or nn_modules.has_weights_of(module, FLOATS_OF_16_BITS, recurse)
    )
