"""Kernels in Python that stand in for PyTorch's, and hand back what they do not take."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dotwise import policy
from dotwise.decision import Decision
from dotwise.execution import this_thread
from dotwise.gemm.route import MIN_FLOPS
from dotwise.override.calls import RANKS, Call
from dotwise.schemes import LEVELS

Kernel = Callable[..., Any]

ON_CPU = "the tensors are on the CPU"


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
    takes_small: bool = False
    """Whether a product too small to be worth routing must be looked at, whatever PyTorch is set to."""
    torch_settings: tuple[str, ...] = ()
    """Those of PyTorch's settings that meet a level that was named."""

    def update(self, precision: str | None, watcher: Watcher | None) -> None:
        self.torch_settings = LEVELS[precision].settings if precision in LEVELS else ()
        self.takes_small = watcher is not None or (precision is not None and precision not in LEVELS)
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
        device_type = self.device_type

        def hook(*tensors: Tensor, **options: Any) -> Tensor:
            # Small products are most calls, and pay for every step here.
            b = tensors[-1]
            if (
                settings.takes_small
                or (b.ndim and 2 * tensors[-2].numel() * b.shape[-1] >= MIN_FLOPS)
                or (
                    settings.torch_settings
                    and policy.torch_setting(device_type) not in settings.torch_settings
                )
            ):
                result = None if this_thread.wants_torch else self.consider(keys, tensors, options)
                if result is not None:
                    return result
            return original(keys, *tensors, **options)

        return hook

    def consider(self, keys: Any, tensors: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor | None:
        this_thread.wants_torch = True
        try:
            with torch._C.DisableTorchFunction():
                return self.take(keys, tensors, options)
        finally:
            this_thread.wants_torch = False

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
