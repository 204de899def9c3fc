import pytest
import torch

from dotwise.hardware import TARGETS, Gpu
from dotwise.numerics.schemes import FP16X3, LEVELS
from dotwise.ops.gemm.problem import Epilogue, Layout, describe
from dotwise.ops.gemm.route import Machine, route_level, route_scheme

pytestmark = pytest.mark.usefixtures("kernels")

H100 = Machine("cuda:0", Gpu(TARGETS["sm_90"], 132))
HEIGHTS = [*range(1, 300), *range(300, 100_000, 97)]


def kernels_over_all_heights(route):
    """What is compiled into each distinct kernel that M x 768 @ 768 x 3072 needs, for any M."""
    from dotwise.ops.gemm.launches import schedule
    from dotwise.runtime.launch import Constant, _map

    def compiled_in(_, leaf):
        return leaf if isinstance(leaf, Constant) else (leaf.type, leaf.divisor)

    found = set()
    for m in HEIGHTS:
        problem = describe(Layout((m, 768), (768, 1)), Layout((768, 3072), (1, 768)))
        if plan := route(problem).plan:
            steps = schedule(problem, plan, torch.float16, torch.float32, Epilogue(), (True, True))
            launches = filter(None, (steps.split, steps.product, steps.reduce))
            found |= {_map(compiled_in, launch.buffers + launch.fixed) for launch in launches}
    return found


def test_one_split_and_one_product_kernel_serve_a_scheme_for_every_m():
    assert len(kernels_over_all_heights(lambda problem: route_scheme(problem, FP16X3, H100))) == 2


def test_a_level_needs_one_more_for_its_small_tiles():
    level = LEVELS["highest"]
    assert len(kernels_over_all_heights(lambda problem: route_level(problem, level, H100, "ieee", True))) == 3
