"""Tell whether a dispatch mode, a transform or a tracer is at work, and must see each operator.

Where PyTorch lacks a private name, its `Feature` warns of the loss, and the given stand-in is used.
`PRIVATE_FAST_PATHS` is the feature of the private names that only stand in for a slower public function.
"""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dotwise.runtime.compat.feature import PRIVATE_FAST_PATHS, Feature, do_nothing

_WATCHING = Feature("every call takes the slower way that tracers and transforms need")
_RECORDING = Feature("a precision that is set inside a compiled function does not reach its graph")
_TRACED = Feature("a traced call is not recognised by its tensors")
_REFUSING = Feature("symbolic_trace drops a precision that is set inside the model, and says nothing")
_COUNTING = Feature("FlopCounterMode does not count the calls that dotwise takes")


class _NoMode:
    """A stand-in for PyTorch's dispatch modes, which sees nothing."""

    def __enter__(self) -> None:
        _RECORDING.is_whole()

    def __exit__(self, *_: object) -> None:
        pass


DispatchMode: Any = _RECORDING.bind("torch.utils._python_dispatch.TorchDispatchMode", _NoMode)
HigherOrderOperator: Any = _RECORDING.bind("torch._ops.HigherOrderOperator", _NoMode)

TRACING_SUBCLASSES: tuple[type, ...] = (
    _TRACED.bind("torch._subclasses.fake_tensor.FakeTensor", _NoMode),
    _TRACED.bind("torch._subclasses.functional_tensor.FunctionalTensor", _NoMode),
)
"""The subclasses that stand for tensors while a graph is traced."""

count_dispatch_modes = _WATCHING.bind("torch._C._len_torch_dispatch_stack", lambda: 1)
transforms_are_active = _WATCHING.bind("torch._C._are_functorch_transforms_active", lambda: True)
jit_is_tracing = PRIVATE_FAST_PATHS.bind("torch._C._is_tracing", lambda: torch.jit.is_tracing())

_mode_of = _RECORDING.bind("torch._C._get_dispatch_mode", do_nothing)
_PROXY = _RECORDING.bind("torch._C._TorchDispatchModeKey.PROXY", None)
_FAKE = _RECORDING.bind("torch._C._TorchDispatchModeKey.FAKE", None)
_HAS_LEVELS = _WATCHING.bind("torch.autograd.forward_ad._current_level", None) is not None


def forward_mode_is_on() -> bool:
    return forward_ad._current_level >= 0 if _HAS_LEVELS else not _WATCHING.is_whole()


def recording_graph() -> bool:
    """Return whether operators are being written into a graph below autograd, as by AOTAutograd."""
    return _RECORDING.is_whole() and _mode_of(_PROXY) is not None


def computing_shapes() -> bool:
    """Return whether tensors are fake, as they are in every pass of a compiler."""
    return _FAKE is not None and _mode_of(_FAKE) is not None


def is_watched() -> bool:
    """Return whether a mode, a transform or a tracer would have to see each operator."""
    return bool(
        count_dispatch_modes()
        or transforms_are_active()
        or forward_mode_is_on()
        or jit_is_tracing()
        # Fake tensors that are implemented in C++ have the plain class, and their mode is on no stack.
        or computing_shapes()
    )


@_RECORDING.or_else(torch.compiler.is_compiling)
def is_compiling() -> bool:
    """Return whether any pass of torch.compile or torch.export is running in this thread."""
    _TRACED.is_whole()
    return torch._guards.TracingContext.try_get() is not None


def is_exporting() -> bool:
    """Return whether torch.export is tracing in this thread. PyTorch's own flag is shared by all threads."""
    return torch.compiler.is_exporting() and (computing_shapes() or is_compiling())


@_REFUSING.or_else(lambda: False)
def fx_is_tracing() -> bool:
    """Return whether `symbolic_trace` is at work in this thread. All threads may share PyTorch's flag."""
    tracing = torch.fx._symbolic_trace
    if not tracing.is_fx_symbolic_tracing() or recording_graph():
        return False
    return any(frame.f_globals is vars(tracing) for frame, _ in walk_stack(sys._getframe()))


@_COUNTING.or_else(list)
def dispatch_modes() -> list[Any]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def wraps_tensors(kind: type[Tensor]) -> bool:
    """Return whether that subclass carries out operators itself, as DTensor does, and is not traced."""
    return kind not in TRACING_SUBCLASSES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def can_flatten(x: Tensor) -> bool:
    """Return whether `reshape` can merge a tensor's dimensions. An older DTensor refuses sharded ones."""
    return not wraps_tensors(type(x)) or torch.__version__ >= "2.13"


def surely(condition: Any) -> bool:
    """Return whether a condition holds for every value of its symbolic sizes. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


@_RECORDING.or_else(int)
def example_size(size: Any) -> int:
    """Return the value that a size has in the call that is being traced. Asking adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 0


def count_flops_by(operator: Any, formula: Callable[..., int]) -> None:
    """Give a formula to each active `FlopCounterMode`, which copied PyTorch's formulas when it was made."""
    if counters := sys.modules.get("torch.utils.flop_counter"):
        for mode in dispatch_modes():
            if isinstance(counter := getattr(mode, "counter", mode), counters.FlopCounterMode):
                counter.flop_registry.setdefault(operator.overloadpacket, formula)
