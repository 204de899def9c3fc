"""Time a product by PyTorch's kernel, and by each of our plans that might be the fastest.

A `Job` is a plan with its problem.
"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dotwise.numerics.schemes import FP16X3
from dotwise.ops import policy
from dotwise.ops.gemm import pipeline
from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.plan import Plan
from dotwise.ops.gemm.problem import NO_ADDITION, Problem
from dotwise.ops.gemm.route import Route
from dotwise.tools.bench.clock import Way, time_in_turns, torch_set_to

SHAPES = (
    *((n, n, n) for n in (2048, 4096, 6144)),
    (8192, 3072, 768),
    (8192, 768, 3072),
    (1024, 4096, 8192),
    (768, 768, 32768),
    (128, 16384, 4096),
    (131072, 128, 512),
    (128, 128, 262144),
)
"""M, N and K. The first are bound by arithmetic, and the last by memory. Each takes under 1 GB."""
# These are the number of timed rounds, and the number of plans that are timed for each product.
ROUNDS, PLANS = 3, 2


class Timing(NamedTuple):
    """The seconds of one product in a loop, by PyTorch and by each plan."""

    problem: Problem
    float32: float
    tf32: float
    plans: dict[Plan, float]


def operands(shape: tuple[int, int, int], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the operands of `a @ b.T` and of `a @ b`."""
    m, n, k = shape
    a, b = torch.randn(m, k, device=device), torch.randn(n, k, device=device)
    yield a, b.T
    yield a, b.view(k, n)


def compile_for(pairs: Iterable[tuple[Tensor, Tensor]], count: int = PLANS) -> None:
    """Compile side by side all that `time_product` will launch on these operands of one GPU."""
    # These import Triton.
    from dotwise.ops.gemm.launches import Job
    from dotwise.runtime import compiling

    launches, device = list[Any](), 0
    for a, b in pairs:
        (route, problem, plans), device = _likeliest(a, b, count), a.get_device()
        launches += (each for plan in plans for each in Job(problem, plan, route.shape).launches().steps)
    compiling.compile_all(launches, device)


def time_product(a: Tensor, b: Tensor, count: int = PLANS) -> Timing:
    """Time a product by PyTorch, and by the `count` plans that are estimated fastest."""
    route, problem, plans = _likeliest(a, b, count)
    ways: list[Way] = [(partial(torch_set_to, x), partial(torch.matmul, a, b)) for x in ("highest", "high")]
    ways += [
        (nullcontext, partial(pipeline.run, replace(route, plan=x), a, b, NO_ADDITION, torch.float32, None))
        for x in plans
    ]
    float32, tf32, *ours = time_in_turns(ways, a.device, ROUNDS)
    return Timing(problem, float32, tf32, dict(zip(plans, ours, strict=True)))


def _likeliest(a: Tensor, b: Tensor, count: int) -> tuple[Route, Problem, list[Plan]]:
    """Return the plans that are estimated fastest. A card without rates is taken to be like an H100."""
    route = find_route(a, b, FP16X3.name)
    assert route.problem is not None
    return route, route.problem, policy.rank(route.choices[0].rules, FP16X3, route.machine)[:count]
