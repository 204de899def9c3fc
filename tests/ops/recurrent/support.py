"""Layers to test, and their results with all gradients."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from dotwise.ops.recurrent.judge import MOST_OVER_FLOAT32, BesideFloat32

LAYERS = {
    "LSTM": lambda: nn.LSTM(24, 32),
    "projected": lambda: nn.LSTM(24, 32, 2, bidirectional=True, proj_size=16),
    "GRU": lambda: nn.GRU(24, 32, 2, bias=False, batch_first=True),
    "tanh": lambda: nn.RNN(24, 32, bidirectional=True),
    "relu": lambda: nn.RNN(24, 32, 2, nonlinearity="relu"),
}


def with_gradients(layer, x, form, call=None):
    x = x.detach().requires_grad_()
    given = {
        "batched": lambda: x,
        "unbatched": lambda: x[0],
        "packed": lambda: pack_padded_sequence(
            x, torch.tensor([2, 5, 3, 5, 1], device="cpu"), enforce_sorted=False
        ),
    }[form]()
    results = [y for y in tree_leaves((call or layer)(given)) if y is not None and y.is_floating_point()]
    return [*results, *torch.autograd.grad(sum(y.sum() for y in results), (x, *layer.parameters()))]


def assert_like_float32(found, layer, compute, *inputs):
    """Hold results to those of `compute(layer, *inputs)` on a CPU, in float64 and in float32."""
    exact, usual = (
        compute(deepcopy(layer).to("cpu", x), *(each.to("cpu", x) for each in inputs))
        for x in (torch.float64, torch.float32)
    )
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in usual]
    assert all(x.isfinite().all() for x in usual)
    assert BesideFloat32(exact, usual).errors([x.cpu() for x in found], MOST_OVER_FLOAT32).share <= 1
