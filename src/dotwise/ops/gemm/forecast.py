"""What a product would take on a card, wherever its tensors are."""

from torch import Tensor

from dotwise.hardware import Gpu
from dotwise.ops.base import Forecast
from dotwise.ops.gemm import cost
from dotwise.ops.gemm.lookup import ROUTED, find_route_on
from dotwise.ops.gemm.problem import Strided, describe
from dotwise.runtime.compat import storage
from dotwise.runtime.cost import DROP_IN, HANDING_BACK, TWO_LAUNCHES


def forecast(
    a: Tensor, b: Tensor, biased: bool, precision: str | None, gpu: Gpu, reason: str | None
) -> Forecast:
    """With a `reason`, the product is left to PyTorch."""
    rates, processors = gpu.target.rates, gpu.processors
    assert rates is not None
    if a.dtype not in ROUTED or not a.numel() * b.numel():
        problem = describe(Strided(a.shape, a.stride()), Strided(b.shape, b.stride()))
        seconds = cost.torch_time_in(a.dtype.itemsize, problem, rates, processors)
        return Forecast(None, reason or "there is nothing to multiply", HANDING_BACK, seconds, seconds)

    route = find_route_on(a, b, precision, gpu)
    assert route.problem is not None
    theirs = cost.torch_time(route.problem, rates, processors, tf32=route.request.setting == "tf32")
    if reason or route.plan is None:
        return Forecast(None, reason or route.reason, HANDING_BACK, theirs, theirs)
    plan = route.mirrored.plan if route.mirrored and not biased and storage.begin_alike(a, b) else route.plan
    assert plan is not None
    time = cost.plan_time if plan.scheme.format.narrow else cost.plain_plan_time
    ours = time(route.problem.gathered(plan.gathered), plan, rates, processors)
    return Forecast(
        route.scheme, route.reason, DROP_IN + TWO_LAUNCHES, ours + route.machine.detour - DROP_IN, theirs
    )
