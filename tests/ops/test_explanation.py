import torch

import dotwise
from dotwise.numerics.bounds import relative_bound
from dotwise.numerics.schemes import FP16X3
from tests.support import setting

A, B = torch.ones(2, 300), torch.ones(300, 4)


def test_explain_prints_the_route_the_reason_and_the_bound():
    assert str(dotwise.explain(A, B)).splitlines() == [
        "(2, 300) @ (300, 4), torch.float32 on cpu",
        "  precision  highest",
        "  route      PyTorch's kernel",
        "  why        there are no kernels for cpu tensors",
        "  bound      300 * 2^-24 * |a| @ |b| for each element",
    ]


def test_a_scheme_on_the_cpu_runs_in_pytorch_operations(cpu):
    found = dotwise.explain(A, B, precision="fp16x3")
    assert (found.route, found.scheme, found.bound) == ("reference", "fp16x3", relative_bound(FP16X3, 300))


def test_a_scheme_runs_the_kernels_on_a_gpu_or_under_the_interpreter(kernels):
    found = dotwise.explain(A.to(kernels), B.to(kernels), precision="fp16x3")
    assert found.route == "triton"
    assert "both operands split beforehand" in str(found)


def test_explain_says_when_pytorchs_setting_is_too_coarse():
    with setting("medium"):
        found = dotwise.explain(A, B, precision="highest")
    assert (found.route, found.scheme) == ("reference", "ieee")
    assert "PyTorch is set to 'bf16'" in found.reason


def test_other_dtypes_and_autocast_promise_no_bound():
    assert dotwise.explain(A.double(), B.double()).bound is None
    with torch.autocast("cpu"):
        assert dotwise.explain(A, B).precision == "autocast"
