"""Tell the front end of torch.compile what to trace, and when to trace it again.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
"""

from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, TypeVar

import torch

from dotwise.runtime.compat.feature import Feature, do_nothing

_Function = TypeVar("_Function", bound=Callable)

_SKIPPING = Feature("torch.compile may compile the drop-in's own code around a graph break")
_GUARDING = Feature("code that was compiled before assign() does not get the assigned precisions")
_ENDING = Feature("a compilation that fails may leave its precision in force")
_MARKING = Feature("current_level does not see a precision that is set inside a compiled function")


def read_while_tracing(function: _Function) -> _Function:
    """Do as `torch.compiler.assume_constant_result`, without the seconds that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_SKIPPING.or_else(do_nothing)
def never_compile_alone(function: Callable) -> None:
    """Make Dynamo skip a function's frames, which it would otherwise compile around a graph break."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)


@cache
@_GUARDING.or_else(do_nothing)
def recompile_for_new_hooks() -> None:
    """Stop code that was compiled for a module with no hooks from being reused for one that has some."""
    from torch import _dynamo

    # An assignment to the setting would hold for this thread alone.
    _dynamo.config._config["skip_nnmodule_hook_guards"].default = False  # type: ignore[attr-defined]
    _dynamo.reset_code_caches()


@_ENDING.or_else(do_nothing)
def after_each_compilation(function: Callable[[Any], None]) -> None:
    """Call a function whenever a compilation ends, also by an error, until `torch.compiler.reset`."""
    handler = torch._dynamo.callback_handler
    if function not in handler.end_callbacks:
        handler.register_end_callback(function)


def running_the_graph(frame: FrameType) -> FrameType:
    """From the frame that calls one node of a graph, find the frame that lasts for the whole graph."""
    while frame.f_back and frame.f_back.f_globals.get("__name__") == "torch.fx.interpreter":
        frame = frame.f_back
    return frame


_tracing_context = _MARKING.bind("torch._guards.TracingContext.try_get", do_nothing)


def traced_marks(name: str = "precisions") -> list[Any]:
    """Return a list that lasts while Dynamo traces the present frame, for the blocks that are open in it."""
    context = _tracing_context()
    return [] if context is None else vars(context).setdefault(f"dotwise_{name}", [])
