"""Both passes of a call on our kernels, layer by layer.

All that does not depend on the step before is one large product: the input's share of the gates, and each
weight's gradient.

A **row** is one sequence at one step. Names that begin with `of_` are gradients. A `Recurrence` launches all
steps of one layer, on buffers that it is given by name. The "weight sums" are the partial sums of a step's
product, which in a backward pass add up to the hidden state's gradient.

`given` holds the call's arguments, and `masks` dropout's between the layers. A direction's `Weights` are the
input's weight, the hidden state's, their two biases and the projection, in that order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.ops.base import Route
from dotwise.ops.gemm.api import linear, matmul
from dotwise.ops.recurrent.arguments import Arguments, Weights
from dotwise.ops.recurrent.recurrence import Recurrence, concatenate
from dotwise.ops.recurrent.reference import apply_dropout


class Saved(NamedTuple):
    """What a layer's backward pass needs, in rows.

    `kept` is an LSTM's cell state before the step, or the hidden share of a GRU's new gate. `previous` is the
    hidden state before the step, and `projected` the projection's input.
    """

    input: Tensor
    gates: Tensor
    kept: Tensor
    previous: Tensor
    projected: Tensor


class Inner(NamedTuple):
    """The gradients of the results of a layer's three products, in rows."""

    input_share: Tensor
    hidden_share: Tensor
    projected: Tensor


def forward(route: Route, given: Arguments, masks: Sequence[Tensor], is_saving: bool) -> list[Tensor]:
    """Return the output's rows, the last states, and if it `is_saving` each layer's `Saved`."""
    run, x = Recurrence(route, given, is_saving), given.as_rows(given.input)
    firsts, lasts, saved = _by_layer(given.states, run), [], []
    for number, layer in enumerate(given.weights()):
        x = apply_dropout(x, masks[number - 1], given.dropout) if number and masks else x
        lasts.append([each.clone(memory_format=torch.contiguous_format) for each in firsts[number]])
        x, *own = _run_layer(run, layer, x, lasts[-1], is_saving)
        saved += own
    return [x, *map(concatenate, zip(*lasts, strict=True)), *saved]


