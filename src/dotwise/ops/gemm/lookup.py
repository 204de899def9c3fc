"""Check a call and find its route, once for each combination of shapes, strides, precision and device.

A small product takes PyTorch a few microseconds, so a repeated call costs one lookup and no more.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from dotwise.hardware import Gpu, devices, toolchain
from dotwise.numerics.schemes import SCHEMES, Level, Scheme, level_of, lookup
from dotwise.ops.gemm import arguments, cost
from dotwise.ops.gemm.complex import real_problem
from dotwise.ops.gemm.plan import Plan
from dotwise.ops.gemm.problem import VECTOR, Layout, Problem, describe
from dotwise.ops.gemm.route import Machine, Route, route_level, route_mirrored, route_scheme
from dotwise.runtime import settings

ROUTED = (torch.float32, torch.complex64)
PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Decision:
    precision: Level | Scheme
    route: Route
    shape: tuple[int, ...]
    """Of the result."""
    problem: Problem | None = None
    """None for what is not dense float32 or complex64. A complex product has that of its real form."""
    torch_will_do: bool = True
    """Whether PyTorch's kernel, as it is set, meets the precision."""
    mirrored: "Decision | None" = None
    """What to do instead if B turns out to be A's own transpose, and there is no bias."""
    pipelines: dict[tuple, Callable[..., Tensor]] = field(default_factory=dict, init=False)
    """The compiled launches that `execute` has prepared."""

    def at(self, a_address: int, b_address: int) -> "Decision":
        """For operands that start there, and no bias."""
        return (a_address == b_address and self.mirrored) or self

    def with_plan(self, plan: Plan) -> "Decision":
        return replace(self, route=Route("triton", "the plan was given", plan.scheme, plan), mirrored=None)


class _Traits(NamedTuple):
    """All that a decision may depend on, of one tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    strides: tuple[int, ...] = ()
    misalignment: int = 0


def traits(x: Tensor) -> tuple:
    if x.layout is torch.strided:
        return x.shape, x.dtype, x.device, torch.strided, x.stride(), x.storage_offset() % VECTOR
    return x.shape, x.dtype, x.device, x.layout


def decide(
    a: Tensor, b: Tensor, precision: str | None, layer: bool = False, bias: Tensor | None = None
) -> Decision:
    """For a @ b, or as a `layer` for a @ b.T + bias. Raises if that cannot be computed at the precision."""
    if precision is not None:
        lookup(precision)
    opaque = type(a) not in PLAIN or type(b) not in PLAIN or (bias is not None and type(bias) not in PLAIN)
    if opaque:
        arguments.check_tensor("x" if layer else "a", a)
        arguments.check_tensor("weight" if layer else "b", b)
        arguments.check_tensor("bias", a if bias is None else bias)
    on_gpu = a.is_cuda
    return _decide(
        traits(a),
        traits(b),
        layer,
        bias if bias is None else (bias.shape, bias.dtype, bias.device, torch.strided),
        precision,
        settings.torch_setting("cuda" if on_gpu else a.device.type),
        opaque,
        _imitation() if not on_gpu and precision in SCHEMES else None,
    )


def decide_below_dispatch(a: tuple, b: tuple, precision: str | None, hooked: bool = False) -> Decision:
    """From the `traits` of tensors that have reached a backend's kernel, and so are plain memory."""
    type = a[2].type
    interpreted = _imitation() if type == "cpu" and precision in SCHEMES else None
    return _decide(a, b, False, None, precision, settings.torch_setting(type), False, interpreted, hooked)


def _imitation() -> toolchain.Imitation | None:
    return toolchain.imitation if toolchain.interpreting() else None


@lru_cache(maxsize=8192)
def _decide(
    first: tuple,
    second: tuple,
    layer: bool,
    bias: tuple | None,
    name: str | None,
    setting: str,
    opaque: bool,
    interpreted: toolchain.Imitation | None,
    hooked: bool = False,
) -> Decision:
    a, b = _Traits(*first), _Traits(*second)
    if layer:
        arguments.check_linear(a, b, bias and _Traits(*bias))
        b = b._replace(shape=b.shape[::-1], strides=b.strides[::-1])
    arguments.check_alike("a", a, "b", b)
    shape = arguments.result_shape(a.shape, b.shape)
    precision = level_of(setting) if name is None else lookup(name)

    kind = next((x.layout for x in (a, b) if x.layout is not torch.strided), a.dtype)
    if kind not in ROUTED:
        if isinstance(precision, Scheme):
            raise arguments.not_dense_float32(name, kind)
        return Decision(
            precision,
            Route("torch", f"only dense float32 and complex64 are routed, and this is {kind}"),
            shape,
        )
    if a.device.type == "meta":
        return Decision(precision, Route("torch", "meta tensors hold no data"), shape)

    machine = _machine(a.device, opaque, interpreted)._replace(detour=cost.DROP_IN * hooked)
    if kind is torch.complex64:
        problem = real_problem(a.shape, b.shape)
        machine = machine._replace(detour=machine.detour + cost.complex_time(problem, machine.gpu))
    else:
        problem = describe(*(Layout(x.shape, x.strides, not x.misalignment) for x in (a, b)))
    if isinstance(precision, Scheme):
        return Decision(precision, route_scheme(problem, precision, machine), shape, problem, False)
    will_do = name is None or setting in precision.settings
    decision = Decision(
        precision, route_level(problem, precision, machine, setting, will_do), shape, problem, will_do
    )
    twin = route_mirrored(problem, decision.route, machine) if kind is torch.float32 else None
    return replace(decision, mirrored=replace(decision, route=twin)) if twin else decision


def _machine(device: torch.device, opaque: bool, interpreted: toolchain.Imitation | None) -> Machine:
    obstacle: str | None
    if device.type != "cuda" and not interpreted:
        obstacle = f"there are no kernels for {device.type} tensors"
    elif opaque:
        obstacle = "the kernels cannot read this tensor subclass"
    else:
        obstacle = toolchain.triton_shortfall()
    if obstacle:
        return Machine(str(device), None, obstacle, devices.has_float64(device))
    return Machine(str(device), Gpu(interpreted.target, 1) if interpreted else devices.describe_gpu(device))
