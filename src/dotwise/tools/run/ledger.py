"""Counts a program's products by shape and route, and what lies out of the drop-in's reach."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.ops.gemm.aten import Call
from dotwise.ops.gemm.lookup import Decision
from dotwise.override import hooks
from dotwise.tools.run.check import Errors, Sample

OUT_OF_REACH = "out of reach"
PYTORCH = "PyTorch"


class Kind(NamedTuple):
    """A row of the report."""

    shape: str
    route: str
    """A scheme, PYTORCH or OUT_OF_REACH."""
    why: str


@dataclass
class Tally:
    calls: int = 0
    flops: float = 0
    samples: list[Errors] = field(default_factory=list)


class Ledger:
    """A watcher for the drop-in's hooks."""

    def __init__(self, check: bool) -> None:
        self.check, self.rows, self._lock = check, dict[Kind, Tally](), threading.Lock()
        self._library = torch.library.Library("aten", "IMPL")
        for key in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
            for name, measure in _BEYOND.items():
                if name.endswith(("_cpu", "_cpu_backward")) == (key == "CPU") or "convolution" in name:
                    hooks.replace(self._library, name, key, partial(self._counter, measure))

    def left(self, call: Call, reason: str) -> None:
        shape, flops = _sizes(call)
        self._add(Kind(shape, PYTORCH, reason), flops)

    def routed(
        self, call: Call, decision: Decision, ours: hooks.Kernel, theirs: hooks.Kernel
    ) -> Tensor | None:
        assert decision.route.scheme is not None
        shape, flops = _sizes(call)
        kind = Kind(shape, decision.route.scheme.name, decision.route.reason)
        sample = Sample(call, decision, theirs()) if self._samples(call, kind) else None
        result = ours()
        if result is None:
            self.left(call, "the kernels ran out of memory or did not compile")
        else:
            tally = self._add(kind, flops)
            if sample is not None:
                tally.samples.append(sample.errors(result))
        return result

    def _samples(self, call: Call, kind: Kind) -> bool:
        """The first call of each shape, and ever more rarely later ones, whose data may have changed."""
        if not self.check or (call.a.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        number = self.rows[kind].calls + 1 if kind in self.rows else 1
        return number.bit_count() == 1

    def _add(self, kind: Kind, flops: float) -> Tally:
        with self._lock:
            tally = self.rows.setdefault(kind, Tally())
            tally.calls += 1
            tally.flops += flops
        return tally

    def _counter(
        self, measure: Callable[..., tuple[Kind, float]], original: hooks.Kernel, keys: Any
    ) -> hooks.Kernel:
        def hook(*arguments: Any, **options: Any) -> Any:
            result = original(keys, *arguments, **options)
            self._add(*measure(result, *arguments))
            return result

        return hook


def _sizes(call: Call) -> tuple[str, int]:
    sizes = (*call.a.shape[:-1], *call.b.shape[-1:], *call.a.shape[-1:])
    return _name(sizes), 2 * prod(sizes)


def _name(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _convolution(result: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Kind, float]:
    transposed = rest[4]
    kind = Kind(f"{_name(x.shape)} by {_name(weight.shape)}", OUT_OF_REACH, "convolution")
    return kind, 2 * (x if transposed else result).numel() * prod(weight.shape[1:])


def _convolution_backward(_: Any, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Kind, float]:
    kind, flops = _convolution(grad, x, weight, *rest)
    return kind, flops * sum(rest[-1][:2])


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Kind, float]:
    """Its two products in full, whatever a mask leaves out."""
    kind = Kind(f"{_name(query.shape)} by {key.shape[-2]} keys", OUT_OF_REACH, "fused attention")
    return kind, 2 * prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _attention_backward(_: Any, grad: Tensor, *arguments: Any) -> tuple[Kind, float]:
    """Four products, and one of the forward pass again."""
    kind, flops = _attention(_, *arguments)
    return kind, 2.5 * flops


_ATTENTIONS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_BEYOND: dict[str, Callable[..., tuple[Kind, float]]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTIONS},
    **{f"_scaled_dot_product_{name}_backward": _attention_backward for name in _ATTENTIONS},
}
