"""The exact product, and how far from it any correct kernel can be, on any input.

A scheme cuts each operand into `pieces`, and its `corrections` are the products with a low piece. U is
float32's unit roundoff, 2^-24.

A format is `narrow` if its range is smaller than float32's.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dotwise.emulate.operands import Operands
from dotwise.numerics.bounds import U, dot_bound, relative_bound, underflow_bound, units_for
from dotwise.numerics.schemes import FP32, IEEE, Level, Scheme

TINY = 2.0**-100
"""The size under which a later piece of a float32 value may be subnormal."""


@dataclass(frozen=True)
class Reference:
    """A product's exact values and bounds.

    Every tensor is in float64, and has the shape of the result's matrices.
    """

    operands: Operands
    precision: Level | Scheme

    @cached_property
    def scheme(self) -> Scheme:
        """Return the scheme whose bound applies. Operands of 16 bits are their own only piece."""
        if (format := self.operands.format) != FP32:
            return Scheme(format.name, format, ("even",))
        return self.precision.promised_scheme

    @property
    def scaled(self) -> bool:
        """Whether only `dotwise.matmul` has the scheme, so that its scales and its guard take part."""
        return self.operands.format == FP32 and self.scheme.format.narrow

    @cached_property
    def exact(self) -> Tensor:
        a, b, c, *_ = self.operands
        return a.double() @ b.double() + (0 if c is None else c.double())

    @cached_property
    def norm(self) -> Tensor:
        """Return the root of the sum of the products' squares."""
        return (_size(self.operands.a).square() @ _size(self.operands.b).square()).sqrt()

    @cached_property
    def relative(self) -> float:
        """Return the factor on |a| @ |b| + |c|."""
        scheme, k = self.scheme, self.operands.k
        if k == 0:
            return 0.0
        if self.operands.format != FP32:
            return max(dot_bound(scheme, k, unit, exact_operands=True) for unit in units_for(scheme.format))
        own = relative_bound(scheme, k)
        if self.operands.c is not None:
            own += U * (1 + own)
        return own if self.scaled or scheme is IEEE else max(own, dot_bound(scheme, k))

    @cached_property
    def bound(self) -> Tensor:
        """Return each element's bound, which holds where its exact and its computed value are both finite."""
        return (
            self.relative * self._products + self.underflow + (U if self.scaled else self.relative) * self._c
        )

    @cached_property
    def underflow(self) -> Tensor:
        """Return what is lost at the bottom of the range, where some tensor cores flush subnormals."""
        scheme, terms = self.scheme, self.operands.k + (self.operands.c is not None)
        if self.scaled or scheme is IEEE:
            return self.exact.new_tensor(underflow_bound(terms)).expand_as(self.exact)
        return 2 * self._flushed + 2 * terms * scheme.products * 2.0**FP32.min_exponent

    @cached_property
    def unbounded(self) -> Tensor:
        """Return where a correct kernel may give Inf or NaN, whatever the exact value."""
        if self.scaled:
            if self.operands.c is None:
                return torch.zeros_like(self.exact, dtype=torch.bool)
            # The product is rounded to float32 before c joins it.
            product = self.operands.a.double() @ self.operands.b.double()
            return product.isfinite() & (product.abs() + self.bound > FP32.largest)
        found = (self._products + self._c) * (1 + self.relative) > FP32.largest
        if self.scheme.corrections:
            # Triton's own splitting rounds the largest floats to Inf.
            limit = self.scheme.format.largest
            found |= self._either(_size(self.operands.a) > limit, _size(self.operands.b) > limit)
        if self.scheme.pieces:
            # Inf times a value that was cut or flushed to zero is NaN.
            found |= self.exact.isinf() & self._either(*(each > 0 for each in self._losses))
        return found

    @cached_property
    def _products(self) -> Tensor:
        return _size(self.operands.a) @ _size(self.operands.b)

    @property
    def _c(self) -> Tensor | float:
        return 0.0 if self.operands.c is None else _size(self.operands.c)

    @cached_property
    def _losses(self) -> tuple[Tensor, ...]:
        """Return what each value of a and of b loses if its subnormal pieces are flushed."""
        least = 2.0**self.scheme.format.min_exponent
        limit = TINY if self.scheme.corrections else least
        return tuple(x.clamp(max=least) * (x < limit) for x in map(_size, self.operands[:2]))

    @property
    def _flushed(self) -> Tensor:
        x, y = self._losses
        if not (x.any() or y.any()):
            return torch.zeros_like(self.exact)
        return x @ _size(self.operands.b) + _size(self.operands.a) @ y

    @staticmethod
    def _either(in_a: Tensor, in_b: Tensor) -> Tensor:
        return in_a.any(-1, keepdim=True) | in_b.any(-2, keepdim=True)


def _size(x: Tensor) -> Tensor:
    """Return magnitudes in float64. Inf and NaN count as zero, since they have no error to bound."""
    return x.double().abs().nan_to_num(0, 0)
