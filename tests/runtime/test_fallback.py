"""A level goes on when a kernel cannot be built or memory runs out. A scheme says so."""

import warnings

import pytest
import torch

import dotwise
from dotwise.ops.gemm.lookup import decide
from dotwise.ops.gemm.pipeline import execute
from dotwise.testing import assert_matmul_close
from tests.support import assert_same_bits, get_plan, setting

FAULTS = {
    "bind": (OSError("no C compiler"), r"could not compile a kernel \(OSError: no C compiler\)"),
    "memory": (torch.OutOfMemoryError("CUDA out of memory"), "ran out of GPU memory"),
}


@pytest.fixture(params=FAULTS)
def broken(request, kernels, unwarned, monkeypatch):
    """Breaks the kernels in one way, and returns the warning that is due and the list of attempts."""
    error, words = FAULTS[request.param]
    attempts = []

    def fail(*_):
        attempts.append(request.param)
        raise error

    place = {"bind": "launch.Launch.grid", "memory": "pipeline.Pipeline._run"}[request.param]
    monkeypatch.setattr(f"dotwise.runtime.{place}", fail)
    return words, attempts


def by_level(a, b):
    return execute(decide(a, b, "highest").with_plan(get_plan("presplit")), a, b)


def test_a_level_falls_back_to_pytorch_with_one_warning(kernels, broken):
    (words, attempts), (a, b) = broken, torch.randn(2, 40, 40, device=kernels)
    with pytest.warns(RuntimeWarning, match=words):
        assert_same_bits(by_level(a, b), a @ b)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_bits(by_level(a[:9], b), a[:9] @ b)
    assert attempts in (["bind"], ["memory", "memory"])


def test_it_keeps_its_bound_even_if_pytorch_is_set_too_coarse(kernels, broken):
    a, b = torch.randn(2, 41, 41, device=kernels)
    with setting("medium"), pytest.warns(RuntimeWarning, match=broken[0]):
        assert_matmul_close(by_level(a, b), a, b, precision="highest")


def test_a_scheme_raises(kernels, broken):
    a = torch.randn(43, 43, device=kernels)
    with pytest.raises(RuntimeError, match=r"no C compiler|out of memory"):
        dotwise.matmul(a, a, precision="fp16x3")
