"""Products of a matrix with its own transpose."""

from dataclasses import replace

import pytest
import torch

import dotwise
from dotwise.ops.gemm.lookup import find_route
from dotwise.testing import assert_matmul_close
from tests.support import DEVICE, INF, assert_same_bits, get_plan, run_plan


@pytest.mark.parametrize(
    ("name", "shape"),
    [("presplit", (2, 140, 70)), ("split-k", (130, 200)), ("small", (70, 140)), ("small", (610, 16))],
    ids=str,
)
def test_one_triangle_gives_the_whole_exactly_symmetric_with_the_guard_too(kernels, name, shape):
    x = torch.randn(shape, device=kernels)
    # A single term, a row that must be redone, and Inf.
    x[..., 0], x[..., 3, 2:], x[..., -1, 0], x[..., 9, 5] = 0, 0, 1e15, INF
    for a in (x, x.mT.contiguous().mT):
        result = run_plan(replace(get_plan(name), mirrored=True), a, a.mT)
        assert_matmul_close(result, a, a.mT, precision="fp16x3")
        assert_same_bits(result, result.mT)


def test_the_rows_of_a_triangle_are_found_exactly_for_any_result_that_fits_in_memory(kernels):
    import triton
    import triton.language as tl

    from dotwise.split.output import triangle_row

    @triton.jit
    def rows_of(places, find: tl.constexpr):
        at = places + tl.arange(0, 2**14)
        tl.store(at, find(tl.load(at)))

    rows = torch.arange(2**13, dtype=torch.int32, device=kernels)
    places = torch.cat([rows * (rows + 1) // 2, rows * (rows + 1) // 2 + rows])
    rows_of[1,](places, triangle_row)
    assert torch.equal(places, rows.repeat(2))


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["highest", "high"])
@pytest.mark.parametrize("shape", [(2500, 1000), (1000, 30000)], ids=str)
def test_a_level_mirrors_only_an_operands_own_transpose(fast, level, shape):
    x, y = torch.randn(2, *shape, device=DEVICE)
    assert "mirrored" in str(dotwise.explain(x, x.T, precision=level))
    assert "mirrored" not in str(dotwise.explain(x, y.T, precision=level))
    assert not find_route(x, x.T, "fp16x3").may_mirror
    result = dotwise.matmul(x, x.T, precision=level)
    assert_same_bits(result, result.T)
    assert_matmul_close(result, x, x.T, precision=level)
    assert_matmul_close(dotwise.matmul(x, y.T, precision=level), x, y.T, precision=level)
    assert_matmul_close(dotwise.linear(x, x, y[:, 0], precision=level), x, x.T, c=y[:, 0], precision=level)
