"""What the tests share: checks, forced plans, and awkward layouts."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

from dotwise.emulate.targets import MODELLED_TARGETS
from dotwise.hardware import devices, toolchain
from dotwise.numerics.bounds import relative_bound, underflow_bound
from dotwise.numerics.schemes import FP16X3, IEEE, SCHEMES
from dotwise.ops.gemm.arguments import is_narrow
from dotwise.ops.gemm.lookup import find_route
from dotwise.ops.gemm.pipeline import multiply
from dotwise.ops.gemm.plan import FMA_PLAN, Split, make_plan, make_streamed_specialised, with_recompute

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
GPU = next(
    (name for name, target in MODELLED_TARGETS.items() if target is devices.locate(DEVICE).target()), None
)
"""The name of the GPU at hand, if there is one and the emulator knows it."""
LARGEST = torch.finfo(torch.float32).max
INF, NAN = float("inf"), float("nan")
LOST = 1 + 2.0**-13
"""A factor that TF32 drops from small whole numbers."""


def plans_for(target, scheme=FP16X3):
    """A plan to reach each kernel, and each branch that is compiled into one."""
    presplit, streamed = (
        partial(make_plan, each, scheme) for each in (Split.BEFOREHAND, Split.ONE_IN_KERNEL)
    )
    return {
        "presplit": presplit(target),
        "recompute": with_recompute(presplit(target), target),
        "short": presplit(target, short=True),
        "small": presplit(target, small=True),
        "pointers": replace(presplit(target.without_gluon()), descriptors=False),
        "split-k": replace(presplit(target), slices=3),
        "streamed": streamed(target),
        "swapped": replace(streamed(target), swap_ab=True, descriptors=False),
        "streamed-short": streamed(target, short=True),
        "streamed-split-k": replace(streamed(target), slices=3),
        "fma": FMA_PLAN,
        "fma-split-k": replace(FMA_PLAN, slices=3),
    }


def hopper_plans_for(target, scheme=FP16X3):
    """Those of the warp-specialised streamed kernel."""
    one, both = (
        make_streamed_specialised(x, scheme, target) for x in (Split.ONE_IN_KERNEL, Split.BOTH_IN_KERNEL)
    )
    wide = partial(make_streamed_specialised, Split.ONE_IN_KERNEL, FP16X3, target)
    return {
        "hopper": one,
        "hopper-wide": with_recompute(wide(columns=256), target),
        "hopper-192-swapped": replace(wide(columns=192), swap_ab=True),
        "hopper-swapped": replace(one, swap_ab=True),
        "hopper-short": make_streamed_specialised(Split.ONE_IN_KERNEL, scheme, target, short=True),
        "hopper-both": both,
        "hopper-both-split-k": replace(both, slices=3),
    }


PLAN_NAMES = list(plans_for(toolchain.imitation.target))


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def on_oldest(*values):
    return pytest.param(*values, marks=pytest.mark.oldest_triton)


def get_plan(name, scheme=FP16X3, gluon=True):
    target = devices.locate(DEVICE).target() or toolchain.imitation.target.without_gluon()
    if not name.startswith("hopper"):
        return plans_for(target if gluon else target.without_gluon(), scheme)[name]
    if not target.has_wgmma:
        pytest.skip("needs Hopper")
    return hopper_plans_for(target, scheme)[name]


def forced(plan, a, b, precision=None):
    """The route of a @ b with that plan. If a kernel fails, the call takes its own route."""
    route = find_route(a, b, precision or plan.scheme.name, mixed=is_narrow(a, b))
    machine = find_route(a, b, plan.scheme.name, mixed=is_narrow(a, b)).machine
    given = {"engine": "triton", "reason": "the plan was given", "scheme": plan.scheme, "plan": plan}
    return replace(route, machine=machine, copy_b=False, may_mirror=False, **given)


def run_plan(plan, a, b, bias=None, out_dtype=torch.float32):
    """a @ b + bias by that plan, into memory that starts out as NaN."""
    route = forced(plan, a, b)
    result = multiply(
        route, a, b, bias, out_dtype, torch.full(route.shape, NAN, dtype=out_dtype, device=a.device)
    )
    assert route.pipelines
    return result


def built(a, b, plan):
    """The result, and the pipeline that made it."""
    route = forced(plan, a, b)
    return multiply(route, a, b), *route.pipelines.values()


def launched(pipeline):
    return [each.kernel.__name__ for each in pipeline.variant.launches.steps]


def assert_within_hosts_bound(actual, a, b, precision, may_overflow=False):
    """What `dotwise.matmul` promises at the ends of the range, where the public helpers allow for `tl_dot`.

    `may_overflow` excuses the elements at which a partial sum in float32 could overflow.
    """
    a, b, k = a.double(), b.double(), a.shape[-1]
    exact, size = a @ b, a.abs() @ b.abs()
    bound = relative_bound(SCHEMES[precision], k) * size + underflow_bound(k)
    assert actual.shape == exact.shape
    assert actual.dtype == torch.float32
    good = (exact.isfinite() & ((actual - exact).abs() <= bound)) | (actual == exact.float())
    good |= actual.isnan() & exact.isnan()
    if may_overflow:
        good |= size * (1 + relative_bound(IEEE, k)) > LARGEST
    if not good.all():
        place = tuple((~good).nonzero()[0].tolist())
        raise AssertionError(
            f"{int((~good).sum())} elements are wrong; at {place}: {actual[place].item()!r} "
            f"for {exact[place].item()!r}, with a bound of {bound[place].item():.3g}"
        )


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    bits = {2: torch.int16, 4: torch.int32}[actual.dtype.itemsize]
    assert torch.equal(actual.view(bits), expected.view(bits))


def whole(*shape, device="cpu"):
    """Small whole numbers, whose sums every precision gets exactly."""
    return torch.randint(-3, 4, shape, device=device).float().requires_grad_()


def _inside_nan(x, shape, index):
    frame = torch.full(shape, NAN, device=x.device)
    return frame[index].copy_(x)


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "offset": lambda x: _inside_nan(x, (*x.shape[:-1], x.shape[-1] + 3), (..., slice(1, -2))),
    "stepped": lambda x: _inside_nan(x, (*x.shape[:-1], 2 * x.shape[-1]), (..., slice(None, None, 2))),
}
"""The same values in other strides. Any gaps hold NaN, so a stray read shows."""


@contextmanager
def setting(level):
    """PyTorch at that level, and afterwards with every flag as it was."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    before, values = torch.get_float32_matmul_precision(), [each.fp32_precision for each in backends]
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
        for each, value in zip(backends, values, strict=True):
            each.fp32_precision = value


def assert_float32(found, a, b):
    """Hold a product to float32's bound, and then one rounding to its own dtype."""
    a, b = a.double(), b.double()
    bound = relative_bound(IEEE, a.shape[-1]) * (a.abs() @ b.abs())
    rounding = torch.finfo(found.dtype)
    allowed = bound + rounding.eps / 2 * ((a @ b).abs() + bound + rounding.tiny)
    assert ((found.double() - a @ b).abs() <= allowed).all()
