"""The route that a level picks for random products, beside PyTorch and other likely plans.

Run `dotwise calibrate` first to judge its rates.
"""

import random
from itertools import islice
from statistics import geometric_mean

from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.rules import MIN_K
from dotwise.tools.bench import clock
from dotwise.tools.calibrate.timing import compile_for, time_product
from scripts.sweep.products import cases, operands

PLANS, ALLOWED = 4, 1.05


def sweep(draw: random.Random, count: int) -> bool:
    clock.BURST, losses, drawn = 0.005, [], list(islice(cases(draw), count))
    # No level takes a plan for a shorter sum.
    compile_for((operands(case) for case in drawn if case[0][-1] >= MIN_K), PLANS)
    for case in drawn:
        a, b = operands(case)
        found, chosen = time_product(a, b, PLANS * (a.shape[-1] >= MIN_K)), find_route(a, b, "highest").plan
        times = {None: found.float32, **found.plans}
        best = min(times, key=times.__getitem__)
        losses.append(times[chosen] / times[best])
        if losses[-1] > ALLOWED:
            print(
                f"{case}: {chosen or 'PyTorch'} takes {losses[-1]:.2f} times as long as {best or 'PyTorch'}"
            )
    within, mean = sum(each <= ALLOWED for each in losses), geometric_mean(losses)
    print(f"Of {len(losses)}, {within} are within 5% of the best.")
    print(f"A route takes {mean:.3f} times as long in the geometric mean, and {max(losses):.2f} at worst.")
    return mean <= ALLOWED
