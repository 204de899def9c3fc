"""Run a pass of attention by its route: on our kernels, or by unfused products. Autograd lies above this.

A pipeline is a plan's compiled kernels with the sizes of one shape. `x` holds a call's query, key, value,
mask and options. A backward pass also gets `saved`: the output, its log-sum-exp and its gradient. With
`tokens_first`, a result has each token's heads side by side in memory.

The `gain` is the factor on the weights that dropout keeps. A probe is a small problem on which kernels prove
themselves. A `Request` holds all that a route depends on. A `Job` is a plan with its problem.
`past_the_drop_in` runs a function on PyTorch's own kernels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import gcd

import torch
from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.numerics.schemes import Scheme
from dotwise.ops.attention import low_memory, unfused
from dotwise.ops.attention.layout import describe_layout
from dotwise.ops.attention.operands import Operands, Saved, result_layouts
from dotwise.ops.attention.problem import VECTOR_BYTES, vector_of
from dotwise.ops.attention.route import Request, Route
from dotwise.ops.gemm import reference
from dotwise.ops.gemm.arguments import is_normal
from dotwise.ops.gemm.autograd import product
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.compat import flags

USUAL_HEADS = (64, 128)
"""The head sizes whose kernels are compiled ahead when the kernel cache is empty."""


def run(route: Route, x: Operands, saved: Saved | None, tokens_first: bool) -> tuple[Tensor, ...]:
    """Run a route that is not PyTorch's, with no fallback. The results have their `result_layouts`."""
    if not is_on_kernels(route, x):
        with torch.no_grad(), flags.without_autocast():
            return past_the_drop_in(_run_reference, route, x, saved, tokens_first)

    inputs, mask, seed = inputs_of(x), x.mask, x.seed
    inputs += saved[:3] if saved else ()
    if (pipeline := built_for(route, inputs, tokens_first)) is None:
        inputs[:3] = map(_readable, inputs[:3])
        inputs[3:5] = inputs[0] if mask is None else _readable_mask(mask), inputs[0] if seed is None else seed
        if saved:
            inputs[5:] = _readable(saved.out), saved.lse.contiguous(), _readable(saved.grad)
        if (traits := _traits(inputs, tokens_first)) not in route.pipelines:
            route.pipelines[traits] = _build(
                route, inputs, result_layouts(x, saved, tokens_first), tokens_first
            )
        pipeline = route.pipelines[traits]
    return tuple(pipeline(inputs, (x.factor, x.gain)))


def is_on_kernels(route: Route, x: Operands) -> bool:
    """Return whether the fused kernels run the call. They need a scale that is 0 or a normal float32."""
    return route.plan is not None and (not x.scale or is_normal(x.scale))


def inputs_of(x: Operands) -> list[Tensor]:
    """Return the tensors that a forward pipeline takes. The query stands for one that is missing."""
    query, key, value, mask, seed, _, _, _ = x
    return [query, key, value, query if mask is None else mask, query if seed is None else seed]


def built_for(route: Route, inputs: list[Tensor], tokens_first: bool) -> Callable | None:
    """Return the route's pipeline that reads these inputs as they are, if it has been built."""
    return route.pipelines.get(_traits(inputs, tokens_first)) if route.pipelines else None


def _traits(inputs: list[Tensor], tokens_first: bool) -> tuple:
    """Return all that a pipeline depends on beyond its route.

    One is kept only for inputs that it can read.
    """
    places = [(x.stride(), x.data_ptr() % VECTOR_BYTES, x.is_neg()) for x in inputs]
    return inputs[3].shape, tokens_first, *places


def by_products(precision: str | None) -> unfused.Multiply:
    """Return a differentiable product at that precision, for the unfused steps."""

    def multiply(a: Tensor, b: Tensor, alpha: float) -> Tensor:
        result = product(a, b, bias=None, precision=precision)
        return result if alpha == 1 else result * alpha

    return multiply


