"""The rates at which the product's cost model comes nearest to measured times.

A card's rates are the FLOP/s of one SM in each format, and its share of the memory's bytes a second.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import log, sqrt

from dotwise.hardware import Rates, devices
from dotwise.ops.gemm import cost
from dotwise.tools.calibrate.timing import Timing

OVERRATED = 0.9
"""The share of products on which PyTorch's kernel is to be slower than estimated. A route takes it at its
best, so that a close call is left to it."""
PRECISION = 1.001
"""The search ends when its steps scale a rate by less than this."""


def fit(timings: Sequence[Timing], sms: int) -> Rates:
    """Fit the float16 and memory rates to our plans' times, and the other two to PyTorch's."""

    def of_plans(rates: Rates) -> float:
        return sum(
            abs(log(cost.plan_time(each.problem, plan, rates, sms) / seconds))
            for each in timings
            for plan, seconds in each.plans.items()
        )

    def of_torch(rates: Rates) -> float:
        excesses = [
            log(cost.torch_time(each.problem, rates, sms, tf32) / seconds)
            for each in timings
            for tf32, seconds in ((False, each.float32), (True, each.tf32))
        ]
        # This is the quantile loss, which is least when that share of the estimates is too low.
        return sum(max(OVERRATED * each, (OVERRATED - 1) * each) for each in excesses)

    rates = _descend(of_plans, replace(devices.usual_card("sm_90").rates, sms=sms), "fp16", "memory")
    # From below: where memory bounds every estimate, a higher rate changes nothing.
    return _descend(of_torch, replace(rates, fp32=rates.memory, tf32=rates.memory), "fp32", "tf32")


def _descend(loss: Callable[[Rates], float], rates: Rates, *names: str) -> Rates:
    """Lower the loss by scaling one of the named rates at a time, in ever smaller steps."""
    step = 2.0
    while step > PRECISION:
        moved = (replace(rates, **{x: getattr(rates, x) * by}) for x in names for by in (step, 1 / step))
        best = min((rates, *moved), key=loss)
        rates, step = best, sqrt(step) if best is rates else step
    return rates
