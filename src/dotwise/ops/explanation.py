"""What `explain` returns: the route that a call would take, and why.

`U` is float32's unit roundoff.
"""

from dataclasses import dataclass, field

from dotwise.hardware import Gpu
from dotwise.numerics.bounds import U
from dotwise.ops.base import Call

_ENGINES = {"torch": "PyTorch's kernel", "triton": "Triton kernels", "reference": "PyTorch operations"}


@dataclass(frozen=True)
class Explanation:
    """The route of a call and the reason for it. Print it, or read its fields."""

    precision: str
    """The level or scheme in force."""
    route: str
    """The engine: "torch" for PyTorch's kernel, "triton" for ours, or "reference" for PyTorch operations."""
    scheme: str | None
    """The scheme that runs, or None on PyTorch's kernel."""
    reason: str
    bound: float | None
    """Each element's error is at most this times |a| @ |b|, underflow aside. It is None for other dtypes."""
    _call: str = field(repr=False)
    _plan: object = field(default=None, repr=False)
    _sizes: str = field(default="", repr=False)

    def __str__(self) -> str:
        lines = {
            "precision": self.precision,
            "route": f"{self.scheme} in {_ENGINES[self.route]}" if self.scheme else _ENGINES[self.route],
            "why": self.reason,
        }
        if self._plan is not None:
            lines["kernel"] = str(self._plan)
        if self.bound is not None:
            lines["bound"] = f"{self.bound / U:.0f} * 2^-24 * {self._sizes} for each element"
        return "\n".join([self._call, *(f"  {name:10} {text}" for name, text in lines.items())])


def explain_call(call: Call, precision: str | None, card: Gpu | None = None) -> Explanation:
    """Explain a call on its own device, or on that card. Nothing is computed or compiled."""
    # A dtype that is never routed has the same route everywhere.
    route = (card and call.route_on(precision, card)) or call.route(precision)
    scheme = route.scheme.name if route.scheme else None
    bound = call.bound(route)
    # Of a bound in parts, the largest holds for their sum.
    largest = max(bound) if isinstance(bound, tuple) else bound
    facts = (route.precision.name, route.engine, scheme, route.reason, largest)
    heading = f"{call}, as if on {card.target.name}" if card else str(call)
    return Explanation(*facts, heading, route.plan, call.bound_relative_to)
