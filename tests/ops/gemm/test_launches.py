"""From a plan to launches: how many kernels are compiled, and what they are called."""

import pytest

from dotwise.hardware import TARGETS, Gpu
from dotwise.numerics.schemes import FP16X3, LEVELS
from dotwise.ops.gemm.problem import describe
from dotwise.ops.gemm.route import route_problem
from dotwise.runtime.machine import Machine
from dotwise.runtime.shapes import Strided

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.oldest_triton]

H100 = Machine("cuda:0", Gpu(TARGETS["sm_90"], 132))
HEIGHTS = [*range(1, 300), *range(300, 100_000, 97)]
SPLIT, GUARD = "dotwise_split[fp16x3]", "dotwise_guard[fp16x3]"
LARGE = "dotwise_presplit_specialised[fp16x3, 128x128x64]"


def kernels_over_all_heights(route):
    """The name of each distinct binary that M x 768 @ 768 x 3072 launches on an H100, for any M."""
    from dotwise.ops.gemm.launches import Job

    found = {}
    for m in HEIGHTS:
        problem = describe(Strided((m, 768), (768, 1)), Strided((768, 3072), (1, 768)))
        if plan := route(problem).plan:
            steps = Job(problem, plan, (m, 3072)).launches().steps
            assert {each.name for each in steps} == plan.kernels
            found |= {each.binary_key: each.name for each in steps}
    return sorted(found.values())


def test_one_split_one_product_and_one_guard_serve_a_scheme_for_every_m():
    assert kernels_over_all_heights(lambda x: route_problem(x, FP16X3, H100)) == [GUARD, LARGE, SPLIT]


def test_a_level_adds_its_small_tiles_and_for_a_few_heights_the_streamed_kernel():
    found = kernels_over_all_heights(lambda x: route_problem(x, LEVELS["highest"], H100, "ieee", True))
    guard, streamed = "dotwise_guard[fp16x3, recompute]", "dotwise_streamed_specialised[fp16x3, 128x192x64]"
    # The streamed kernel takes either operand, and its split pass the other.
    small = "dotwise_presplit[fp16x3, 64x64x64]"
    assert found == [guard, guard, small, LARGE, SPLIT, SPLIT, streamed, streamed]
