"""`explain`: the route that a call would take, and why."""

from dataclasses import dataclass, field

from torch import Tensor

from dotwise.hardware import devices
from dotwise.numerics.bounds import COMPLEX_FACTOR, U, relative_bound
from dotwise.numerics.schemes import Level
from dotwise.ops.gemm import arguments
from dotwise.ops.gemm.api import follows_autocast
from dotwise.ops.gemm.lookup import decide
from dotwise.ops.gemm.plan import Plan

_ENGINES = {"torch": "PyTorch's kernel", "triton": "Triton kernels", "reference": "PyTorch operations"}
_FAMILIES = {
    "presplit": "both operands split beforehand",
    "streamed": "one operand split in registers",
    "fma": "fused multiply-adds",
}


@dataclass(frozen=True)
class Explanation:
    """Print it, or read its fields."""

    precision: str
    """The level or scheme in force."""
    route: str
    """"torch" for PyTorch's kernel, "triton" for ours, "reference" for the scheme in PyTorch operations."""
    scheme: str | None
    """None on PyTorch's kernel."""
    reason: str
    bound: float | None
    """Each element's error is at most this times |a| @ |b|, underflow aside. None for other dtypes."""
    _call: str = field(repr=False)
    _plan: Plan | None = field(repr=False)

    def __str__(self) -> str:
        lines = {
            "precision": self.precision,
            "route": f"{self.scheme} in {_ENGINES[self.route]}" if self.scheme else _ENGINES[self.route],
            "why": self.reason,
        }
        if plan := self._plan:
            slices = f", K in up to {plan.slices} slices" if plan.slices > 1 else ""
            tile = plan.best_tile
            lines["kernel"] = f"{_kind(plan)}, {tile.rows}x{tile.columns} tiles{slices}"
        if self.bound is not None:
            lines["bound"] = f"{self.bound / U:.0f} * 2^-24 * |a| @ |b| for each element"
        return "\n".join([self._call, *(f"  {name:10} {text}" for name, text in lines.items())])


def explain(a: Tensor, b: Tensor, *, precision: str | None = None) -> Explanation:
    """What `matmul(a, b, precision=precision)` would do. Nothing is computed or compiled."""
    if follows_autocast(a, precision):
        return Explanation("autocast", "torch", None, "no precision was given", None, _call(a, b), None)
    decision = decide(a, b, precision)
    chosen, route, bound = decision.precision, decision.route, None
    if decision.problem is not None:
        unit = devices.describe_gpu(a.device).target.unit if a.is_cuda else None
        scheme = route.scheme or (chosen.promise if isinstance(chosen, Level) else chosen)
        bound = relative_bound(scheme, decision.problem.k, unit) * (COMPLEX_FACTOR if a.is_complex() else 1)
    name = route.scheme.name if route.scheme else None
    plan = (decision.at(a.data_ptr(), b.data_ptr()) if decision.mirrored else decision).route.plan
    return Explanation(chosen.name, route.engine, name, route.reason, bound, _call(a, b), plan)


def _kind(plan: Plan) -> str:
    if plan.mirrored:
        return "one operand split, and one triangle mirrored"
    return "both operands split in registers" if plan.both else _FAMILIES[plan.family]


def _call(a: Tensor, b: Tensor) -> str:
    arguments.check_tensor("b", b)
    return f"{tuple(a.shape)} @ {tuple(b.shape)}, {a.dtype} on {a.device}"
