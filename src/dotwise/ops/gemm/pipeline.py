"""Run a product by its route: on our kernels, in PyTorch operations, or by PyTorch's own kernel.

Autograd lies above this. A **pipeline** is a plan's compiled kernels with the sizes of one shape, and the
**epilogue** is how they scale the product and add a bias. An `Addition` holds the bias, alpha and beta.
`follow_route` runs a route, and takes another if a kernel fails. `past_the_drop_in` calls a function unseen
by our hooks.

A probe is a small problem on which kernels prove themselves. With `mixed`, 16-bit operands count as their
float32 values. A `Job` is a plan with its problem.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import Gpu, toolchain
from dotwise.ops.base import follow_route
from dotwise.ops.gemm import reference
from dotwise.ops.gemm.arguments import as_matrices
from dotwise.ops.gemm.complex import as_real
from dotwise.ops.gemm.lookup import find_route_on, gradient_routes
from dotwise.ops.gemm.problem import NO_ADDITION, Addition, Epilogue
from dotwise.ops.gemm.route import Route
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.compat import flags, storage
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES

TYPICAL_TOKENS = 4096
TYPICAL_WEIGHTS = ((2048, 2048), (512, 2048), (2048, 8192), (32000, 2048)), ((1024, 1024), (4096, 1024))
"""The layers of a wide and a narrow transformer. Their kernels, which most others share, compile ahead."""

_WITHOUT_BIAS = (Epilogue(), Epilogue(scaled=True))


def multiply(
    route: Route,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return a @ b + bias, where a bias needs b to be a matrix.

    The result is `out` if it was written directly.
    """
    result = None
    if route.engine != "torch":
        addition = NO_ADDITION if bias is None else Addition(bias)
        result = follow_route(route, run, a, b, addition, out_dtype or torch.float32, out)[1]
        if out is not None and result is out:
            torch.autograd.graph.increment_version(out)
    # Our kernels read a mix of float32 and 16-bit operands as they are, but PyTorch's need float32 copies.
    if result is None and route.request.mixed:
        a, b = a.float(), b.float()
    if result is None and flags.any_autocast():
        # torch.autocast(enabled=False) does the same, in longer than a small matmul takes.
        with flags.without_autocast():
            result = past_the_drop_in(_run_torch, a, b, bias, out)
    elif result is None:
        result = past_the_drop_in(_run_torch, a, b, bias, out)
    return result if out_dtype is None else result.to(out_dtype)


