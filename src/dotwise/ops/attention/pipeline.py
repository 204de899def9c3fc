"""Take the route of a pass on tensors. Autograd lies above this."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dotwise.numerics.schemes import Scheme
from dotwise.ops.attention import low_memory, unfused
from dotwise.ops.attention.operands import Operands, Saved, result_layouts
from dotwise.ops.attention.problem import VECTOR_BYTES, Layout, Problem, vector_of
from dotwise.ops.attention.route import Route
from dotwise.ops.gemm import reference
from dotwise.ops.gemm.arguments import is_normal
from dotwise.ops.gemm.autograd import product
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.compat import flags


def run(route: Route, x: Operands, saved: Saved | None, tokens_first: bool) -> tuple[Tensor, ...]:
    """By a route that is not PyTorch's, with no fallback. The results have their `result_layouts`."""
    if route.plan is None or (x.scale and not is_normal(x.scale)):
        with torch.no_grad(), flags.without_autocast():
            return past_the_drop_in(_run_reference, route, x, saved, tokens_first)

    query, key, value, mask, seed = x[:5]
    inputs = [query, key, value, query if mask is None else mask, query if seed is None else seed]
    inputs += saved[:3] if saved else ()
    if (pipeline := route.pipelines.get(_traits(inputs, tokens_first))) is None:
        inputs[:3] = map(_readable, inputs[:3])
        inputs[3:5] = inputs[0] if mask is None else _readable_mask(mask), inputs[0] if seed is None else seed
        if saved:
            inputs[5:] = _readable(saved.out), saved.logarithms.contiguous(), _readable(saved.grad)
        if (traits := _traits(inputs, tokens_first)) not in route.pipelines:
            route.pipelines[traits] = _build(
                route, inputs, result_layouts(x, saved, tokens_first), tokens_first
            )
        pipeline = route.pipelines[traits]
    return tuple(pipeline(inputs, (x.factor, x.gain)))


def _traits(inputs: list[Tensor], tokens_first: bool) -> tuple:
    """All that a pipeline depends on, beyond its route. One is kept only for inputs that it can read."""
    places = [(x.stride(), x.data_ptr() % VECTOR_BYTES, x.is_neg()) for x in inputs]
    return inputs[3].shape, tokens_first, *places


def by_products(precision: str | None) -> unfused.Multiply:
    """Differentiable, at that precision."""

    def multiply(a: Tensor, b: Tensor, alpha: float) -> Tensor:
        result = product(a, b, None, precision)
        return result if alpha == 1 else result * alpha

    return multiply


def laid_out(results: Sequence[Tensor], layouts: list[tuple[tuple, tuple]]) -> tuple[Tensor, ...]:
    return tuple(x.new_empty_strided(*layout).copy_(x) for x, layout in zip(results, layouts, strict=True))


def _run_reference(route: Route, x: Operands, saved: Saved | None, tokens_first: bool) -> tuple[Tensor, ...]:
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
    """A copy, unless its channels lie side by side and can be read as vectors."""
    *strides, step = x.stride()
    vector = vector_of(x.shape[-1])
    if (
        step == 1
        and not x.is_neg()
        and x.data_ptr() % (4 * vector) == 0
        and not any(each % vector for each in strides)
    ):
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def _readable_mask(mask: Tensor) -> Tensor:
    return (
        mask.resolve_neg() if mask.stride(-2) < 2**31 else mask.clone(memory_format=torch.contiguous_format)
    )


def describe(problem: Problem, inputs: Sequence[Tensor], tokens_first: bool) -> Layout:
    """Of a pipeline's inputs."""
    group, mask = problem.batch[-1], inputs[3]

    def strides(x: Tensor, shared: bool = False) -> tuple[int, ...]:
        *outer, head, token, step = (
            stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)
        )
        return (0, *outer)[-2:] + ((head, 0) if shared else (head * group, head)) + (token, step)

    masked = strides(mask) if problem.mask else (0,) * 6
    vector = VECTOR_BYTES // mask.element_size()
    whole = mask.data_ptr() % VECTOR_BYTES == 0 and not any(
        each % vector for each in (*masked[:-1], problem.keys)
    )
    return Layout(
        strides(inputs[0])[:-1],
        strides(inputs[1], shared=True)[:-1],
        strides(inputs[2], shared=True)[:-1],
        masked,
        "strided" if masked[-1] != 1 else "vectors" if whole else "adjacent",
        tokens_first,
        *(strides(each)[:-1] for each in inputs[5::2]),
    )


def _build(
    route: Route, inputs: list[Tensor], layouts: list[tuple[tuple, tuple]], tokens_first: bool
) -> Callable:
    # Triton is imported only when a kernel is first needed.
    from dotwise.ops.attention.launches import Job
    from dotwise.ops.attention.probe import make_probe
    from dotwise.runtime import selfcheck

    assert route.plan is not None
    problem, device = route.request.problem, inputs[0].get_device()
    job = Job(problem, describe(problem, inputs, tokens_first), route.plan)

    def later() -> tuple:
        """The backward pass's, for an output and a gradient that lie as the query does."""
        if not route.request.training or route.request.backward:
            return ()
        back = route.back(bool(problem.mask) and inputs[3].requires_grad)
        layout = describe(back.request.problem, [*inputs, *inputs[:1] * 3], True)
        return Job(back.request.problem, layout, back.plan).launches().steps if back.plan else ()

    launches = replace(job.launches(), layouts=tuple(layouts))
    return selfcheck.build(launches, device, partial(make_probe, job), later)
