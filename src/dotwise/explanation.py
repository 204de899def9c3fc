"""`explain`: the route that a call would take, and why."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dotwise import arguments, dispatch, policy
from dotwise.bounds import U, relative_bound
from dotwise.gemm.plan import Plan
from dotwise.ops import as_matrices, follows_autocast
from dotwise.schemes import Level, level_of, lookup

_ENGINES = {"torch": "PyTorch's kernel", "triton": "Triton kernels", "reference": "PyTorch operations"}
_FAMILIES = {
    "presplit": "both operands split beforehand",
    "streamed": "the larger operand split in registers",
    "streamed-both": "both operands split in registers",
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
    """Each element's error is at most this times |a| @ |b|, underflow aside. None unless it is float32's."""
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
            lines["kernel"] = f"{_FAMILIES[plan.family]}, {plan.tile.rows}x{plan.tile.columns} tiles{slices}"
        if self.bound is not None:
            lines["bound"] = f"{self.bound / U:.0f} * 2^-24 * |a| @ |b| for each element"
        return "\n".join([self._call, *(f"  {name:10} {text}" for name, text in lines.items())])


def explain(a: Tensor, b: Tensor, *, precision: str | None = None) -> Explanation:
    """What `matmul(a, b, precision=precision)` would do. Nothing is computed or compiled."""
    chosen = None if precision is None else lookup(precision)
    arguments.check_tensor("a", a)
    arguments.check_tensor("b", b)
    arguments.check_shapes(a.shape, b.shape)
    in_force = chosen or level_of(policy.torch_setting(a.device.type))
    call = f"{tuple(a.shape)} @ {tuple(b.shape)}, {a.dtype} on {a.device}"
    if follows_autocast(a, chosen):
        return Explanation(
            in_force.name, "torch", None, "autocast is on and no precision was given", None, call, None
        )
    arguments.check_alike("a", a, "b", b)
    arguments.check_scheme_input(chosen, a, b)
    if a.dtype != torch.float32 or a.is_meta or a.layout != torch.strided or b.layout != torch.strided:
        return Explanation(
            in_force.name, "torch", None, "only dense float32 data is routed", None, call, None
        )

    route = dispatch.decide(*as_matrices(a, b), chosen).route
    unit = policy.describe_gpu(a.device).target.unit if a.is_cuda else None
    scheme = route.scheme or (in_force.promise if isinstance(in_force, Level) else in_force)
    bound = relative_bound(scheme, a.shape[-1], unit)
    name = route.scheme.name if route.scheme else None
    return Explanation(in_force.name, route.engine, name, route.reason, bound, call, route.plan)
