"""What only a GPU shows: levels, cuSOLVER's panels, the second stream and graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import linalg

import dotwise
from dotwise.ops.linalg import cases, cusolver
from dotwise.ops.linalg.lstsq import LEAST_SQUARES
from dotwise.ops.linalg.lu import LU
from dotwise.ops.linalg.qr import QR
from dotwise.ops.linalg.svd import SVD
from tests.ops.linalg.support import BLOCKED, assert_product, definite, unpacked
from tests.support import DEVICE, assert_same_bits, setting

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("fast")
@pytest.mark.parametrize("kind", BLOCKED)
def test_a_large_call_is_routed_whatever_the_flags_with_no_larger_residual(taken, kind):
    call = cases._call(*cases._load(kind, 12288 if kind is LU else 8192, 1e4, DEVICE))
    judge, theirs = call.judge(quick=True), call.run_pytorch()
    with setting("medium"), dotwise.enabled("medium"):
        ours = call.run_pytorch()
    assert taken[-1] == (kind.name, "fp16x3")
    bound = call.bound(call.route(None))
    ours, theirs = judge.errors(ours, bound), judge.errors(theirs, bound)
    assert ours.normwise <= theirs.normwise
    assert ours.share <= 1


def everything(a):
    lower, (lu, pivots, _) = linalg.cholesky_ex(a)[0], linalg.lu_factor_ex(a.flip(0))
    return lower, lu, pivots, torch.cholesky_solve(a, lower), linalg.lu_solve(lu, pivots, a)


def test_the_host_never_waits_and_the_bits_repeat_on_any_stream():
    a = definite(DEVICE, 1024)
    assert cusolver.is_available() or torch.version.hip
    with dotwise.enabled("fp16x3"):
        first = everything(a)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            everything(a)
            stream.synchronize()
            # cuSOLVER's own waits would escape PyTorch's check. They would outlast this.
            torch.cuda._sleep(2 * 10**9)
            (asleep := torch.cuda.Event()).record()
            second = linalg.lu_factor_ex(a[:512, :512])
            assert not asleep.query()
            torch.cuda.set_sync_debug_mode("error")
            try:
                second = everything(a)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
    for x, y in zip(first, second, strict=True):
        assert_same_bits(x, y)


def test_a_graph_replays_on_new_data():
    a = definite(DEVICE, 1024)
    with dotwise.enabled("fp16x3"):
        with torch.cuda.stream(torch.cuda.Stream()):
            everything(a)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            lower, lu, pivots, *_ = everything(a)
    scales = 2.0 ** torch.randint(-20, 20, (1024,), device=DEVICE)
    a.copy_(definite(DEVICE, 1024) * scales * scales[:, None])
    graph.replay()
    assert_product(a, lower, lower.mT)
    assert_product(a.flip(0), *unpacked(lu, pivots))


def test_a_compiled_function_gets_the_strides_that_it_expects(taken):
    def solved(a):
        return torch.cholesky_solve(a * 2, linalg.cholesky_ex(a)[0]) + 1

    a = definite(DEVICE, 512)
    with dotwise.enabled("fp16x3"):
        assert_same_bits(torch.compile(solved)(a), solved(a))
    assert len(taken) == 4


def test_the_first_lu_of_a_process_may_be_inside_a_graph():
    program = """
import torch, dotwise
dotwise.enable("fp16x3")
a, graph = torch.randn(1024, 1024, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = torch.linalg.lu_factor_ex(a)[0]
graph.replay()
assert torch.equal(captured, torch.linalg.lu_factor_ex(a)[0])
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_threads_on_streams_of_their_own_get_the_same_bits(fast):
    a, b = torch.randn(9000, 9000, device=DEVICE), torch.randn(9000, 4, device=DEVICE)

    def solve(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [linalg.solve(a, b).cpu() for _ in range(5)]

    with dotwise.enabled(), ThreadPoolExecutor(3) as pool:
        expected = linalg.solve(a, b).cpu()
        assert [torch.equal(x, expected) for each in pool.map(solve, range(3)) for x in each] == [True] * 15


@pytest.mark.usefixtures("fast")
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (QR, (32, 512, 512)),
        (QR, (60000, 256)),
        (SVD, (512, 512)),
        (SVD, (8, 200, 96)),
        (LEAST_SQUARES, (50000, 256)),
    ],
    ids=str,
)
def test_a_level_takes_a_large_decomposition_whatever_the_flags_with_less_error(taken, kind, shape):
    call = cases._call(*cases._load_of_rank(kind, shape, shape[-1], DEVICE))
    judge, theirs = call.judge(quick=True), call.run_pytorch()
    with setting("medium"), dotwise.enabled():
        ours = call.run_pytorch()
    assert taken == [(kind.name, "fp16x3")]
    assert [x.stride() for x in ours] == [x.stride() for x in theirs]
    ours, theirs = (judge.errors(x, call.bound(call.route(None))) for x in (ours, theirs))
    assert (ours.normwise <= theirs.normwise, ours.share <= 1) == (True, True)


@pytest.mark.parametrize("shape", [(301, 260), (2, 270, 260), (1100, 260)], ids=str)
def test_qr_never_waits_for_the_host(shape):
    a = torch.randn(shape, device=DEVICE)
    with dotwise.enabled("fp16x3"):
        first = linalg.qr(a)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = linalg.qr(a)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
