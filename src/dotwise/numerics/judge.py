"""The comparison of a result with float64, for the report, the benchmark and the kernels' self-check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Relative = float | tuple[float, ...]
"""A bound: one factor for a judge's `size`, or one for each of its `parts`."""


class Errors(NamedTuple):
    """A result's errors, which are Inf if it has Inf or NaN where float32 can hold the right value."""

    normwise: float
    share: float
    """The worst element's error, as a share of what it is allowed."""


class Judging(Protocol):
    """The interface of `Judge`, and of the judges that measure a result by its residual."""

    def errors(self, result: Any, relative: Relative) -> Errors | None: ...


@dataclass(frozen=True)
class Judge:
    """The exact values of some elements of a result. Its tensors are float64, or complex128."""

    exact: Tensor
    size: Tensor
    """The magnitude that each element's relative bound multiplies, such as |a| @ |b|."""
    slack: Tensor
    """The further error that each element may have, as for underflow or for adding a bias."""
    comparable: Tensor
    """A mask that is False where a float32 computation may overflow, or meets Inf or NaN."""
    pick: Callable[[Any], Tensor]
    """A function that takes the judged elements from a whole result."""
    parts: tuple[Tensor, ...] = ()
    """The magnitudes that stand in place of `size`, for a bound that is a sum of several terms."""

    def allowed(self, relative: Relative) -> Tensor:
        """Return the greatest error that each element may have under that bound."""
        if not isinstance(relative, tuple):
            return relative * self.size + self.slack
        return sum((each * part for each, part in zip(relative, self.parts, strict=True)), self.slack)

    def errors(self, result: Any, relative: Relative) -> Errors | None:
        """Return a result's errors, or None if no element can be compared.

        A 16-bit result is allowed one rounding more.
        """
        actual, allowed = self.pick(result), self.allowed(relative)
        kept = self.comparable & (self.exact.abs() + allowed <= torch.finfo(actual.dtype).max)
        if not kept.any():
            return None
        actual, exact = actual[kept], self.exact[kept]
        error = element_errors(actual, exact)
        shares = torch.where(error == 0, 0, error / (allowed[kept] + rounding_of(actual)))
        return Errors(normwise([actual], [exact]), shares.max().item())

    def cancellation(self) -> float:
        """Return how many times larger the terms' magnitudes are than the exact result, in norm."""
        terms = (self.size + self.slack / torch.finfo(torch.float32).eps)[self.comparable].norm()
        return (terms / self.exact[self.comparable].norm().clamp(min=torch.finfo(terms.dtype).tiny)).item()


def as_float64(x: Tensor) -> Tensor:
    """Return the tensor in float64, or in complex128."""
    return x.to(torch.promote_types(x.dtype, torch.float64))


def same_values(x: Tensor, y: Tensor) -> Tensor:
    """Return where two tensors are equal, with any NaN equal to any other."""
    return (x == y) | (x.isnan() & y.isnan())


def element_errors(actual: Tensor, exact: Tensor) -> Tensor:
    """Return each element's error.

    Inf and NaN err by 0 where both tensors have them, and otherwise by Inf.
    """
    return torch.where(same_values(actual, exact), 0, (actual - exact).abs().nan_to_num(torch.inf, torch.inf))


def normwise(actual: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Return ‖actual - exact‖ / ‖exact‖, over all of these tensors together."""
    error = torch.stack([element_errors(x, y).norm() for x, y in zip(actual, exact, strict=True)]).norm()
    size = torch.stack([y.norm() for y in exact]).norm()
    return (error / size.clamp(min=torch.finfo(size.dtype).tiny)).item()


def rounding_of(actual: Tensor) -> Tensor:
    """Return what rounding a float32 result to this tensor's dtype may have added to each element's error."""
    if actual.dtype.itemsize >= 4:
        return actual.new_zeros(actual.shape, dtype=torch.float64)
    type = torch.finfo(actual.dtype)
    return type.eps / 2 * actual.double().abs().nan_to_num(0, 0).clamp(min=type.smallest_normal)
