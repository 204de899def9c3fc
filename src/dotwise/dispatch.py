"""Find the route for checked tensors and take it. Autograd lies above this."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch
from torch import Tensor

from dotwise import policy
from dotwise.arguments import result_shape
from dotwise.gemm import reference
from dotwise.gemm.plan import FMA, Plan
from dotwise.gemm.problem import Layout, Problem, describe
from dotwise.gemm.route import INTERPRETER, Machine, Route, route_level, route_scheme
from dotwise.schemes import LEVELS, Level, Scheme, level_of, lookup

SMALL = 2**26
"""Under this many multiply-adds PyTorch is done before one of our kernels is launched."""

_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Decision:
    """All that calls with the same shapes, strides, precision and device have in common."""

    route: Route
    problem: Problem
    shape: tuple[int, ...]
    pipelines: dict[tuple[torch.dtype, bool], Callable[..., None]] = field(default_factory=dict, init=False)
    """By the result's type and whether there is a bias."""

    def with_plan(self, plan: Plan) -> "Decision":
        return replace(self, route=Route("triton", "the plan was given", plan.scheme, plan))


def torch_will_do(precision: Level | Scheme | None, device_type: str) -> bool:
    """Whether PyTorch's float32 kernel, as it is set now, meets the precision."""
    if isinstance(precision, Level):
        return policy.torch_setting(device_type) in precision.settings
    return precision is None


def surely_torch(a: Tensor, b: Tensor, precision: Level | Scheme | None) -> bool:
    """A test of a microsecond or two that spares most calls which `decide` would leave to PyTorch."""
    if a.dtype != torch.float32 or a.layout != torch.strided or b.layout != torch.strided:
        return True
    if a.is_cuda:
        return a.numel() * b.numel() <= SMALL * a.shape[-1] and torch_will_do(precision, "cuda")
    return a.is_meta or torch_will_do(precision, a.device.type)


def decide(a: Tensor, b: Tensor, precision: Level | Scheme | None) -> Decision:
    """For dense float32 tensors of two or more dimensions."""
    device = a.device
    opaque = _opaque(a) or _opaque(b)
    interpreted = not a.is_cuda and isinstance(precision, Scheme) and policy.interpreting()
    layouts = (
        (a.shape, a.stride(), not opaque and a.data_ptr() % 16 == 0),
        (b.shape, b.stride(), not opaque and b.data_ptr() % 16 == 0),
    )
    setting = policy.torch_setting("cuda" if a.is_cuda else device.type)
    return _decide(layouts, precision and precision.name, setting, device, opaque, interpreted)


def multiply(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    precision: Level | Scheme | None,
    out_dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """a @ b + bias, for tensors of two or more dimensions. The result is `out` if it could be written there."""
    if surely_torch(a, b, precision):
        return run_torch(a, b, bias, out_dtype)
    decision = decide(a, b, precision)
    route = decision.route
    if route.plan is not None:
        try:
            return run_kernels(a, b, bias, decision, out_dtype, out)
        except torch.OutOfMemoryError:
            if isinstance(precision, Scheme):
                raise
        if not torch_will_do(precision, a.device.type):
            return run_kernels(a, b, bias, decision.with_plan(FMA), out_dtype, out)
    elif route.scheme is not None:
        result = reference.multiply(a, b, route.scheme)
        return (result if bias is None else result + bias).to(out_dtype)
    return run_torch(a, b, bias, out_dtype)


def run_torch(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    # torch.autocast(enabled=False) does the same, in longer than a small matmul takes.
    with torch._C._DisableAutocast():
        result = torch.matmul(a, b) if bias is None else torch.nn.functional.linear(a, b.T, bias)
    return result if result.dtype == out_dtype else result.to(out_dtype)


def run_kernels(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    decision: Decision,
    out_dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    if out_dtype == torch.bfloat16 and policy.interpreting():
        # The interpreter truncates to bfloat16, where a GPU rounds.
        return run_kernels(a, b, bias, decision, torch.float32).to(out_dtype)
    if out is not None and _writable(out, a, b):
        torch.autograd.graph.increment_version(out)
    else:
        out = a.new_empty(decision.shape, dtype=out_dtype)
    with torch.cuda.device(a.get_device()):
        key = (out_dtype, bias is not None)
        if key not in decision.pipelines:
            # Triton is imported only when a kernel is first needed.
            from dotwise.gemm.pipeline import Pipeline

            assert decision.route.plan is not None
            decision.pipelines[key] = Pipeline(decision.problem, decision.route.plan, a.device, *key)
        decision.pipelines[key](a, b, bias if bias is None else bias.resolve_neg().contiguous(), out)
    return out


@lru_cache(maxsize=4096)
def _decide(
    layouts: tuple[tuple, tuple],
    name: str | None,
    setting: str,
    device: torch.device,
    opaque: bool,
    interpreted: bool,
) -> Decision:
    machine = _machine(device, opaque, interpreted)
    a, b = (Layout(*layout) for layout in layouts)
    problem = describe(a, b)
    precision = level_of(setting) if name is None else lookup(name)
    if isinstance(precision, Scheme):
        route = route_scheme(problem, precision, machine)
    else:
        route = route_level(
            problem, precision, machine, setting, name is None or setting in LEVELS[name].settings
        )
    return Decision(route, problem, result_shape(a.shape, b.shape))


def _machine(device: torch.device, opaque: bool, interpreted: bool) -> Machine:
    obstacle: str | None
    if device.type != "cuda" and not interpreted:
        obstacle = f"there are no kernels for {device.type} tensors"
    elif opaque:
        obstacle = "the kernels cannot read a tensor subclass, or a tensor inside torch.func"
    else:
        obstacle = policy.triton_shortfall()
    if obstacle:
        return Machine(str(device), None, obstacle, policy.has_float64(device))
    return Machine(str(device), INTERPRETER if interpreted else policy.describe_gpu(device))


def _opaque(x: Tensor) -> bool:
    return type(x) not in _PLAIN or torch._C._functorch.is_functorch_wrapped_tensor(x)


def _writable(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether a kernel can write straight to `out`. The guard reads the operands after the first stores."""
    if _opaque(out) or not out.is_contiguous() or out.is_neg() or out.data_ptr() % 16:
        return False
    return out.untyped_storage().data_ptr() not in (
        a.untyped_storage().data_ptr(),
        b.untyped_storage().data_ptr(),
    )
