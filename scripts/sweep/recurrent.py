"""A training step of random recurrent layers, under the drop-in and by cuDNN with TF32 off and on."""

import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import dotwise
from dotwise.ops.recurrent.arguments import parse
from dotwise.ops.recurrent.call import Backward, Recurrent
from dotwise.ops.recurrent.whole import as_call
from scripts.sweep.tally import Tally

MOST_WORK = 2**33
UNITS = [16, 32, 50, 64, 100, 128, 128, 192, 256, 256, 300, 384, 512, 512, 650, 768, 1024, 1500]
JUDGED_STEPS = 12
"""The check takes only so many steps, since the judge runs them one by one."""


class Case(NamedTuple):
    cell: str
    steps: int
    batch: int
    inputs: int
    units: int
    layers: int
    bidirectional: bool
    projection: int
    is_packed: bool


def cases(draw: random.Random) -> Iterator[Case]:
    """Draw steps and batches that are spread evenly in their logarithm."""
    while True:
        cell, units = draw.choice(["LSTM", "LSTM", "GRU", "GRU", "RNN"]), draw.choice(UNITS)
        steps, batch, layers = (
            int(2 ** draw.uniform(2, 8)),
            int(2 ** draw.uniform(0, 10)),
            draw.choice((1, 1, 2)),
        )
        projection = units // 2 * (cell == "LSTM" and draw.random() < 0.15)
        sizes = steps, batch, draw.choice((units, 40, 300)), units, layers
        if steps * batch * units**2 * layers <= MOST_WORK:
            yield Case(cell, *sizes, draw.random() < 0.3, projection, draw.random() < 0.2)


def build(case: Case) -> tuple[nn.RNNBase, Tensor | PackedSequence]:
    options = {"bidirectional": case.bidirectional} | (
        {"proj_size": case.projection} if case.projection else {}
    )
    layer = getattr(nn, case.cell)(case.inputs, case.units, case.layers, device="cuda", **options)
    x = torch.randn(case.steps, case.batch, case.inputs, device="cuda")
    lengths = torch.linspace(case.steps, case.steps / 4, case.batch).long()
    return layer, pack_padded_sequence(x, lengths) if case.is_packed else x


def call_of(case: Case, layer: nn.RNNBase, x: Tensor | PackedSequence) -> Recurrent:
    sizes = [case.projection or case.units, case.units][: 1 + (case.cell == "LSTM")]
    states = [
        torch.randn(case.layers * (1 + case.bidirectional), case.batch, x, device="cuda") for x in sizes
    ]
    rest = states, list(layer.parameters()), True, case.layers, 0.0, True, case.bidirectional
    return as_call(parse(layer.mode.lower(), *((*x[:2], *rest) if case.is_packed else (x, *rest, False))))


def check(case: Case) -> float:
    """Check both passes at "highest" with cuDNN's TF32 on, where every layer is ours."""
    case = case._replace(steps=min(case.steps, JUDGED_STEPS))
    call, shares = call_of(case, *build(case)), []
    with torch.no_grad():
        for _ in range(2):
            route, count = call.route("highest"), 1 + len(call.given.states)
            results = call.run(route)
            shares.append(call.judge(quick=True).errors(results, call.bound(route)).share)
            grads = [torch.randn_like(x) for x in results[:count]]
            call.backward = Backward(results[count:], grads, [True] * len(call.given.tensors))
    return max(shares)


def time(case: Case, tally: Tally) -> None:
    layer, x = build(case)

    def step() -> object:
        output = layer(x)[0]
        output = output.data if case.is_packed else output
        return torch.autograd.grad(output, list(layer.parameters()), output.detach())

    for tf32 in (False, True):
        flags = partial(torch.backends.cudnn.flags, True, allow_tf32=tf32)
        with flags():
            routed = call_of(case, layer, x).route(None).plan is not None
            tally.time(f"{case}, {tf32=}", routed, (flags, step), (dotwise.enabled, step))
