"""Kernels in Python that stand in for PyTorch's, and hand back what they do not take."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dotwise.numerics.schemes import LEVELS
from dotwise.ops.gemm.aten import RANKS, Call
from dotwise.ops.gemm.lookup import Decision
from dotwise.ops.gemm.pipeline import past_the_drop_in, this_thread
from dotwise.ops.gemm.route import MIN_FLOPS, MIN_K
from dotwise.runtime.settings import torch_setting

Kernel = Callable[..., Any]

ON_CPU = "the tensors are on the CPU"

_LEAST_SIZES = MIN_FLOPS // 2 * MIN_K
"""A level routes no factors whose sizes multiply to less, since that is at least K / 2 times their FLOPs."""


class Watcher(Protocol):
    def left(self, call: Call, reason: str) -> None:
        """The call goes to PyTorch."""

    def routed(self, call: Call, decision: Decision, ours: Kernel, theirs: Kernel) -> Tensor | None:
        """Must call `ours()` and return what it does. `theirs()` would make PyTorch's result."""


@dataclass
class Settings:
    """What the hooks read at every call."""

    precision: str | None = None
    watcher: Watcher | None = None
    least: int = 0
    """A call whose factors' sizes multiply to less goes straight back."""
    sufficient: tuple[str, ...] = ()
    """For a level that was named, the settings of PyTorch's under which a small call may go back too."""

    def update(self, precision: str | None, watcher: Watcher | None) -> None:
        self.least = _LEAST_SIZES if precision is None and watcher is None else 0
        self.sufficient = LEVELS[precision].settings if precision in LEVELS and watcher is None else ()
        self.precision, self.watcher = precision, watcher


settings = Settings()


def replace(
    library: torch.library.Library, name: str, key: str, make: Callable[[Kernel, Any], Kernel]
) -> None:
    """Put `make(original, keys)` in place of an operator's kernel. The original takes `keys` first."""
    original = torch.library.get_kernel(f"aten::{name}", key).call_boxed
    hook = make(original, torch.DispatchKeySet(getattr(torch.DispatchKey, key)))
    # Around a graph break, torch.compile would trace any Python function that it meets, and so this one.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(hook.__code__, skip)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, hook, key, allow_override=True)


def install(library: torch.library.Library, key: str) -> None:
    for operator in RANKS:
        plain = torch.library.get_kernel(f"aten::{operator}", key).call_boxed
        for form in ("", ".out", "_") if "add" in operator else ("", ".out"):
            replace(library, operator + form, key, _Maker(operator, form == "_", key.lower(), plain))


@dataclass(frozen=True)
class _Maker:
    operator: str
    in_place: bool
    device_type: str
    plain: Kernel
    """PyTorch's kernel for the form that makes a new tensor."""

    def __call__(self, original: Kernel, keys: Any) -> Kernel:
        # Small products are most calls, and pay for every step here, even for packing their arguments.
        def of_two(a: Tensor, b: Tensor, **options: Any) -> Tensor:
            result = self.consider(keys, (a, b), options) if a.numel() * b.numel() >= settings.least else None
            return original(keys, a, b, **options) if result is None else result

        def of_three(c: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
            result = (
                self.consider(keys, (c, a, b), options) if a.numel() * b.numel() >= settings.least else None
            )
            return original(keys, c, a, b, **options) if result is None else result

        return of_three if "add" in self.operator else of_two

    def consider(self, keys: Any, tensors: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor | None:
        small = tensors[-2].numel() * tensors[-1].numel() < _LEAST_SIZES
        if this_thread.wants_torch or (small and torch_setting(self.device_type) in settings.sufficient):
            return None
        with torch._C.DisableTorchFunction():
            return past_the_drop_in(self.take, keys, tensors, options)

    def take(self, keys: Any, tensors: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor | None:
        precision, watcher = settings.precision, settings.watcher
        bias = tensors[0] if len(tensors) == 3 else None
        out = bias if self.in_place else options.get("out")
        alpha, beta = options.get("alpha", 1), options.get("beta", 1)
        call = Call(self.operator, tensors[-2], tensors[-1], bias, alpha, beta, out, self.in_place)

        reason = call.obstacle()
        if reason is None and self.device_type == "cpu" and (precision is None or precision in LEVELS):
            reason = ON_CPU
        if reason is None:
            decision = call.decide(precision)
            if decision.route.engine != "torch":
                if watcher is None:
                    return call.run(decision)
                factors = {name: value for name, value in options.items() if name != "out"}
                return watcher.routed(
                    call,
                    decision,
                    lambda: call.run(decision),
                    lambda: self.plain(keys, *tensors, **factors),
                )
            reason = decision.route.reason
        # PyTorch's `addbmm` is a loop of `addmm_`, which are seen in their turn.
        if watcher is not None and self.operator != "addbmm":
            watcher.left(call, reason)
        return None
