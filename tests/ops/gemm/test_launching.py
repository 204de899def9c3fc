"""The warp-specialised kernel and the direct launches, beside the plain kernel and Triton's launcher."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import dotwise
from dotwise.numerics.schemes import FP16X1, FP16X3
from tests.support import DEVICE, assert_same_bits, built, get_plan, run_plan

pytestmark = pytest.mark.gpu


@pytest.fixture
def hopper():
    if get_plan("presplit").specialised is None:
        pytest.skip("needs Hopper")


@pytest.mark.parametrize(
    ("name", "scheme"), [("presplit", FP16X3), ("short", FP16X3), ("split-k", FP16X3), ("presplit", FP16X1)]
)
@pytest.mark.parametrize("shapes", [[(3, 1301, 333), (333, 2050)], [(5, 300, 64), (5, 64, 1)]], ids=str)
def test_the_specialised_kernel_has_the_plain_ones_bits(hopper, name, scheme, shapes):
    (a, b), plan = (torch.randn(shape, device=DEVICE) for shape in shapes), get_plan(name, scheme)
    result, pipeline = built(a, b, plan)
    assert pipeline.specialised
    assert pipeline.direct
    assert_same_bits(result, run_plan(replace(plan, specialised=None), a, b))


def test_the_plain_kernel_stands_in_where_gluon_fails(hopper, monkeypatch):
    a, b = torch.randn(2, 200, 200, device=DEVICE)
    expected, _ = built(a, b, get_plan("presplit"))
    monkeypatch.setattr("dotwise.runtime.pipeline._gluon_failed", False)
    monkeypatch.delattr("dotwise.ops.gemm.kernels.presplit_specialised.shared_layout")
    result, pipeline = built(a, b, get_plan("presplit"))
    assert not pipeline.specialised
    assert_same_bits(result, expected)


@pytest.mark.parametrize("name", ["presplit", "small", "streamed-split-k"])
def test_a_profiler_of_tritons_sees_every_launch_and_the_same_bits(monkeypatch, name):
    import triton

    (a, b), seen = torch.randn(2, 200, 200, device=DEVICE), []
    a[0, 0], b[0] = 1e20, 0
    expected = run_plan(get_plan(name), a, b)
    monkeypatch.setattr(
        triton.knobs.runtime.launch_enter_hook, "calls", [lambda data: seen.append(data.get()["name"])]
    )
    assert_same_bits(run_plan(get_plan(name), a, b), expected)
    assert seen[0] == "dotwise_split"
    assert len(seen) == 2 + (name != "small")


def test_new_threads_share_one_pipeline_on_streams_of_their_own():
    pairs = torch.randn(4, 2, 256, 256, device=DEVICE)
    expected = [dotwise.matmul(a, b, precision="fp16x3") for a, b in pairs]
    torch.cuda.synchronize()

    def work(place):
        results = [dotwise.matmul(*pairs[place], precision="fp16x3")]
        with torch.cuda.stream(torch.cuda.Stream()):
            results += [dotwise.matmul(*pairs[place], precision="fp16x3") for _ in range(200)]
        torch.cuda.synchronize()
        return all(torch.equal(each, expected[place]) for each in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
