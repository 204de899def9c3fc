import subprocess
import sys
import threading

import pytest
import torch

import dotwise
from dotwise.ops.gemm.aten import RANKS
from tests.machines import amd, nvidia
from tests.support import assert_same_bits, setting

pytestmark = pytest.mark.usefixtures("cpu")

X = torch.tensor([[1 + 2.0**-11 + 2.0**-12, 0]])
SEEN = {1.0: "tf32", 1 + 2.0**-10: "tf32rn", X[0, 0].item(): None}


def in_force():
    return SEEN[(X @ torch.ones(2, 1)).item()]


def registrations():
    return [torch._C._dispatch_dump(f"aten::{name}") for name in (*RANKS, "mm.out", "addmm_")]


def test_enable_can_be_repeated_and_disable_leaves_nothing():
    before = registrations()
    dotwise.disable()
    for precision in ("tf32", "tf32", "tf32rn"):
        dotwise.enable(precision)
        assert in_force() == precision
    assert registrations() != before
    dotwise.disable()
    assert (in_force(), registrations()) == (None, before)


def test_scopes_nest_and_are_restored_after_an_exception():
    dotwise.enable("tf32")
    with pytest.raises(KeyError), dotwise.enabled("tf32rn"):  # noqa: PT012
        with dotwise.enabled():
            assert in_force() is None
        assert in_force() == "tf32rn"
        dotwise.disable()
        assert in_force() is None
        raise KeyError
    assert in_force() == "tf32"


def test_a_decorated_function_can_recurse_and_be_called_again():
    @dotwise.enabled("tf32")
    def probe(depth):
        return [*(probe(depth - 1) if depth else []), in_force()]

    assert (probe(1), in_force(), probe(0)) == (["tf32"] * 2, None, ["tf32"])


def test_scopes_that_end_out_of_order_leave_it_off():
    first, second = dotwise.enabled("tf32"), dotwise.enabled("tf32rn")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert in_force() == "tf32rn"
    second.__exit__(None, None, None)
    assert in_force() is None


def test_the_drop_in_holds_in_other_threads():
    found = []
    with dotwise.enabled("tf32"):
        thread = threading.Thread(target=lambda: found.append(in_force()))
        thread.start()
        thread.join()
    assert found == ["tf32"]


def test_the_drop_in_is_silent_and_does_not_start_cuda():
    program = """
import torch, dotwise
dotwise.enable(); dotwise.enable("fp16x3"); torch.eye(2) @ torch.eye(2); dotwise.disable()
assert not torch.cuda.is_initialized()
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("precision", [None, "highest", "high"])
def test_a_level_leaves_the_cpu_alone(precision):
    a, b = torch.randn(2, 64, 64)
    with setting("medium"):
        expected = a @ b
        with dotwise.enabled(precision):
            assert_same_bits(a @ b, expected)


@pytest.mark.parametrize(
    ("cards", "precision", "keys"),
    [
        ([], None, set()),
        ([nvidia(8, 9)], None, set()),
        ([amd("gfx942")], None, set()),
        ([nvidia(8, 9)], "highest", {"CUDA"}),
        ([nvidia(8, 9), nvidia(9, 0)], None, {"CUDA"}),
    ],
)
def test_nothing_is_replaced_without_a_gpu_that_gains(kernels, machine, monkeypatch, cards, precision, keys):
    from dotwise.override.switch import _keys

    machine(cuda=cards)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(cards))
    assert _keys(precision) == keys


def test_a_named_level_is_served_without_triton_too(machine, monkeypatch):
    from dotwise.override.switch import _keys

    machine(cuda=[nvidia(9, 0)])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr("dotwise.hardware.toolchain.triton_shortfall", lambda: "none is installed")
    assert (_keys("highest"), _keys(None)) == ({"CUDA"}, set())


@pytest.mark.parametrize("needs_grad", [False, True])
def test_an_explicit_level_is_not_coarsened_by_the_drop_in(needs_grad):
    ones = torch.ones(1, 2, requires_grad=needs_grad)
    with dotwise.enabled("tf32"):
        results = [
            dotwise.matmul(X, ones.T, precision="highest"),
            dotwise.linear(X, ones, precision="highest"),
        ]
        if needs_grad:
            results.append(torch.autograd.grad(results[1], ones, torch.ones(1, 1))[0][0, 0])
    assert {SEEN[result.item()] for result in results} == {None}


def test_a_wrong_precision_changes_nothing():
    dotwise.enable("tf32")
    for function in (dotwise.enable, dotwise.enabled):
        with pytest.raises(ValueError, match="unknown precision 'fp16x4'"):
            function("fp16x4")
    assert in_force() == "tf32"


def test_naming_a_precision_imports_neither_triton_nor_tl_dot(cpu):
    source = """
import sys, dotwise
dotwise.enable("highest")
assert "triton" not in sys.modules
import triton
assert "dotwise.override.kernels.launches" in sys.modules and "dotwise.language" not in sys.modules
"""
    pytest.importorskip("triton", minversion="3.6")
    subprocess.run([sys.executable, "-c", source], check=True)
