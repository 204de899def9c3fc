"""Both passes of a call on our kernels, layer by layer.

All that does not depend on the step before is one large product: the input's share of the gates, and each
weight's gradient.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.ops.base import Route
from dotwise.ops.gemm.api import linear, matmul
from dotwise.ops.recurrent.arguments import Arguments, Weights
from dotwise.ops.recurrent.plan import Plan
from dotwise.ops.recurrent.problem import Problem
from dotwise.ops.recurrent.reference import drop


class Saved(NamedTuple):
    """What a layer's backward pass needs. All but the input are named as in the kernel's `Buffers`."""

    input: Tensor
    gates: Tensor
    kept: Tensor
    previous: Tensor
    projected: Tensor


def forward(route: Route, given: Arguments, masks: Sequence[Tensor], is_saving: bool) -> list[Tensor]:
    """Return the output's rows, the last states, and if it `is_saving` each layer's `Saved`."""
    problem, precision = route.request.problem, route.precision.name
    run, x, saved = _Recurrence(route, given, is_saving), given.as_rows(given.input), list[Tensor]()
    finals = list[list[Tensor]]()
    widths = problem.units * (is_saving and problem.gates > 1), problem.outputs * is_saving
    for number, layer in enumerate(given.weights()):
        x = drop(x, masks[number - 1], given.dropout) if number and masks else x
        weight, _, bias, *_ = zip(*layer, strict=True)
        gates = linear(x, _joined(weight), _joined(bias) if given.has_biases else None, precision=precision)
        own = Saved(x, gates, *map(run.new_rows, (*widths, problem.units * bool(problem.projection))))
        named = own._asdict() | run.sums(zeroed=False)
        place = slice(number * problem.directions, (number + 1) * problem.directions)
        states = [each[place].clone(memory_format=torch.contiguous_format) for each in given.states]
        x = run(layer, named | {"hidden_state": states[0], "cell_state": states[-1]})
        finals.append(states)
        saved += own if is_saving else ()
    return [x, *(_joined(each) for each in zip(*finals, strict=True)), *saved]


def backward(
    route: Route,
    given: Arguments,
    masks: Sequence[Tensor],
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradient of each of `given.tensors` that is `wanted`, and None for the others."""
    problem, precision = route.request.problem, route.precision.name
    run, layers, size = _Recurrence(route, given, True), given.weights(), len(Saved._fields)
    grad = run.new_rows(problem.outputs).zero_() if grads[0] is None else given.as_rows(grads[0])
    needs = given.with_tensors(wanted)
    of_weights, of_states = list[Tensor | None](), list[tuple[Tensor, Tensor]]()
    for number in reversed(range(problem.layers)):
        layer, own = layers[number], Saved(*saved[number * size : (number + 1) * size])
        place = slice(number * problem.directions, (number + 1) * problem.directions)
        sums, carried = (
            run.sums(zeroed=True),
            grad.new_zeros(problem.directions, problem.batch, problem.units),
        )
        for target, source in zip((sums["weight sums"][0], carried), grads[1:], strict=False):
            if source is not None:
                target.copy_(source[place])
        of_projected = run.new_rows(problem.projection)
        named = own._asdict() | sums | {"hidden": grad, "cell_state": carried, "projected": of_projected}
        if problem.gates == 3:
            named["hidden_grads"] = run.new_rows(3 * problem.units)
        of_gates = run(layer, named)
        of_hidden = sums["weight sums"].sum(0)
        of_states.insert(0, (of_hidden.add_(carried) if problem.gates == 3 else of_hidden, carried))
        shares = of_gates, named.get("hidden_grads", of_gates), of_projected
        of_weights[:0] = _weight_gradients(problem, own, shares, needs.weights()[number], precision)
        if number or needs.input:
            grad = matmul(of_gates, _joined([each.input for each in layer]), precision=precision)
            grad = drop(grad, masks[number - 1], given.dropout) if number and masks else grad
    pairs = zip(zip(*of_states, strict=True), needs.states, strict=False)
    of_input = given.from_rows(grad) if needs.input else None
    return [of_input, *(torch.cat(x) if is_wanted else None for x, is_wanted in pairs), *of_weights]


