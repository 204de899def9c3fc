"""The matmul that a kernel author would write around one of Triton's own split modes, tuned for each shape.

It either reads the operands as they are, or through tensor descriptors after copying any that is not laid out
along K. The copy is part of its time. An `Output` holds the layout of the result.
"""

from collections.abc import Callable
from functools import partial
from math import inf

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dotwise.language import tl_dot
from dotwise.ops.gemm.plan import Tile
from dotwise.split.operand import VECTOR_FLOATS
from dotwise.split.output import Output, find_tile

# A tile gives its M, N and K, and then its warps and stages. Tuning tries each one.
TILES = (Tile(128, 128, 64, 8, 2), Tile(128, 128, 32, 8, 3), Tile(128, 64, 32, 4, 3), Tile(64, 64, 32, 4, 3))
FMA_TILES = (Tile(128, 128, 16, 8, 3), Tile(128, 64, 16, 4, 3), Tile(64, 64, 16, 4, 3))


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
    DESCRIPTORS: tl.constexpr,
    WRAPPED: tl.constexpr,
) -> None:
    """Compute one tile in Triton's own `MODE`: by `tl_dot` if `WRAPPED`, and otherwise by `tl.dot`."""
    # Only the result's rows and columns are read, so its strides and its bias are left at zero.
    matrix, row, column = find_tile(tl.program_id(0), Output(m, n, 0, 0, 0, 0, 0, 0, 0, False), ROWS, COLUMNS)
    rows = (row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = (column + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    ks, wide = tl.arange(0, DEPTH).to(tl.int64), matrix.to(tl.int64)
    if not DESCRIPTORS:
        a += wide * a_strides[0] + rows * a_strides[1] + ks[None, :] * a_strides[2]
        b += wide * b_strides[0] + ks[:, None] * b_strides[1] + columns * b_strides[2]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        if DESCRIPTORS:
            x, y = a.load([matrix * m + row, start]), b.load([matrix * n + column, start]).T
        else:
            x = tl.load(a, mask=(rows < m) & (ks[None, :] < k - start), other=0.0)
            y = tl.load(b, mask=(ks[:, None] < k - start) & (columns < n), other=0.0)
            a += DEPTH * a_strides[2]
            b += DEPTH * b_strides[1]
        total = tl_dot(x, y, MODE, total) if WRAPPED else tl.dot(x, y, total, MODE)
    tl.store(c + (wide * m + rows) * n + columns, total, mask=(rows < m) & (columns < n))


def tuned(a: Tensor, b: Tensor, mode: str, has_descriptors: bool, wrapped: bool = False) -> partial[Tensor]:
    """Return the fastest way to multiply these two stacks of as many matrices.

    `wrapped` has it call `tl_dot`.
    """
    loads = (False, True) if has_descriptors else (False,)
    tiles = FMA_TILES if mode == "ieee" else TILES
    ways = (partial(matmul, a, b, mode, tile, each, wrapped=wrapped) for tile in tiles for each in loads)
    return min(ways, key=_time)


def matmul(a: Tensor, b: Tensor, mode: str, tile: Tile, descriptors: bool, wrapped: bool = False) -> Tensor:
    """Multiply two stacks of matrices with one tile, and one way of loading."""
    (count, m, k), n = a.shape, b.shape[-1]
    c = a.new_empty(count, m, n)
    x, y = (_describe(a, tile.m, tile.k), _describe(b.mT, tile.n, tile.k)) if descriptors else (a, b)
    strides = ((0,), (0,)) if descriptors else (a.stride(), b.stride())
    launch = _kernel[count * triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n),]
    sizes = tile.m, tile.n, tile.k
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    launch(x, y, c, m, n, k, *strides, mode, *sizes, descriptors, wrapped, **options)
    return c


def _describe(x: Tensor, rows: int, depth: int) -> TensorDescriptor:
    """Return a descriptor of an operand's rows, after padding and copying it as TMA needs."""
    if spare := -x.shape[-1] % VECTOR_FLOATS:
        x = torch.nn.functional.pad(x, (0, spare))
    return TensorDescriptor.from_tensor(x.contiguous().view(-1, x.shape[-1]), [rows, depth])


def _time(run: Callable[[], Tensor]) -> float:
    """Return a way's milliseconds, or Inf if its tile does not fit the card."""
    try:
        return triton.testing.do_bench(run, warmup=5, rep=25, return_mode="median")
    except triton.OutOfResources:
        return inf
