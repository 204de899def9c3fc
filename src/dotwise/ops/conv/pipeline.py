"""Run a convolution by its route, one pass after another. Autograd lies above this.

A route has a step for each pass. Its `way` is our kernels with a split or without ("direct"), a plain
product, a scheme's "pieces" in PyTorch operations, or PyTorch's kernel: as it is set ("torch"), in "float32"
or in "float64". A job is a plan of kernels with its problem, and a pipeline is the job's compiled kernels.

A probe is a small problem on which kernels prove themselves. `problem.tensors[2]` is the layout of the pass's
result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from dotwise.ops.conv import pointwise, pytorch, reference
from dotwise.ops.conv.arguments import Arguments
from dotwise.ops.conv.problem import Pass
from dotwise.ops.conv.route import Route, Step

Launch = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A function of a pass's operands and its bias."""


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
    """Run the route's pass of that number. Its function is built at the first call."""
    step = route.steps[number]
    a, b = given.operands(step.problem.kind)
    if (launch := route.pipelines.get(number)) is None:
        launch = route.pipelines[number] = (
            _build(route, step, a.get_device()) if step.plan else _by_torch(step)
        )
    return launch(a, b, given.bias)


def _by_torch(step: Step) -> Launch:
    """Return the function of a pass in PyTorch operations, whose result has the strides of PyTorch's own."""
    problem, (shape, strides, _) = step.problem, step.problem.tensors[2]
    compute: Launch = partial(pytorch.in_float64, problem)
    if step.way == "pieces":
        assert step.scheme is not None
        compute = partial(reference.by_pieces, problem, scheme=step.scheme)
    elif step.way == "float32":
        compute = pytorch.without_tf32(problem)

    def launch(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        result = compute(a, b, bias)
        return (
            result if result.stride() == strides else result.new_empty_strided(shape, strides).copy_(result)
        )

    return launch


def _build(route: Route, step: Step, device: int) -> Launch:
    """Compile or find the kernels of a pass, and return the function that launches them."""
    # Triton is imported only when a kernel is first needed.
    from dotwise.ops.conv.direct.launches import DirectJob
    from dotwise.ops.conv.launches import Job
    from dotwise.ops.conv.probe import make_probe
    from dotwise.runtime.variants import find_pipeline

    bias_stride = route.request.layer.bias_stride
    if step.way == "product":
        return pointwise.build(step.problem, step.plan, bias_stride, device)
    job = (DirectJob if step.way == "direct" else Job)(step.problem, step.plan, bias_stride)
    pipeline = find_pipeline(job, device, make_probe)
    if step.way == "direct" and not step.plan.is_wgrad:
        return lambda a, b, bias: pipeline((a, b.contiguous(), a if bias is None else bias), ())[0]
    return lambda a, b, bias: pipeline((a, b, a if bias is None else bias), ())[0]