def laid_out(results: Sequence[Tensor], layouts: list[tuple[tuple, tuple]]) -> tuple[Tensor, ...]:
    """Copy each result into a tensor of the shape and strides that `layouts` has for it."""
    return tuple(x.new_empty_strided(*layout).copy_(x) for x, layout in zip(results, layouts, strict=True))


def _run_reference(route: Route, x: Operands, saved: Saved | None, tokens_first: bool) -> tuple[Tensor, ...]:
    """Run a pass without our fused kernels, by unfused steps with the route's scheme."""
    assert route.scheme is not None
    multiply = partial(_by_scheme, route.scheme) if route.scheme.pieces else by_products("highest")
    if saved is None:
        results: Sequence[Tensor] = unfused.forward(x, multiply)
    elif route.request.short_of_memory:
        return low_memory.backward(x, saved, tokens_first, multiply)
    else:
        results = unfused.backward(x, saved.grad, saved.bias_grad, multiply, saved[:2])
    return laid_out(results, result_layouts(x, saved, tokens_first))


def _by_scheme(scheme: Scheme, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    return reference.multiply(a, b, scheme, alpha)


def _readable(x: Tensor) -> Tensor:
    """Return the tensor if its channels are contiguous and can be read as vectors, and otherwise a copy."""
    *strides, step = x.stride()
    vector = vector_of(x.shape[-1])
    if step == 1 and not x.is_neg() and x.data_ptr() % (4 * vector) == 0 and gcd(*strides) % vector == 0:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def _readable_mask(mask: Tensor) -> Tensor:
    """Return the mask, or a copy if it is lazily negated or its rows lie over 2^31 elements apart."""
    return (
        mask.resolve_neg() if mask.stride(-2) < 2**31 else mask.clone(memory_format=torch.contiguous_format)
    )


def _build(
    route: Route, inputs: list[Tensor], layouts: list[tuple[tuple, tuple]], tokens_first: bool
) -> Callable:
    """Compile or find the pipeline for these inputs. The backward pass's kernels compile beside it."""
    # Triton is imported only when a kernel is first needed.
    from dotwise.ops.attention.launches import Job
    from dotwise.ops.attention.probe import make_probe
    from dotwise.runtime.variants import find_pipeline

    assert route.plan is not None
    problem = route.request.problem
    job = Job(
        problem, describe_layout(problem, inputs, tokens_first), route.plan, result_layouts=tuple(layouts)
    )
    return find_pipeline(job, inputs[0].get_device(), make_probe, partial(_backward_launches, route, inputs))


def common_launches(gpu: Gpu) -> Iterator[tuple]:
    """Yield the launches of both passes for each usual size of a head, with no mask and no dropout."""
    for size in USUAL_HEADS:
        x, device = torch.empty(8, 16, 1024, size, device="meta"), torch.device("cuda")
        problem = Operands(x, x, x, causal=True).problem()
        route = Request(
            problem,
            device,
            precision=None,
            setting="ieee",
            imitation=None,
            backward=False,
            training=True,
            baseline=None,
            card=gpu,
        ).route()
        yield *_launches_of(route, [x] * 5), *_backward_launches(route, [x] * 5)


def _backward_launches(route: Route, inputs: list[Tensor]) -> tuple:
    """Return the launches of any backward pass, for an output and a gradient that lie as the query does."""
    if not route.request.training or route.request.backward:
        return ()
    back = route.back(bool(route.request.problem.mask) and inputs[3].requires_grad)
    return _launches_of(back, [*inputs, *inputs[:1] * 3])


def _launches_of(route: Route, inputs: list[Tensor]) -> tuple:
    """Return the launches that a route would make for these inputs, or none if it is PyTorch's."""
    from dotwise.ops.attention.launches import Job

    problem = route.request.problem
    return (
        Job(problem, describe_layout(problem, inputs, tokens_first=True), route.plan).launches().steps
        if route.plan
        else ()
    )
