"""The drop-in's handling of aten's recurrent operators, above autograd, since two passes belong together.

A forecast is the estimate of a call's route and time on a GPU, which need not be in this machine. A route's
engine is "torch" for cuDNN, "triton" for our kernel, or "reference" for the steps in PyTorch operations.
`past_the_drop_in` calls a function unseen by our hooks. `is_watched` tells whether a mode, a transform or a
tracer must see each operator.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.schemes import is_finer_than_tf32
from dotwise.ops.base import Offer, Route
from dotwise.ops.recurrent import float64, reference
from dotwise.ops.recurrent.arguments import Arguments, describe_problem, parse, why_uncovered
from dotwise.ops.recurrent.call import Backward, Recurrent
from dotwise.ops.recurrent.route import backward_route
from dotwise.ops.recurrent.rules import MIN_FLOPS
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.compat import dispatcher, storage, tracers
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES


def take(name: str, offer: Offer, *arguments: Any) -> Any:
    """Run aten's operator of that name.

    The `offer` comes from the drop-in. It has the precision, any reason why the call must stay PyTorch's, and
    `run_pytorch` to run PyTorch's own steps.
    """
    if isinstance(arguments[0], tracers.TRACING_SUBCLASSES):
        # The eager steps read addresses. A compiler's own are products, which the drop-in takes.
        return dispatcher.overload(name).decompose(*arguments)
    given = parse(name.partition(".")[0], *arguments)
    if why_uncovered(given) or torch.is_autocast_enabled(given.input.device.type):
        return offer.run_pytorch()
    if not offer.reason and (call := as_call(given)) and (results := _route_and_run(call, offer)):
        return results
    if is_finer_than_tf32(offer.precision) and float64.would_use_tf32(given.input, offer.precision):
        return float64.run(given)
    return offer.run_pytorch()


def is_small(x: Tensor, *rest: Any) -> bool:
    """Return whether no level takes this eager call for its speed."""
    if type(x) not in PLAIN_TENSOR_TYPES:
        return False
    parameters = rest[2] if isinstance(rest[2], list | tuple) else rest[1]
    rows = x.numel() // max(x.shape[-1], 1) if x.ndim else 0
    return x.dtype is not torch.float32 or 2 * rows * sum(map(Tensor.numel, parameters)) < MIN_FLOPS


def on_a_gpu(name: str, *arguments: Any) -> tuple[Recurrent, Recurrent] | None:
    """Return the forward and backward pass that a GPU would make of a call, for a forecast."""
    if (call := as_call(parse(name.partition(".")[0], *arguments))) is None:
        return None
    return call, replace(call, backward=Backward(saved=(), grads=(), wanted=()))


def as_call(given: Arguments) -> Recurrent | None:
    """Return the forward pass of these arguments, or None if they are wrong or empty."""
    problem = describe_problem(given)
    is_saving = torch.is_grad_enabled() and any(x.requires_grad for x in given.tensors)
    return problem and Recurrent(given, problem, is_saving)


def _route_and_run(call: Recurrent, offer: Offer) -> tuple[Tensor, ...] | None:
    """Return the differentiable results, or None if the call is PyTorch's."""
    given, problem = call.given, call.problem
    route, is_in_memory = call.route(offer.precision), _is_in_memory(given)
    if route.engine == "torch" or (route.engine == "triton" and not is_in_memory):
        return None
    call.masks = reference.draw_masks(given, problem.rows, problem.directions * problem.outputs)
    if not is_in_memory:
        return tuple(past_the_drop_in(call.steps_at(route.precision.name), given))
    results = (
        _Layers.apply(call, route, offer.run, *given.tensors)
        if call.is_saving
        else offer.run(call, route, given.input)
    )
    return results and tuple(results)


def _is_in_memory(given: Arguments) -> bool:
    """Return whether the kernel can read the tensors, with nothing that must see each operator."""
    if tracers.is_watched() or not all(
        type(x) in PLAIN_TENSOR_TYPES and storage.has_memory(x) for x in given.tensors
    ):
        return False
    # A graph would copy a packed sequence's sizes from memory that has long been freed.
    return not (
        given.batch_sizes is not None and given.input.is_cuda and torch.cuda.is_current_stream_capturing()
    )


class _Layers(torch.autograd.Function):
    """The autograd function of all layers of a call."""

    @staticmethod
    def forward(ctx: Any, call: Recurrent, route: Route, run: Any, *tensors: Tensor) -> Any:
        given, count = call.given, 1 + len(call.given.states)
        if (results := run(call, route, given.input)) is None:
            return None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *call.masks, *results[count:])
        # Only saved tensors may be held, or a checkpoint would free nothing.
        blank: list = [None]
        ctx.call = replace(
            call, given=given.with_tensors(blank * len(tensors)), masks=blank * len(call.masks)
        )
        ctx.route, ctx.run = route, run
        # Autograd forbids in-place changes to a view that was made in here.
        return tuple(x.detach() for x in results[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted, saved, found = ctx.needs_input_grad[3:], ctx.saved_tensors, None
        if all(x is None for x in grads):
            return (None,) * (3 + len(wanted))
        count, end = len(wanted), len(wanted) + len(ctx.call.masks)
        given, backward = ctx.call.given.with_tensors(saved[:count]), Backward(saved[end:], grads, wanted)
        call = replace(ctx.call, given=given, masks=saved[count:end], backward=backward)
        are_plain = all(x is None or (type(x) in PLAIN_TENSOR_TYPES and storage.has_memory(x)) for x in grads)
        if are_plain and not (torch.is_grad_enabled() or tracers.is_watched()):
            found = ctx.run(call, backward_route(ctx.route), given.input)
        if found is None:
            steps = call.steps_at(ctx.route.precision.name)
            found = past_the_drop_in(lambda: reference.differentiate(steps, given, wanted)(grads))
        return None, None, None, *found