def run(
    route: Route, a: Tensor, b: Tensor, addition: Addition, out_dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    """Run a route that is not PyTorch's, with no fallback. Only the kernels use `out_dtype` and `out`."""
    if a.dtype is torch.complex64:
        return _run_complex(route, a, b, addition)
    if route.plan is None:
        return past_the_drop_in(_run_reference, route, a, b, addition)
    if route.copy_b and not b.is_contiguous() and 0 not in b.stride():
        b = b.contiguous()
        return run(route.request.for_operands(a, b, route.precision.name), a, b, addition, out_dtype, out)
    if out_dtype is torch.bfloat16 and toolchain.interpreting():
        # The interpreter truncates to bfloat16, where a GPU rounds.
        return run(route, a, b, addition, torch.float32, None).to(out_dtype)

    bias, alpha, beta = addition
    if out is not None and not _writable(out, a, b):
        out = None
    if bias is None:
        route, bias, epilogue = route.on(a, b), a, _WITHOUT_BIAS[alpha != 1]
    else:
        overwritten = out is not None and _share_memory(out, bias)
        bias, epilogue = _describe(route, bias.clone() if overwritten else bias, alpha != 1 or beta != 1)
    pipeline = route.pipelines.get((out_dtype, epilogue))
    if pipeline is None:
        training = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
        pipeline = build(route, a.get_device(), epilogue, out_dtype, training=training)
        route.pipelines[out_dtype, epilogue] = pipeline
    return pipeline((a, b, bias), (alpha, beta), None if out is None else (out,))[0]


def repeater(route: Route, a: Tensor, b: Tensor, addition: Addition, out: Tensor | None) -> Callable | None:
    """After `run`, return a function of any bias, a, b and `out` that only launches, for tensors like these.

    There is none for a call that takes further steps. The function gives None if its tensors need those.
    """
    bias, numbers, taken = addition.bias, addition[1:], route
    if bias is None:
        taken, epilogue = route.on(a, b), _WITHOUT_BIAS[addition.alpha != 1]
    else:
        read, epilogue = _describe(route, bias, numbers != (1, 1))
        if read.data_ptr() != bias.data_ptr():
            return None
    pipeline = taken.pipelines.get((torch.float32, epilogue))
    if pipeline is None or route.copy_b or not (out is None or _writable(out, a, b)):
        return None
    biased, mirrored = bias is not None, a.data_ptr() == b.data_ptr()
    # A product with its own transpose computes one triangle and mirrors it, which is another pipeline.
    may_mirror = route.may_mirror and not biased

    def repeat(bias: Tensor, a: Tensor, b: Tensor, *_: Any, out: Tensor | None = None, **__: Any) -> Any:
        if may_mirror and (a.data_ptr() == b.data_ptr()) is not mirrored:
            return None
        inputs = a, b, bias if biased else a
        if out is None:
            return pipeline(inputs, numbers)[0]
        start = out.untyped_storage().data_ptr()
        shared = start in [x.untyped_storage().data_ptr() for x in inputs]
        return None if shared else pipeline(inputs, numbers, (out,))[0]

    return repeat


def _run_complex(route: Route, a: Tensor, b: Tensor, addition: Addition) -> Tensor:
    """Run a complex product. Alpha and beta are real, since a complex factor would turn Inf into NaN."""
    (bias, alpha, beta), (x, y) = addition, as_real(*as_matrices(a, b))
    inner, result = route.request.for_operands(x, y, route.precision.name), a.new_empty(route.shape)
    parts = torch.view_as_real(result)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows = parts.view(*batch, *inner.shape[-2:])
    if inner.engine == "torch":
        product = multiply(inner, x, y).mul_(alpha)
    else:
        product = run(
            inner,
            x,
            y,
            Addition(bias=None, alpha=alpha),
            torch.float32,
            rows if rows.shape == inner.shape else None,
        )
    if product is not rows:
        rows.copy_(product)
    if bias is not None:
        parts.add_(torch.view_as_real(bias.resolve_conj()), alpha=beta)
    return result


def _run_torch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """Return a @ b + bias by PyTorch's own kernel."""
    if bias is not None:
        return torch.nn.functional.linear(a, b.t(), bias)
    if out is not None and out.dtype == a.dtype and a.ndim > 1 and _writable(out, a, b):
        return torch.matmul(a, b, out=out)
    return torch.matmul(a, b)


def _run_reference(route: Route, a: Tensor, b: Tensor, addition: Addition) -> Tensor:
    """Run the route's scheme in PyTorch operations, where the device has no kernels for it."""
    assert route.scheme is not None
    bias, alpha, beta = addition
    product = reference.multiply(*as_matrices(a.float(), b.float()), route.scheme, alpha)
    result = storage.reshaped(product.contiguous(), route.shape)
    return result if bias is None else result.add(bias, alpha=beta)


def _describe(route: Route, bias: Tensor, scaled: bool) -> tuple[Tensor, Epilogue]:
    """Return the bias as the kernels read it, and its epilogue.

    It is copied only if its strides do not fold.
    """
    bias, problem = bias.resolve_neg(), route.problem
    assert problem is not None
    if bias.shape == (problem.b.rows,):
        # The bias varies along the columns alone.
        return bias, Epilogue((0, 0, bias.stride(0)), bias_aligned=False, scaled=scaled)
    sizes = (problem.matrices, problem.a.rows, problem.b.rows)
    bias = bias.expand(route.shape).reshape(sizes)
    strides = tuple(stride * (size > 1) for size, stride in zip(sizes, bias.stride(), strict=True))
    return bias, Epilogue(strides, bias.data_ptr() % 16 == 0, scaled)


def build(
    route: Route,
    device: int,
    epilogue: Epilogue,
    out_dtype: torch.dtype = torch.float32,
    layout: tuple | None = None,
    training: bool = False,
) -> Callable:
    """Return the route's pipeline. For `training`, the kernels of its gradients compile beside its own."""
    # Triton is imported only when a kernel is first needed.
    from dotwise.ops.gemm.launches import Job
    from dotwise.ops.gemm.probe import make_probe
    from dotwise.runtime.variants import find_pipeline

    assert route.problem is not None
    assert route.plan is not None
    job = Job(route.problem, route.plan, route.shape, out_dtype, epilogue, layout=layout)
    return find_pipeline(job, device, make_probe, partial(_launches_of, [], [route] * training))


def common_launches(gpu: Gpu) -> Iterator[Iterator[Any]]:
    """Yield the launches of each typical transformer's linear layers, forward and backward."""
    empty = partial(torch.empty, device="meta")
    for weights in TYPICAL_WEIGHTS:
        routes = [
            find_route_on(empty(TYPICAL_TOKENS, k), empty(n, k).T, precision=None, card=gpu)
            for n, k in weights
        ]
        yield _launches_of(routes, routes)


def _launches_of(forward: list[Route], backward: list[Route]) -> Iterator[Any]:
    """Yield the launches of the first routes, and those of the second routes' gradients."""
    from dotwise.ops.gemm.launches import Job

    for each in (*forward, *(x for route in backward for x in gradient_routes(route))):
        if each.problem and each.plan:
            yield from Job(each.problem, each.plan, each.shape).launches().steps


def _writable(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Return whether a kernel can write straight to `out`.

    The guard reads its inputs after the first stores.
    """
    if any(type(x) not in PLAIN_TENSOR_TYPES or x.layout is not torch.strided for x in (out, a, b)):
        return False
    if not out.is_contiguous() or out.is_neg() or out.data_ptr() % 16:
        return False
    return not (_share_memory(out, a) or _share_memory(out, b))


def _share_memory(x: Tensor, y: Tensor) -> bool:
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