def _weight_gradients(
    problem: Problem, own: Saved, shares: Sequence[Tensor], wanted: Sequence[Weights], precision: str
) -> list[Tensor | None]:
    """Return a layer's gradients in the order of its parameters. `wanted` has None for one that it lacks."""
    of_input, of_hidden, of_projected = shares

    def by_direction(grad: Tensor, x: Tensor) -> Tensor:
        grad, x = (each.unflatten(1, (problem.directions, -1)).transpose(0, 1) for each in (grad, x))
        return matmul(grad.mT, x, precision=precision)

    input_bias = cache(lambda: of_input.sum(0))
    makers: tuple[Callable[[], Tensor], ...] = (
        lambda: matmul(of_input.T, own.input, precision=precision).unflatten(0, (problem.directions, -1)),
        lambda: by_direction(of_hidden, own.previous),
        lambda: input_bias().view(problem.directions, -1),
        lambda: (input_bias().clone() if of_hidden is of_input else of_hidden.sum(0)).view(
            problem.directions, -1
        ),
        lambda: by_direction(of_projected, own.projected),
    )
    found = [make().unbind() if any(x) else () for make, *x in zip(makers, *wanted, strict=True)]
    return [
        each[direction] if is_wanted else None
        for direction, flags in enumerate(wanted)
        for each, is_wanted in zip(found, flags, strict=True)
        if is_wanted is not None
    ]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Do as `torch.cat`, with no copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


class _Recurrence:
    """The kernel that runs the steps, and the buffers that it takes for each layer of one call."""

    def __init__(self, route: Route, given: Arguments, is_saving: bool) -> None:
        # Triton is imported only when a kernel is first needed.
        from dotwise.ops.recurrent.launches import Job
        from dotwise.ops.recurrent.probe import make_probe
        from dotwise.runtime.variants import find_pipeline

        self._problem: Problem = route.request.problem
        self._plan: Plan = route.plan
        self._like, self._starts, sizes = given.input, None, given.batch_sizes
        switches = int(sizes is not None), int(given.has_biases), int(is_saving)
        if switches not in route.pipelines:
            job = Job(self._problem._replace(inputs=0, layers=1), self._plan, switches)
            route.pipelines[switches] = find_pipeline(job, given.input.get_device(), make_probe)
        self._pipeline: Any = route.pipelines[switches]
        if sizes is not None:
            starts = torch.tensor([*accumulate(sizes.tolist(), initial=0)], dtype=torch.int32, device="cpu")
            self._starts = starts.to(given.input.device, non_blocking=True)

    def new_rows(self, width: int) -> Tensor:
        return self._like.new_empty(self._problem.rows, self._problem.directions * width)

    def sums(self, zeroed: bool) -> dict[str, Tensor]:
        """Return the buffers of the products' partial sums."""
        make = self._like.new_zeros if zeroed else self._like.new_empty
        return {name: make(shape) for name, shape in self._plan.sums(self._problem).items()}

    def __call__(self, layer: Sequence[Weights], named: dict[str, Tensor]) -> Tensor:
        """Run the steps. The kernel gets any tensor for a buffer that is not named, or is empty."""
        _, weight, _, bias, projection = zip(*layer, strict=True)
        for name, parts in (("weight", weight), ("bias", bias), ("projection", projection)):
            if parts[0] is not None:
                named = named | {name: _joined(parts)}
        counters = self._like.new_zeros(self._plan.count_counters(self._problem), dtype=torch.int32)
        named["counters"], named["starts"] = counters, counters if self._starts is None else self._starts
        names, unused = self._pipeline.variant.launches.inputs, named["gates"]
        return self._pipeline(
            [_dense(named[x]) if x in named and named[x].numel() else unused for x in names], ()
        )[0]


def _dense(x: Tensor) -> Tensor:
    """Return the tensor as the kernel reads it. The buffers that it writes never need a copy."""
    is_dense = x.is_contiguous() and not (x.data_ptr() % 16 or x.is_neg())
    return x if is_dense else x.clone(memory_format=torch.contiguous_format)
