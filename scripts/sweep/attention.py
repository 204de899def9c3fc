"""Random calls of attention, by dotwise's function and by PyTorch's, in inference and in training."""

import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dotwise
from dotwise.ops.attention.arguments import Arguments
from dotwise.ops.attention.lookup import find_decision
from scripts.sweep.tally import Tally
from tests.ops.attention.support import shares

MOST_SCORES, MOST_VALUES, JUDGED_SCORES = 2**29, 2**26, 2**24
SIZES = [
    (16, 16),
    (32, 32),
    (32, 32),
    *[(64, 64)] * 4,
    (80, 80),
    (128, 128),
    (128, 128),
    (192, 128),
    (256, 256),
]
KINDS = ["", "", "causal", "causal", "padding", "bias", "dropout"]
"""The last three are drawn for heads of 32, 64 and 128, since each pair of size and kind compiles kernels."""


class Case(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    kind: str


def cases(draw: random.Random) -> Iterator[Case]:
    """Draw sizes that are spread evenly in their logarithm. Two in three lengths are multiples of 32."""

    def length() -> int:
        tokens = int(2 ** draw.uniform(5, 13.5))
        return tokens // 32 * 32 if draw.random() < 2 / 3 else tokens

    while True:
        batch, key_heads, group = (
            int(2 ** draw.uniform(0, 8)),
            draw.choice((1, 2, 4, 8, 12)),
            draw.choice((1, 1, 1, 4)),
        )
        queries, sizes = length(), draw.choice(SIZES)
        keys = queries if draw.random() < 2 / 3 else length()
        kind = draw.choice(KINDS if sizes[0] in (32, 64, 128) else KINDS[:4])
        heads = batch * key_heads * group
        if heads * queries * keys <= MOST_SCORES and heads * max(queries, keys) * sizes[0] <= MOST_VALUES:
            yield Case(batch, key_heads * group, key_heads, queries, keys, *sizes, kind)


def operands(case: Case) -> tuple[list[Tensor], dict[str, Any]]:
    def normal(tokens: int, heads: int, size: int) -> Tensor:
        return torch.randn(case.batch, tokens, heads, size, device="cuda").transpose(1, 2)

    tensors = [
        normal(case.queries, case.heads, case.size),
        normal(case.keys, case.key_heads, case.size),
        normal(case.keys, case.key_heads, case.value_size),
    ]
    if case.kind == "bias":
        tensors.append(torch.randn(1, case.heads, case.queries, case.keys, device="cuda"))
    if case.kind == "padding":
        tensors.append(torch.rand(case.batch, 1, 1, case.keys, device="cuda") < 0.9)
    options = {"is_causal": case.kind == "causal", "dropout_p": 0.1 * (case.kind == "dropout")}
    return tensors, options | {"enable_gqa": case.heads != case.key_heads}


def step(
    attend: Callable[..., Tensor], tensors: list[Tensor], training: bool, **options: Any
) -> Callable[[], Any]:
    if not training:
        return partial(attend, *tensors, **options)
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    wanted, grad = [x for x in leaves if x.requires_grad], torch.randn_like(attend(*tensors, **options))
    return lambda: torch.autograd.grad(attend(*leaves, **options), wanted, grad)


def is_routed(tensors: list[Tensor], training: bool, options: dict[str, Any]) -> bool:
    given = Arguments(
        *(x.detach().requires_grad_(training and x.is_floating_point()) for x in tensors), **options
    )
    return find_decision(given, None).route is not None


def check(case: Case) -> float:
    tensors, options = operands(case)
    for training in (False, True):
        step(dotwise.scaled_dot_product_attention, tensors, training, **options)()
    return max(shares("fp16x3", tensors, scores=JUDGED_SCORES, **options))


def time(case: Case, tally: Tally) -> None:
    tensors, options = operands(case)
    attends = torch.nn.functional.scaled_dot_product_attention, dotwise.scaled_dot_product_attention
    for training in (False, True):
        ways = ((nullcontext, step(each, tensors, training, **options)) for each in attends)
        tally.time(f"{case}, {training=}", is_routed(tensors, training, options), *ways)
