"""The drop-in's handling of `scaled_dot_product_attention` itself, before PyTorch has picked a kernel.

An eager call on plain tensors, of no subclass that could change an operator, is taken here. Its route is
cached as a decision. The route weighs our kernels, which have the schemes in `ATTENTION_SCHEMES`, against the
baseline: PyTorch's fused kernel, or its unfused products and softmax. `Saved` holds what the backward pass
needs besides the operands.

What is traced or wrapped goes on to the fused operators that `aten.py` takes, unless it has dropout. Then the
graph gets our own operator, which `DROP_IN` makes follow the drop-in at run time.

For the report, a forecast estimates a call's route and time on a GPU, which need not be in this machine, and
a `Counted` describes a call that dotwise never takes. `past_the_drop_in` runs a function on PyTorch's own
kernels. `left_alone` marks an output whose backward pass must be PyTorch's too.
"""

from typing import Any

import torch
from torch import Tensor

from dotwise.numerics.attention import ATTENTION_SCHEMES
from dotwise.numerics.schemes import LEVELS
from dotwise.ops.attention import aten, autograd
from dotwise.ops.attention.arguments import Arguments, merge_leading, why_uncovered
from dotwise.ops.attention.baselines import KERNEL_WAS_CHOSEN, guess_baseline, kernel_is_chosen, only_unfused
from dotwise.ops.attention.call import Attention, label_of
from dotwise.ops.attention.lookup import as_call, checked_batch, find_decision, shaped_output
from dotwise.ops.attention.operands import Saved
from dotwise.ops.attention.problem import Problem
from dotwise.ops.attention.route import find_route
from dotwise.ops.attention.rules import is_small
from dotwise.ops.base import Composite, Counted, Offer
from dotwise.ops.library import is_known_subclass
from dotwise.runtime.bypass import past_the_drop_in
from dotwise.runtime.choices import DROP_IN
from dotwise.runtime.compat import tracers
from dotwise.runtime.signature import PLAIN_TENSOR_TYPES


def _take(offer: Offer, *arguments: Any, **options: Any) -> Tensor:
    """Run one call of `scaled_dot_product_attention` on our kernels, or leave it to PyTorch.

    The `offer` comes from the drop-in. It has the precision, any reason why the call must stay PyTorch's,
    `run_pytorch` to run PyTorch's own steps, and `note` if a report is watching.
    """
    given = Arguments(*arguments, **options)
    if kernel_is_chosen():
        return aten.left_alone(_leave(offer, given, KERNEL_WAS_CHOSEN))
    if offer.reason:
        return _leave(offer, given, offer.reason)
    if (decision := find_decision(given, offer.precision)) is None:
        return _take_indirectly(offer, given)
    if decision.route is None:
        if decision.baseline == "fused" and not offer.note:
            # The hooks further down need not work it out again.
            return aten.left_alone(past_the_drop_in(offer.run_pytorch))
        return _leave(offer, given, decision.reason)
    if offer.note:
        out = autograd.by_operator(
            decision.operands(given), decision.tokens_first, decision.route.precision.name
        )
        return shaped_output(out, given.query, decision.batch, decision.baseline)
    return offer.run_pytorch() if (found := decision.run(given)) is None else found


def _take_indirectly(offer: Offer, given: Arguments) -> Tensor:
    """Handle a call that is wrong, traced, transformed or wrapped."""
    if reason := why_uncovered(given):
        return _leave(offer, given, reason)
    if (batch := checked_batch(given)) is None:
        return offer.run_pytorch()
    if autograd.is_transformed() or tracers.jit_is_tracing():
        return _leave(offer, given, "it is under a transform or torch.jit.trace")
    if tracers.is_compiling() or any(isinstance(x, tracers.TRACING_SUBCLASSES) for x in given.tensors):
        return _traced(offer, given, batch)
    if not all(type(x) in PLAIN_TENSOR_TYPES or is_known_subclass(x) for x in given.tensors):
        return _leave(offer, given, "the kernels cannot read this tensor subclass")
    baseline = guess_baseline(given, given.query.device.type)
    # The fused operators keep a call with dropout, and DTensor has no rule for the CPU's backward one.
    if baseline == "fused" and (
        not given.dropout_p if type(given.query) in PLAIN_TENSOR_TYPES else given.query.is_cuda
    ):
        return offer.run_pytorch()
    call = as_call(given, batch, baseline)
    if (route := call.route(offer.precision)).engine == "torch":
        return _leave(offer, given, route.reason)
    return shaped_output(
        autograd.by_operator(call.x, call.tokens_first, route.precision.name), given.query, batch, baseline
    )