def backward(
    route: Route,
    given: Arguments,
    masks: Sequence[Tensor],
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradient of each of `given.tensors` that is `wanted`, and None for the others."""
    run = Recurrence(route, given, is_saving=True)
    size, needs = len(Saved._fields), given.with_tensors(wanted)
    grad = run.new_rows(run.problem.outputs).zero_() if grads[0] is None else given.as_rows(grads[0])
    of_lasts, needs_hidden = _by_layer(grads[1:], run), bool(needs.states[0])
    of_firsts: list[Sequence[Tensor]] = []
    of_weights: list[Tensor | None] = []
    for number, (layer, flags) in reversed([*enumerate(zip(given.weights(), needs.weights(), strict=True))]):
        own = Saved(*saved[number * size : (number + 1) * size])
        inner, of_states = _differentiate_layer(run, layer, own, grad, of_lasts[number], needs_hidden)
        of_firsts.insert(0, of_states)
        of_weights[:0] = _weight_gradients(run, own, inner, flags)
        if number or needs.input:
            grad = matmul(
                inner.input_share, concatenate([each.input for each in layer]), precision=run.precision
            )
            grad = apply_dropout(grad, masks[number - 1], given.dropout) if number and masks else grad
    states = zip(zip(*of_firsts, strict=True), needs.states, strict=False)
    of_input = given.from_rows(grad) if needs.input else None
    return [
        of_input,
        *(concatenate(parts) if is_wanted else None for parts, is_wanted in states),
        *of_weights,
    ]


def _by_layer(states: Sequence[Any], run: Recurrence) -> list[tuple]:
    """Return each layer's part of the states, or of their gradients, of which any may be None."""
    problem = run.problem
    if problem.layers == 1:
        # A small layer waits for the host, and each `split` would cost it a few microseconds.
        return [tuple(states)]
    parts = ([None] * problem.layers if x is None else x.split(problem.directions) for x in states)
    return [*zip(*parts, strict=True)]


def _run_layer(
    run: Recurrence, layer: Sequence[Weights], x: Tensor, states: Sequence[Tensor], is_saving: bool
) -> list[Tensor]:
    """Advance the states in place, and return the output's rows and anything that is saved."""
    problem, (weight, _, bias, *_) = run.problem, zip(*layer, strict=True)
    gates = linear(
        x, concatenate(weight), None if bias[0] is None else concatenate(bias), precision=run.precision
    )
    kept = run.new_rows(problem.units if is_saving and problem.gates > 1 else 0)
    previous = run.new_rows(problem.outputs if is_saving else 0)
    own = Saved(x, gates, kept, previous, run.new_rows(problem.units if problem.projection else 0))
    named = own._asdict() | run.sums(zeroed=False) | {"hidden_state": states[0], "cell_state": states[-1]}
    return [run(layer, named), *(own if is_saving else ())]


def _differentiate_layer(
    run: Recurrence,
    layer: Sequence[Weights],
    own: Saved,
    grad: Tensor,
    of_lasts: Sequence[Tensor | None],
    needs_hidden: bool,
) -> tuple[Inner, Sequence[Any]]:
    """Run a layer's steps backward. Return the gradients inside it, and those of its first two states.

    The hidden state's is None unless the caller `needs_hidden`.
    """
    problem, sums = run.problem, run.sums(zeroed=True)
    carried = grad.new_zeros(problem.directions, problem.batch, problem.units)
    of_projected = run.new_rows(problem.projection)
    if of_lasts[0] is not None:
        sums["weight sums"][0].copy_(of_lasts[0])
    if problem.cell == "lstm" and of_lasts[1] is not None:
        carried.copy_(of_lasts[1])
    named = own._asdict() | sums | {"hidden": grad, "cell_state": carried, "projected": of_projected}
    if is_gru := problem.cell == "gru":
        named["hidden_grads"] = run.new_rows(problem.gates * problem.units)
    of_gates = run(layer, named)
    inner = Inner(of_gates, named.get("hidden_grads", of_gates), of_projected)
    if not needs_hidden:
        return inner, (None, carried)
    of_state = sums["weight sums"].sum(0)
    return inner, (of_state.add_(carried) if is_gru else of_state, carried)


def _weight_gradients(
    run: Recurrence, own: Saved, inner: Inner, wanted: Sequence[Weights]
) -> list[Tensor | None]:
    """Return a layer's gradients in the order of its parameters. `wanted` has None for one that it lacks."""
    count, multiply = run.problem.directions, partial(matmul, precision=run.precision)

    def parts(x: Tensor, axis: int) -> Sequence[Tensor]:
        return (x,) if count == 1 else x.chunk(count, axis)

    def by_direction(grad: Tensor, x: Tensor) -> Sequence[Tensor]:
        # cuBLAS cuts a long K into slices for a single product, and not for a batch.
        return [multiply(a.T, b) for a, b in zip(parts(grad, 1), parts(x, 1), strict=True)]

    needs = Weights._make(any(flags) for flags in zip(*wanted, strict=True))
    of_bias: Any = inner.input_share.sum(0) if needs.input_bias or needs.hidden_bias else None
    is_shared = inner.hidden_share is inner.input_share
    makers: tuple[Callable[[], Sequence[Tensor]], ...] = (
        lambda: parts(multiply(inner.input_share.T, own.input), 0),
        lambda: by_direction(inner.hidden_share, own.previous),
        lambda: parts(of_bias, 0),
        lambda: parts(of_bias.clone() if is_shared else inner.hidden_share.sum(0), 0),
        lambda: by_direction(inner.projected, own.projected),
    )
    found = [make() if is_needed else () for make, is_needed in zip(makers, needs, strict=True)]
    return [
        each[direction] if is_wanted else None
        for direction, flags in enumerate(wanted)
        for each, is_wanted in zip(found, flags, strict=True)
        if is_wanted is not None
    ]
