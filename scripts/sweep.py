"""Time `dotwise.matmul` beside PyTorch on random shapes and layouts, and hold each result to its bound.

    python scripts/sweep.py

It exits with 1 if any is slower by more than both 5% and 10 microseconds.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor

import dotwise
from dotwise.tools.bench import clock
from dotwise.tools.bench.report import too_slow

COUNT, MOST_FLOPS, MOST_ELEMENTS = 200, 2**38, 2**27
LAYOUTS = ("plain", "plain", "transposed", "transposed", "offset", "stepped")

Case = tuple[tuple[int, ...], str, str]


def cases() -> Iterator[Case]:
    """Sizes are spread evenly in their logarithm, and two in three are multiples of 32."""
    draw, found = random.Random(2), 0
    while found < COUNT:
        sizes = [int(2 ** draw.uniform(5, 15)) for _ in "mnk"]
        m, n, k = (size // 32 * 32 if draw.random() < 2 / 3 else size for size in sizes)
        batch = draw.choice((1, 1, 1, draw.randint(2, 64)))
        if 2 * batch * m * n * k <= MOST_FLOPS and batch * max(m * n, m * k, k * n) <= MOST_ELEMENTS:
            found += 1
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


def main() -> None:
    clock.BURST, speedups, slower = 0.01, [], 0
    for case in cases():
        a, b = operands(case)
        dotwise.testing.assert_matmul_close(dotwise.matmul(a, b), a, b, precision="highest")
        ways: list[clock.Way] = [
            (nullcontext, partial(each, a, b)) for each in (torch.matmul, dotwise.matmul)
        ]
        theirs, ours = (1e6 * each for each in clock.alternate(ways, a.device, rounds=3))
        scheme = dotwise.explain(a, b).scheme
        speedups += [theirs / ours] * bool(scheme)
        if too_slow(ours, theirs):
            slower += 1
            print(f"{case}: {ours:.1f} us by {scheme or 'PyTorch'}, for {theirs:.1f}")
    print(f"Of {COUNT}, all are within the bound, {slower} too slow, and {len(speedups)} routed.")
    if speedups:
        print(
            f"Their speed-up: {min(speedups):.2f} at least, and {geometric_mean(speedups):.2f} in the mean."
        )
    sys.exit(bool(slower))


if __name__ == "__main__":
    main()
