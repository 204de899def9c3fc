"""The matmul that a kernel author would write around one of Triton's own split modes, autotuned per shape."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dotwise.gemm.kernels.addressing import Output, find_tile

_TILES = [
    (128, 128, 64, 8, 2),
    (128, 128, 32, 8, 3),
    (128, 128, 32, 8, 4),
    (128, 64, 32, 4, 3),
    (64, 64, 32, 4, 3),
]


@triton.autotune(
    [
        triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps=warps, num_stages=stages)
        for rows, columns, depth, warps, stages in _TILES
    ],
    key=["m", "n", "k", "a_strides", "b_strides", "MODE"],
    do_bench=lambda run, quantiles: triton.testing.do_bench(run, warmup=2, rep=10, quantiles=quantiles),
)
@triton.jit
def _kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    matrix, row, column = find_tile(Output(m, n, 0, 0, 0, 0), ROWS, COLUMNS)
    matrix = matrix.to(tl.int64)
    rows = (row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = (column + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    ks = tl.arange(0, DEPTH).to(tl.int64)
    a += matrix * a_strides[0] + rows * a_strides[1] + ks[None, :] * a_strides[2]
    b += matrix * b_strides[0] + ks[:, None] * b_strides[1] + columns * b_strides[2]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for left in range(k, 0, -DEPTH):
        x = tl.load(a, mask=(rows < m) & (ks[None, :] < left), other=0.0)
        y = tl.load(b, mask=(ks[:, None] < left) & (columns < n), other=0.0)
        total = tl.dot(x, y, total, input_precision=MODE)
        a += DEPTH * a_strides[2]
        b += DEPTH * b_strides[1]
    tl.store(c + (matrix * m + rows) * n + columns, total, mask=(rows < m) & (columns < n))


def matmul(a: Tensor, b: Tensor, mode: str) -> Tensor:
    """For two stacks of as many matrices."""
    (count, m, k), n = a.shape, b.shape[-1]
    c = torch.empty(count, m, n, dtype=a.dtype, device=a.device)

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (count * triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLUMNS"]),)

    _kernel[grid](a, b, c, m, n, k, a.stride(), b.stride(), mode)
    return c
