"""Take a convolution's route on tensors. Autograd lies above this."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dotwise.ops.conv import pointwise, pytorch, reference
from dotwise.ops.conv.arguments import Arguments
from dotwise.ops.conv.problem import Pass
from dotwise.ops.conv.route import Route


def run(route: Route, given: Arguments) -> Any:
    """Return what PyTorch's operator returns. The drop-in must be off."""
    if given.grad is None:
        return _run_step(route, 0, given)
    results: list[Tensor | None] = [None] * 3
    for number, step in enumerate(route.steps):
        if step.way != "torch":
            results[step.problem.kind is Pass.WGRAD] = _run_step(route, number, given)
    left = tuple(wanted and result is None for wanted, result in zip(given.wanted, results, strict=True))
    if left[0] or left[1]:
        return tuple(x if rest else y for rest, x, y in zip(left, given.by_torch(left), results, strict=True))
    if left[2]:
        results[2] = given.grad.sum([0, *range(2, given.grad.ndim)])
    return tuple(results)


def _run_step(route: Route, number: int, given: Arguments) -> Tensor:
    problem, way, _, scheme, plan, _ = route.steps[number]
    (a, b), bias = given.operands(problem.kind), given.bias
    if plan is not None:
        if (launch := route.pipelines.get(number)) is None:
            launch = route.pipelines[number] = _build(route, number, a.get_device())
        return launch(a, b, bias)
    if way == "pieces":
        assert scheme is not None
        result = reference.by_pieces(problem, a, b, bias, scheme)
    else:
        result = (pytorch.convolve if way == "float32" else pytorch.in_float64)(problem, a, b, bias)
    return pytorch.laid_out(problem, result)


def _build(route: Route, number: int, device: int) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """Return a function of a pass's operands and its bias."""
    # Triton is imported only when a kernel is first needed.
    from dotwise.ops.conv.direct.launches import DirectJob
    from dotwise.ops.conv.launches import Job
    from dotwise.ops.conv.probe import make_probe
    from dotwise.runtime.variants import find_pipeline

    step, bias_stride = route.steps[number], route.request.layer.bias_stride
    if step.way == "product":
        return pointwise.build(step.problem, step.plan, bias_stride, device)
    job = (DirectJob if step.way == "direct" else Job)(step.problem, step.plan, bias_stride)
    pipeline = find_pipeline(job, device, make_probe)
    if step.way == "direct" and not step.plan.is_wgrad:
        return lambda a, b, bias: pipeline((a, b.contiguous(), a if bias is None else bias), ())[0]
    return lambda a, b, bias: pipeline((a, b, a if bias is None else bias), ())[0]
