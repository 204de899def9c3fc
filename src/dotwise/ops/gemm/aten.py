"""One call of `mm`, `addmm`, `bmm`, `baddbmm` or `addbmm`: whether it is ours to take, and taking it.

This runs below autograd, autocast, torch.func and tensor subclasses, so the tensors are plain memory.
Whatever is doubtful goes back to PyTorch, which then raises its own errors.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.gemm.lookup import ROUTED, Decision, decide_below_dispatch, traits
from dotwise.ops.gemm.pipeline import Addition, attempt
from dotwise.ops.gemm.problem import broadcast_batch

RANKS = {"mm": 2, "addmm": 2, "bmm": 3, "baddbmm": 3, "addbmm": 3}
"""Of each operator's factors."""

_FLOAT32 = torch.finfo(torch.float32)
_has_names = getattr(Tensor, "has_names", lambda x: False)


@dataclass(slots=True)
class Call:
    """alpha * a @ b + beta * bias, into `out` if there is one."""

    operator: str
    a: Tensor
    b: Tensor
    bias: Tensor | None
    alpha: Any
    beta: Any
    out: Tensor | None
    in_place: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.a.shape[self.operator == "addbmm" : -1], self.b.shape[-1])

    def obstacle(self) -> str | None:
        """Why this is PyTorch's at any precision, if it is."""
        a, b, bias, rank = self.a, self.b, self.bias, RANKS[self.operator]
        for x in (a, b, bias, self.out):
            if x is not None and (x.dtype is not a.dtype or x.dtype not in ROUTED):
                return f"only float32 and complex64 are routed, and this is {x.dtype}"
            if x is not None and (x.device != a.device or _has_names(x)):
                return "the tensors have names, or are on different devices"
        first, second = a.shape, b.shape
        if len(first) != rank or len(second) != rank or (*first[:-2], first[-1]) != second[:-1]:
            return "the shapes do not fit"
        if bias is not None and (self.in_place or bias.shape != second[-1:]):
            fitted = bias.shape if self.in_place else broadcast_batch(bias.shape, self.shape)
            if fitted != self.shape:
                return "the shapes do not fit"
        if not (_is_ordinary(self.alpha) and (self.beta == 0 or _is_ordinary(self.beta))):
            return "alpha is zero, or a factor is not a normal float32 number"
        return None

    def decide(self, precision: str | None) -> Decision:
        if self.operator != "addbmm":
            return decide_below_dispatch(traits(self.a), traits(self.b), precision, True)
        (count, m, k), n, kind = self.a.shape, self.b.shape[-1], (self.a.dtype, self.a.device, torch.strided)
        return decide_below_dispatch(
            ((m, count * k), *kind, (count * k, 1), 0), ((count * k, n), *kind, (n, 1), 0), precision, True
        )

    def factors(self) -> tuple[Tensor, Tensor]:
        """The sum of `addbmm` is one product, with the batch along K."""
        if self.operator != "addbmm":
            return self.a, self.b
        return self.a.transpose(0, 1).flatten(1).contiguous(), self.b.flatten(0, 1).contiguous()

    def addition(self) -> Addition:
        if self.bias is None or self.beta == 0:
            return Addition(None, float(self.alpha))
        return Addition(self.bias, float(self.alpha), float(self.beta))

    def run(self, decision: Decision) -> Tensor | None:
        """None if it has to go back to PyTorch after all."""
        (a, b), out = self.factors(), self.out
        fits = out is not None and out.shape == decision.shape
        result = attempt(decision, a, b, self.addition(), torch.float32, out if fits else None)
        if result is None or out is None or result is out:
            return result
        # A copy that resizes as PyTorch's own kernels do, with their warning.
        return out.copy_(result) if fits else torch.mul(result, 1, out=out)


def _is_ordinary(factor: Any) -> bool:
    return type(factor) in (int, float) and _FLOAT32.tiny <= abs(factor) <= _FLOAT32.max
