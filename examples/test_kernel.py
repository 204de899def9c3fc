"""A sound test of a kernel that runs in TF32. Without a GPU:

pytest examples/test_kernel.py --dotwise-target=sm_90
"""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

from dotwise.language import tl_dot
from dotwise.testing import assert_matmul_close

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIDE, BLOCK_K = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def kernel(a: tl.tensor, b: tl.tensor, c: tl.tensor, K: tl.constexpr, PRECISION: tl.constexpr) -> None:
    rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x, y = tl.load(a + rows * K + ks[None, :]), tl.load(b + ks[:, None] * SIDE + columns)
        total = tl_dot(x, y, PRECISION, acc=total)
    tl.store(c + rows * SIDE + columns, total)


def multiply(precision: str) -> tuple[Tensor, Tensor, Tensor]:
    a, b = torch.randn(64, 256, device=DEVICE), torch.randn(256, 64, device=DEVICE)
    c = a.new_empty(64, 64)
    kernel[1,](a, b, c, 256, precision)
    return c, a, b


def test_within_the_bounds_on_any_gpu(dot_precision: str) -> None:
    c, a, b = multiply(dot_precision)
    assert_matmul_close(c, a, b, precision=dot_precision)


def test_every_bit(dot_precision: str, pytestconfig: pytest.Config) -> None:
    if not (target := pytestconfig.getoption("dotwise_target")):
        pytest.skip("needs --dotwise-target")
    c, a, b = multiply(dot_precision)
    assert_matmul_close(c, a, b, precision=dot_precision, target=target, block_k=BLOCK_K.value)
