"""Holds a result against float64. The report, the benchmark and the kernels' self-check all use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Relative = float | tuple[float, ...]
"""A bound: one factor for a judge's `size`, or one for each of its `parts`."""


class Errors(NamedTuple):
    """Both are Inf for a result that has Inf or NaN where float32 can hold the right value."""

    normwise: float
    share: float
    """The worst element's error, as a share of what it is allowed."""


class Judging(Protocol):
    """A `Judge`, or one that judges a result by its residual."""

    def errors(self, result: Any, relative: Relative) -> Errors | None: ...


@dataclass(frozen=True)
class Judge:
    """The exact values of some elements of a result. Its tensors are float64, or complex128."""

    exact: Tensor
    size: Tensor
    """What each element's relative bound multiplies, such as |a| @ |b|."""
    slack: Tensor
    """What each may err by beyond that, as for underflow or for adding a bias."""
    comparable: Tensor
    """False where a float32 computation may overflow, or meets Inf or NaN."""
    pick: Callable[[Any], Tensor]
    """Takes these elements from a whole result."""
    parts: tuple[Tensor, ...] = ()
    """In place of `size`, for a bound that is a sum."""

    def allowed(self, relative: Relative) -> Tensor:
        if not isinstance(relative, tuple):
            return relative * self.size + self.slack
        return sum((each * part for each, part in zip(relative, self.parts, strict=True)), self.slack)

    def errors(self, result: Any, relative: Relative) -> Errors | None:
        """None if no element can be compared. A 16-bit result is allowed one rounding more."""
        actual, allowed = self.pick(result), self.allowed(relative)
        kept = self.comparable & (self.exact.abs() + allowed <= torch.finfo(actual.dtype).max)
        if not kept.any():
            return None
        actual, exact = actual[kept], self.exact[kept]
        error = distance(actual, exact)
        shares = torch.where(error == 0, 0, error / (allowed[kept] + rounding_of(actual)))
        return Errors(normwise([actual], [exact]), shares.max().item())

    def cancellation(self) -> float:
        """Return how many times larger the terms' magnitudes are than the exact result, in norm."""
        terms = (self.size + self.slack / torch.finfo(torch.float32).eps)[self.comparable].norm()
        return (terms / self.exact[self.comparable].norm().clamp(min=torch.finfo(terms.dtype).tiny)).item()


def widened(x: Tensor) -> Tensor:
    """In float64, or complex128."""
    return x.to(torch.promote_types(x.dtype, torch.float64))


def same_values(x: Tensor, y: Tensor) -> Tensor:
    """Any NaN is the same as any other."""
    return (x == y) | (x.isnan() & y.isnan())


def distance(actual: Tensor, exact: Tensor) -> Tensor:
    """Each element's error. Inf and NaN err by nothing where both have them, and otherwise by Inf."""
    return torch.where(same_values(actual, exact), 0, (actual - exact).abs().nan_to_num(torch.inf, torch.inf))


def normwise(actual: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """‖actual - exact‖ / ‖exact‖, over all of these tensors together."""
    error = torch.stack([distance(x, y).norm() for x, y in zip(actual, exact, strict=True)]).norm()
    size = torch.stack([y.norm() for y in exact]).norm()
    return (error / size.clamp(min=torch.finfo(size.dtype).tiny)).item()


def rounding_of(actual: Tensor) -> Tensor:
    """What rounding a float32 result to this one's type may have added to each element's error."""
    if actual.dtype.itemsize >= 4:
        return actual.new_zeros(actual.shape, dtype=torch.float64)
    type = torch.finfo(actual.dtype)
    return type.eps / 2 * actual.double().abs().nan_to_num(0, 0).clamp(min=type.smallest_normal)
