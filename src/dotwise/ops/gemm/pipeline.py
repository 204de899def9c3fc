"""Take the route that was decided, or fall back from it. Autograd lies above this."""

import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dotwise.hardware import toolchain
from dotwise.numerics.schemes import IEEE, Scheme
from dotwise.ops.gemm import reference
from dotwise.ops.gemm.arguments import as_matrices
from dotwise.ops.gemm.complex import as_real
from dotwise.ops.gemm.lookup import PLAIN, Decision, decide_below_dispatch, traits
from dotwise.ops.gemm.plan import FMA, Plan
from dotwise.ops.gemm.problem import Epilogue

_Result = TypeVar("_Result")


class Addition(NamedTuple):
    """For alpha * a @ b + beta * bias. Alpha is not zero, and the bias broadcasts to the result."""

    bias: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0


_NO_ADDITION = Addition()


class _Thread(threading.local):
    wants_torch = False
    """Whether the thread is inside a call of ours, so that the drop-in must leave PyTorch's kernels be."""


this_thread = _Thread()

_exchange_device = torch.cuda._exchange_device
_WITHOUT_BIAS = (Epilogue(), Epilogue(scaled=True))

_unbuildable: set[Plan] = set()
_warned: set[str] = set()


def execute(
    decision: Decision,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """a @ b + bias. With a bias, b is a matrix. The result is `out` if it could be written there directly."""
    result = None
    if decision.route.engine != "torch":
        result = attempt(
            decision, a, b, _NO_ADDITION if bias is None else Addition(bias), out_dtype or torch.float32, out
        )
        if out is not None and result is out:
            torch.autograd.graph.increment_version(out)
    if result is None and torch._C._is_any_autocast_enabled():
        # torch.autocast(enabled=False) does the same, in longer than a small matmul takes.
        with torch._C._DisableAutocast():
            result = past_the_drop_in(_run_torch, a, b, bias, out)
    elif result is None:
        result = past_the_drop_in(_run_torch, a, b, bias, out)
    return result if out_dtype is None else result.to(out_dtype)


def attempt(
    decision: Decision, a: Tensor, b: Tensor, addition: Addition, out_dtype: torch.dtype, out: Tensor | None
) -> Tensor | None:
    """The result by a route of ours. None if a level could not take it, and PyTorch's kernel will do."""
    if a.dtype is torch.complex64:
        return _attempt_complex(decision, a, b, addition)
    scheme, plan = decision.route.scheme, decision.route.plan
    if plan is None:
        assert scheme is not None
        return _run_reference(scheme, decision, a, b, addition)
    if decision.route.copy_b and not b.is_contiguous() and 0 not in b.stride():
        b = b.contiguous()
        decision = decide_below_dispatch(traits(a), traits(b), decision.precision.name)
        return attempt(decision, a, b, addition, out_dtype, out)
    if isinstance(decision.precision, Scheme):
        return _run_kernels(decision, a, b, addition, out_dtype, out)
    if not (_unbuildable and plan in _unbuildable):
        try:
            return _run_kernels(decision, a, b, addition, out_dtype, out)
        except torch.OutOfMemoryError:
            _warn_once("memory", "ran out of GPU memory")
        except _BuildError as error:
            _unbuildable.add(plan)
            _warn_once("build", f"could not compile a kernel ({error})")
    if decision.torch_will_do:
        return None
    if plan == FMA:
        return _run_reference(IEEE, decision, a, b, addition)
    return attempt(decision.with_plan(FMA), a, b, addition, out_dtype, out)


def past_the_drop_in(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call it with PyTorch's own kernels, whatever `enable` was given."""
    before, this_thread.wants_torch = this_thread.wants_torch, True
    try:
        return function(*arguments)
    finally:
        this_thread.wants_torch = before


class _BuildError(RuntimeError):
    """A kernel did not compile or load."""


def _warn_once(kind: str, what: str) -> None:
    if kind not in _warned:
        _warned.add(kind)
        message = f"dotwise {what}, and takes a slower route at the same precision wherever that happens"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _attempt_complex(decision: Decision, a: Tensor, b: Tensor, addition: Addition) -> Tensor | None:
    a, b = as_matrices(a, b)
    try:
        x, y = as_real(a, b)
    except torch.OutOfMemoryError:
        if not decision.torch_will_do:
            raise
        _warn_once("memory", "ran out of GPU memory")
        return None
    product = execute(decide_below_dispatch(traits(x), traits(y), decision.precision.name), x, y)
    product = torch.view_as_complex(product.unflatten(-1, (-1, 2)))
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _finish(product.expand(*batch, -1, -1), decision, addition)


def _run_torch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if bias is not None:
        return torch.nn.functional.linear(a, b.t(), bias)
    if out is not None and out.dtype == a.dtype and a.ndim > 1 and _writable(out, a, b):
        return torch.matmul(a, b, out=out)
    return torch.matmul(a, b)


def _run_reference(scheme: Scheme, decision: Decision, a: Tensor, b: Tensor, addition: Addition) -> Tensor:
    return _finish(reference.multiply(*as_matrices(a, b), scheme), decision, addition)


def _finish(product: Tensor, decision: Decision, addition: Addition) -> Tensor:
    result, (bias, alpha, beta) = product.reshape(decision.shape), addition
    result = result if alpha == 1 else result * alpha
    return (result if bias is None else result.add(bias, alpha=beta)).contiguous()


def _run_kernels(
    decision: Decision, a: Tensor, b: Tensor, addition: Addition, out_dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    if out_dtype is torch.bfloat16 and toolchain.interpreting():
        # The interpreter truncates to bfloat16, where a GPU rounds.
        return _run_kernels(decision, a, b, addition, torch.float32, None).to(out_dtype)
    bias, alpha, beta = addition
    if out is not None and not _writable(out, a, b):
        out = None
    scaled, device, a_start, b_start = alpha != 1 or beta != 1, a.get_device(), a.data_ptr(), b.data_ptr()
    if bias is None:
        epilogue = _WITHOUT_BIAS[scaled]
        decision = decision.at(a_start, b_start)
    else:
        bias, epilogue = _describe(
            decision, bias.clone() if out is not None and _share_memory(out, bias) else bias, scaled
        )
    key = (out_dtype, epilogue, (a_start % 16 == 0, b_start % 16 == 0))
    # This is `torch.cuda.device`, without the microseconds that its object takes.
    before = _exchange_device(device)
    try:
        return (decision.pipelines.get(key) or _build(decision, device, key))(a, b, out, bias, alpha, beta)
    finally:
        if before != device:
            torch.cuda._maybe_exchange_device(before)


def _describe(decision: Decision, bias: Tensor, scaled: bool) -> tuple[Tensor, Epilogue]:
    """The bias as the kernels read it: a copy only if its strides do not fold as the operands' do."""
    bias, problem = bias.resolve_neg(), decision.problem
    assert problem is not None
    if bias.shape == (problem.b.rows,):
        return bias, Epilogue((0, 0, bias.stride(0)), False, scaled)
    sizes = (problem.matrices, problem.a.rows, problem.b.rows)
    bias = bias.expand(decision.shape).reshape(sizes)
    strides = tuple(stride * (size > 1) for size, stride in zip(sizes, bias.stride(), strict=True))
    return bias, Epilogue(strides, bias.data_ptr() % 16 == 0, scaled)


def _build(decision: Decision, device: int, key: tuple) -> Callable[..., Tensor]:
    assert decision.problem is not None
    assert decision.route.plan is not None
    try:
        # Triton is imported only when a kernel is first needed.
        from dotwise.runtime.pipeline import Pipeline

        decision.pipelines[key] = Pipeline(
            decision.problem, decision.route.plan, decision.shape, device, *key
        )
    except Exception as error:
        # Triton's errors, ptxas's and those of a missing C compiler have no class in common.
        cause = str(error).strip().splitlines() or [""]
        raise _BuildError(f"{type(error).__name__}: {cause[-1]}") from error
    return decision.pipelines[key]


def _writable(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether a kernel can write straight to `out`. The guard reads its inputs after the first stores."""
    if any(type(x) not in PLAIN or x.layout is not torch.strided for x in (out, a, b)):
        return False
    if not out.is_contiguous() or out.is_neg() or out.data_ptr() % 16:
        return False
    return not (_share_memory(out, a) or _share_memory(out, b))


def _share_memory(x: Tensor, y: Tensor) -> bool:
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
