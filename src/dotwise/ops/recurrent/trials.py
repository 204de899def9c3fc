"""The recurrent layers by which `dotwise calibrate` tries the kernels.

A trial gives one call and its route, and its result is held against float64.
"""

from functools import partial

import torch

from dotwise.ops.base import Route, Trial
from dotwise.ops.recurrent.arguments import Arguments, describe_problem
from dotwise.ops.recurrent.call import Backward, Recurrent

STEPS, BATCH, UNITS = 3, 20, 72


def trials(device: torch.device) -> list[Trial]:
    """List a forward and a backward pass of a small LSTM."""
    return [partial(_trial, device, each) for each in (False, True)]


def _trial(device: torch.device, backward: bool) -> tuple[Recurrent, Route]:
    """Return a small LSTM's forward or backward pass, with its route at `fp16x3`."""
    torch.manual_seed(0)
    normal = partial(torch.randn, device=device)
    x, states, weights = normal(STEPS, BATCH, UNITS), normal(2, 1, BATCH, UNITS), normal(2, 4 * UNITS, UNITS)
    given = Arguments(
        "lstm",
        x,
        batch_sizes=None,
        states=states.unbind(),
        parameters=(weights / UNITS).unbind(),
        has_biases=False,
        layers=1,
        dropout=0,
        is_training=True,
        is_bidirectional=False,
    )
    problem = describe_problem(given)
    assert problem is not None
    call = Recurrent(given, problem, is_saving=True)
    if backward:
        output, hidden, cell, *saved = call.run(call.route("fp16x3"))
        grads = [normal(each.shape) for each in (output, hidden, cell)]
        call.backward = Backward(saved, grads, wanted=[True] * len(given.tensors))
    return call, call.route("fp16x3")
