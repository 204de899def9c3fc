"""The kernels compile for each target, fit its shared memory, and use its tensor cores."""

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

from tests.ops.attention.compiling import compile_kernel
from tests.ops.gemm.test_compile import fastest
from tests.support import on_oldest


@pytest.mark.parametrize(
    ("target", "kernel", "size", "mask"),
    [
        on_oldest("sm_90", "forward", 32, torch.bool),
        ("sm_90", "queries", 32, None),
        ("sm_90", "keys", 32, torch.float32),
        on_oldest("sm_80", "forward", 32, None),
        ("sm_80", "keys", 32, torch.float32),
        ("sm_100", "forward", 64, None),
        ("sm_100", "queries", 32, None),
        ("gfx942", "forward", 128, torch.bool),
        ("gfx942", "keys", 32, None),
        ("gfx950", "queries", 32, None),
    ],
    ids=str,
)
def test_the_main_kernels_run_on_the_tensor_cores(compiler, target, kernel, size, mask):
    assert compiler(compile_kernel, target, kernel, "fp16x3", size, mask) & fastest(target, "fp16")


@pytest.mark.parametrize(
    ("target", "kernel"),
    [
        ("sm_80", "split"),
        on_oldest("sm_80", "redo_forward"),
        ("gfx942", "split"),
        ("gfx942", "redo_queries"),
        ("gfx942", "redo_keys"),
    ],
)
def test_the_others_compile(compiler, target, kernel):
    assert compiler(compile_kernel, target, kernel, "fp16x3", 32, torch.bool)