def _leave(offer: Offer, given: Arguments, reason: str) -> Tensor:
    """Leave a call to PyTorch.

    An unfused one gets its row in the report here, and a fused one further down.
    """
    out = offer.run_pytorch()
    if (
        offer.note
        and not given.query.is_nested
        and (only_unfused() or guess_baseline(given, out.device.type) == "unfused")
    ):
        # The row has no FLOPs, since its products are counted by themselves.
        label = label_of(given.query, given.key)
        offer.note(Counted(label, flops=0, why=f"unfused attention: {reason}", out_of_reach=False))
    return out


def _traced(offer: Offer, given: Arguments, batch: tuple[int, ...]) -> Tensor:
    """Trace a call in the form for which PyTorch has a fused operator, so the graph holds nothing of
    dotwise's."""
    device_type, wanted = given.query.device.type, offer.precision in (None, *LEVELS, *ATTENTION_SCHEMES)
    if not (wanted and tracers.is_compiling()):
        return offer.run_pytorch()
    if given.dropout_p:
        return _traced_with_dropout(offer, given, batch)
    if guess_baseline(given, device_type) == "fused":
        return offer.run_pytorch()
    x = given.operands(batch)
    query, key, value, mask = (merge_leading(x, rank=4) if x.query.ndim > 4 else x)[:4]
    if (group := query.shape[1] // key.shape[1]) != 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    plain = Arguments(query, key, value, mask, *given[4:7])
    if guess_baseline(plain, device_type) == "unfused":
        return offer.run_pytorch()
    out = plain.by_torch().clone(memory_format=torch.contiguous_format)
    return out.view(*batch, *out.shape[-2:])


def _traced_with_dropout(offer: Offer, given: Arguments, batch: tuple[int, ...]) -> Tensor:
    """Write our own operator into the graph, so that both passes drop the same weights whenever they run."""
    if tracers.is_exporting() or not all(
        type(x) in (*PLAIN_TENSOR_TYPES, *tracers.TRACING_SUBCLASSES) for x in given.tensors
    ):
        return offer.run_pytorch()
    call = as_call(given, batch, baseline := guess_baseline(given, given.query.device.type))
    request = call.request(offer.precision, given.query.device)
    # The route is sought for the example's sizes: those of the batch, the two lengths and the two head sizes.
    sizes, lengths = (
        tuple(map(tracers.example_size, x)) for x in (request.problem.batch, request.problem[1:5])
    )
    problem = Problem._make((sizes, *lengths, *request.problem[5:]))
    if find_route(request._replace(problem=problem)).engine == "torch":
        return offer.run_pytorch()
    return shaped_output(
        autograd.by_operator(call.x, call.tokens_first, DROP_IN), given.query, batch, baseline
    )


def _on_a_gpu(*arguments: Any, **options: Any) -> tuple[Attention, Attention] | None:
    """Return the forward and backward pass that a GPU would make of a call, for a forecast."""
    given = Arguments(*arguments, **options)
    if any(x.is_nested for x in given.tensors) or (batch := checked_batch(given)) is None:
        return None
    call = as_call(given, batch, guess_baseline(given, "cuda"))
    mask = given.attn_mask
    saved = Saved(given.query, given.query, given.query, mask is not None and mask.requires_grad)
    return call, Attention(call.x, saved, tokens_first=True, against=call.against)


WHOLE = Composite(_take, is_small, _on_a_gpu)
"""The drop-in's record of this operator: its hook, its test for small calls, and its forecast."""
