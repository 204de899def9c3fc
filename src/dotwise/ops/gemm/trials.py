"""A small product for each kernel that a level may take, with data that reach each branch of the guard.

`dotwise calibrate` runs each trial, and holds its result against float64.

A level's `fast` scheme is the one that it takes where that beats PyTorch. `trip_the_guard` plants values that
the guard must recompute.
"""

from dataclasses import replace
from functools import partial

import torch

from dotwise.numerics.schemes import LEVELS
from dotwise.ops import policy
from dotwise.ops.base import Trial
from dotwise.ops.gemm.call import Product
from dotwise.ops.gemm.plan import FMA_PLAN, Plan
from dotwise.ops.gemm.route import Route

# These are the sizes of a trial's product.
M, N, K = 136, 264, 320


def trials(device: torch.device) -> list[Trial]:
    """List a trial for each product kernel that a level may take on this device."""
    plans = {FMA_PLAN.product_kernel: FMA_PLAN}
    for scheme in dict.fromkeys(level.fast for level in LEVELS.values()):
        route = _product(device).route(scheme.name)
        for plan in policy.rank(route.choices[0].rules, scheme, route.machine):
            plans.setdefault(plan.product_kernel, plan)
    # The last has K in slices, whose sum is a kernel of its own.
    return [partial(_trial, each, device) for each in (*plans.values(), replace(FMA_PLAN, slices=2))]


def _trial(plan: Plan, device: torch.device) -> tuple[Product, Route]:
    """Return a small product, and a route that forces this plan on it."""
    call = _product(device)
    # The forced plan reads B as it lies, with no contiguous copy.
    return call, replace(call.route(plan.scheme.name), plan=plan, copy_b=False)


def _product(device: torch.device) -> Product:
    """Return a seeded product whose rows reach each branch of the guard."""
    # That module imports Triton.
    from dotwise.ops.gemm.probe import trip_the_guard
    from dotwise.ops.probing import draw_values

    generator = torch.Generator().manual_seed(0)
    a, b = draw_values((M, K), generator), draw_values((N, K), generator)
    trip_the_guard(a, b)
    return Product(a.to(device), b.to(device).T)
