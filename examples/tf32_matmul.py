"""A TF32 matmul for any sizes and strides, checked against a reference that is computed in TF32 too.

    python examples/tf32_matmul.py

It reads through block pointers, or through tensor descriptors on a Triton without them. With no GPU it runs
in Triton's interpreter.
"""

import os
import sys

import torch

if not (torch.cuda.is_available() or torch.xpu.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

import dotwise
from dotwise.language import tl_dot

DEVICE = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
BLOCK_POINTERS = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)

# Every vendor rounds "tf32rn" alike, so one reference serves them all.
PRECISION = tl.constexpr("tf32rn")
SIDE, DEPTH = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def with_block_pointers(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
) -> None:
    row, column = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE
    x = tl.make_block_ptr(a, (m, k), a_strides, (row, 0), (SIDE, DEPTH), (1, 0))
    y = tl.make_block_ptr(b, (k, n), b_strides, (0, column), (DEPTH, SIDE), (1, 0))
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for _ in range(0, k, DEPTH):
        a_tile = tl.load(x, boundary_check=(0, 1), padding_option="zero")
        b_tile = tl.load(y, boundary_check=(0, 1), padding_option="zero")
        total = tl_dot(a_tile, b_tile, PRECISION, acc=total)
        x, y = tl.advance(x, (0, DEPTH)), tl.advance(y, (DEPTH, 0))
    z = tl.make_block_ptr(c, (m, n), (n, 1), (row, column), (SIDE, SIDE), (1, 0))
    tl.store(z, total, boundary_check=(0, 1))


@triton.jit
def with_descriptors(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, k, DEPTH):
        a_tile = a.load([start, row]).T if A_TRANSPOSED else a.load([row, start])
        b_tile = b.load([column, start]).T if B_TRANSPOSED else b.load([start, column])
        total = tl_dot(a_tile, b_tile, PRECISION, acc=total)
    rows, columns = row + tl.arange(0, SIDE)[:, None], column + tl.arange(0, SIDE)[None, :]
    tl.store(c + rows.to(tl.int64) * n + columns, total, mask=(rows < m) & (columns < n))


def describe(x: Tensor, block: list[int]) -> tuple[TensorDescriptor, bool]:
    """Of x or of its transpose, and which. Its rows must be contiguous and start at multiples of 16 bytes."""
    if transposed := x.stride(1) != 1:
        x, block = x.T, block[::-1]
    if x.stride(1) != 1 or x.stride(0) % 4 or x.data_ptr() % 16:
        x = x.new_empty(x.shape[0], triton.cdiv(x.shape[1], 4) * 4)[:, : x.shape[1]].copy_(x)
    return TensorDescriptor.from_tensor(x, block), transposed


def matmul(a: Tensor, b: Tensor, block_pointers: bool = BLOCK_POINTERS) -> Tensor:
    (m, k), n, side, depth = a.shape, b.shape[1], SIDE.value, DEPTH.value
    c, grid = a.new_empty(m, n), (triton.cdiv(m, side), triton.cdiv(n, side))
    if block_pointers:
        with_block_pointers[grid](a, b, c, m, n, k, a.stride(), b.stride())
    else:
        (x, a_transposed), (y, b_transposed) = describe(a, [side, depth]), describe(b, [depth, side])
        with_descriptors[grid](x, y, c, m, n, k, a_transposed, b_transposed)
    return c


def share_of_bound(c: Tensor, a: Tensor, b: Tensor) -> float:
    """The worst element's error, in units of its bound. Over 1 is a failure.

    The reference multiplies the same TF32 values, so only the additions differ. Those cost the least accurate
    tensor core 7 * 2^-24 * |a| @ |b| for every four products (docs/bounds.md).
    """
    a, b = (((x.cpu().view(torch.int32) + 2**12) >> 13 << 13).view(torch.float32).double() for x in (a, b))
    bound = triton.cdiv(a.shape[1], 4) * 7 * 2.0**-24 * (a.abs() @ b.abs())
    return ((c.cpu() - a @ b).abs() / bound).max().item()


def main() -> None:
    torch.set_float32_matmul_precision("high")
    if DEVICE != "cpu" and dotwise.current_dot_precision() != "tf32":
        sys.exit("Triton has no TF32 for this GPU, so tl_dot is more accurate here than the reference.")
    torch.manual_seed(0)
    m, n, k = 131, 77, 53
    for name in ("a @ b", "a @ b.T", "a.T @ b", "a.T @ b.T"):
        a = torch.randn(k, m, device=DEVICE).T if "a.T" in name else torch.randn(m, k, device=DEVICE)
        b = torch.randn(n, k, device=DEVICE).T if "b.T" in name else torch.randn(k, n, device=DEVICE)
        share = share_of_bound(matmul(a, b), a, b)
        print(f"{name:10} {m}x{n}x{k} on {DEVICE}: the worst element is at {share:.3f} of its bound")
        if not share <= 1:
            sys.exit(1)


if __name__ == "__main__":
    main()
