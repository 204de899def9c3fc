"""The warp-specialised kernel and the direct launches, beside the plain kernel and Triton's launcher."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dotwise
from dotwise.numerics.schemes import FP16X1, FP16X3
from dotwise.ops.gemm.lookup import find_route
from dotwise.runtime.fallback import forget_routes
from tests.support import DEVICE, assert_same_bits, built, get_plan, launched, run_plan

pytestmark = pytest.mark.gpu


@pytest.fixture
def hopper():
    if not get_plan("presplit").warp_specialised:
        pytest.skip("needs Hopper")


@pytest.mark.parametrize(
    ("name", "scheme"), [("presplit", FP16X3), ("short", FP16X3), ("split-k", FP16X3), ("presplit", FP16X1)]
)
@pytest.mark.parametrize("shapes", [[(3, 1301, 333), (333, 2050)], [(5, 300, 64), (5, 64, 1)]], ids=str)
def test_the_specialised_kernel_has_the_plain_ones_bits(hopper, name, scheme, shapes):
    (a, b), plan = (torch.randn(shape, device=DEVICE) for shape in shapes), get_plan(name, scheme)
    result, pipeline = built(a, b, plan)
    assert "dotwise_presplit_specialised" in launched(pipeline)
    assert pipeline.variant.direct
    assert_same_bits(result, run_plan(get_plan(name, scheme, gluon=False), a, b))


def test_the_plain_kernel_stands_in_where_gluon_fails_and_only_there(hopper, lenient, monkeypatch):
    a, b = torch.randn(2, 200, 200, device=DEVICE)
    expected = dotwise.matmul(a, b, precision="fp16x3")
    monkeypatch.setitem(sys.modules, "dotwise.ops.gemm.kernels.presplit_specialised", None)
    forget_routes()
    with pytest.warns(RuntimeWarning, match=r"presplit_specialised.* could not be built \(ModuleNotFound"):
        assert_same_bits(dotwise.matmul(a[:100], b, precision="fp16x3"), expected[:100])
    assert "could not be built" in dotwise.explain(a, b, precision="fp16x3").reason
    assert_same_bits(dotwise.matmul(a, b, precision="fp16x3"), expected)
    skinny = torch.empty(32768, 4096, device=DEVICE), torch.empty(4096, 128, device=DEVICE)
    assert find_route(*skinny, "highest").plan.warp_specialised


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


NEW_THREADS = """
import threading, torch, triton, dotwise
a, b = torch.randn(2, 4096, 4096, device="cuda")
expected, same = dotwise.matmul(a, b), []
# With memory in PyTorch's cache, nothing gives a new thread a context before dotwise needs one.
spare = [torch.empty_like(a) for _ in range(6)]
del spare
for rows, hooks in ((3968, []), (3968, []), (3840, [lambda _: None]), (3840, [lambda _: None])):
    triton.knobs.runtime.launch_enter_hook.calls = hooks
    work = lambda: same.append(torch.equal(dotwise.matmul(a[:rows], b), expected[:rows]))
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
assert same == [True] * 4, same
"""


def test_a_new_threads_first_act_can_be_a_new_shape_or_an_old_one_by_either_launcher(fast):
    subprocess.run([sys.executable, "-c", NEW_THREADS], check=True)


def test_a_triton_newer_than_the_table_launches_for_itself_with_the_same_bits(monkeypatch):
    a, b = torch.randn(2, 200, 200, device=DEVICE)
    expected, _ = built(a, b, get_plan("presplit"))
    monkeypatch.setattr("dotwise.hardware.toolchain.table_version", lambda: (99, 0))
    forget_routes()
    result, pipeline = built(a, b, get_plan("presplit"))
    assert not pipeline.variant.direct
    assert_same_bits(result, expected)


def test_a_first_compile_is_silent_and_gives_the_same_bits_whatever_tritons_default_for_fusion(tmp_path):
    program = """
import torch, dotwise, warnings
torch.manual_seed(0)
a, b, c = torch.randn(3, 200, 200, device="cuda")
warnings.simplefilter("error")
with dotwise.enabled("fp16x3"):
    print(torch.addmm(c, a, b, alpha=0.3, beta=0.7).view(torch.int32).sum().item())
"""
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path / str(len(extra)))} | extra,
            stdout=subprocess.PIPE,
        )
        for extra in ({}, {"TRITON_DEFAULT_FP_FUSION": "0"})
    ]
    outputs = [each.communicate()[0] for each in runs]
    assert [each.returncode for each in runs] == [0, 0]
    assert outputs[0] == outputs[1]
