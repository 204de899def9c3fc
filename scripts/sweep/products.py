"""Products of random shapes and layouts, by `dotwise.matmul` and by PyTorch."""

import random
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

import dotwise
from dotwise.numerics.bounds import relative_bound
from dotwise.numerics.schemes import IEEE
from dotwise.ops.gemm.call import Product
from scripts.sweep.tally import Tally

MOST_FLOPS, MOST_ELEMENTS = 2**38, 2**27
LAYOUTS = ("plain", "plain", "transposed", "transposed", "offset", "stepped")

Case = tuple[tuple[int, ...], str, str]


def cases(draw: random.Random) -> Iterator[Case]:
    """Draw sizes that are spread evenly in their logarithm. Two in three are multiples of 32."""
    while True:
        sizes = [int(2 ** draw.uniform(5, 15)) for _ in "mnk"]
        m, n, k = (size // 32 * 32 if draw.random() < 2 / 3 else size for size in sizes)
        batch = draw.choice((1, 1, 1, draw.randint(2, 64)))
        if 2 * batch * m * n * k <= MOST_FLOPS and batch * max(m * n, m * k, k * n) <= MOST_ELEMENTS:
            yield (batch, m, n, k), draw.choice(LAYOUTS), draw.choice(LAYOUTS)


def operand(batch: int, rows: int, columns: int, layout: str) -> Tensor:
    normal = partial(torch.randn, *[batch] * (batch > 1), device="cuda")
    if layout == "transposed":
        return normal(columns, rows).mT
    if layout == "offset":
        return normal(rows, columns + 1)[..., 1:]
    return normal(rows, 2 * columns)[..., ::2] if layout == "stepped" else normal(rows, columns)


def operands(case: Case) -> tuple[Tensor, Tensor]:
    (batch, m, n, k), first, second = case
    return operand(batch, m, k, first), operand(batch, k, n, second)


def check(case: Case) -> float:
    a, b = operands(case)
    call = Product(a, b)
    return call.judge(quick=False).errors(dotwise.matmul(a, b), relative_bound(IEEE, a.shape[-1])).share


def time(case: Case, tally: Tally) -> None:
    a, b = operands(case)
    ways = ((nullcontext, partial(each, a, b)) for each in (torch.matmul, dotwise.matmul))
    tally.time(str(case), dotwise.explain(a, b).scheme is not None, *ways)
