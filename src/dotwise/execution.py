"""Take the route that was decided. Autograd lies above this."""

import torch
from torch import Tensor

from dotwise import toolchain
from dotwise.decision import PLAIN, Decision
from dotwise.gemm import reference
from dotwise.gemm.plan import FMA
from dotwise.schemes import Scheme


def execute(
    decision: Decision,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """a @ b + bias. With a bias, b is a matrix. The result is `out` if it could be written there directly."""
    route = decision.route
    if route.plan is not None:
        try:
            return _run_kernels(decision, a, b, bias, out_dtype or torch.float32, out)
        except torch.OutOfMemoryError:
            if isinstance(decision.precision, Scheme):
                raise
        if not decision.torch_will_do:
            return _run_kernels(decision.with_plan(FMA), a, b, bias, out_dtype or torch.float32, out)
    if route.engine == "reference" and route.scheme is not None:
        result = reference.multiply(*as_matrices(a, b), route.scheme).reshape(decision.shape)
        result = result if bias is None else result + bias
    elif torch._C._is_any_autocast_enabled():
        # torch.autocast(enabled=False) does the same, in longer than a small matmul takes.
        with torch._C._DisableAutocast():
            result = _run_torch(a, b, bias, out)
    else:
        result = _run_torch(a, b, bias, out)
    return result if out_dtype is None else result.to(out_dtype)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """With a first vector as a row and a second as a column."""
    return a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]


def _run_torch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if bias is not None:
        return torch.nn.functional.linear(a, b.t(), bias)
    if out is not None and out.dtype == a.dtype and a.ndim > 1 and _writable(out, a, b):
        return torch.matmul(a, b, out=out)
    return torch.matmul(a, b)


def _run_kernels(
    decision: Decision, a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    if out_dtype == torch.bfloat16 and toolchain.interpreting():
        # The interpreter truncates to bfloat16, where a GPU rounds.
        return _run_kernels(decision, a, b, bias, torch.float32, None).to(out_dtype)
    if out is not None and _writable(out, a, b):
        torch.autograd.graph.increment_version(out)
    else:
        out = a.new_empty(decision.shape, dtype=out_dtype)
    key = (out_dtype, bias is not None, (a.data_ptr() % 16 == 0, b.data_ptr() % 16 == 0))
    with torch.cuda.device(a.get_device()):
        if key not in decision.pipelines:
            # Triton is imported only when a kernel is first needed.
            from dotwise.gemm.pipeline import Pipeline

            assert decision.problem is not None
            assert decision.route.plan is not None
            decision.pipelines[key] = Pipeline(decision.problem, decision.route.plan, a.get_device(), *key)
        decision.pipelines[key](a, b, bias if bias is None else bias.resolve_neg().contiguous(), out)
    return out


def _writable(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether a kernel can write straight to `out`. The guard reads the operands after the first stores."""
    if any(type(x) not in PLAIN or x.layout is not torch.strided for x in (out, a, b)):
        return False
    if not out.is_contiguous() or out.is_neg() or out.data_ptr() % 16:
        return False
    return all(out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr() for x in (a, b))
