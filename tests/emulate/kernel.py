"""A matmul as users write it, in each of the ways to accumulate."""

import torch
import triton
import triton.language as tl

from dotwise.language import tl_dot


@triton.jit
def tiled(
    a,
    b,
    c,
    N: tl.constexpr,
    K: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    WAY: tl.constexpr,
):
    rows = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.load(c + rows * N + columns)
    for k in range(0, K, DEPTH):
        ks = k + tl.arange(0, DEPTH)
        x, y = tl.load(a + rows * K + ks[None, :]), tl.load(b + ks[:, None] * N + columns)
        if WAY == "tl_dot":
            total = tl_dot(x, y, PRECISION, acc=total)
        elif WAY == "bare":
            total = tl.dot(x, y, total, PRECISION)
        else:
            total += tl.dot(x, y, input_precision=PRECISION)
    tl.store(c + rows * N + columns, total)


def multiply(a, b, c, precision, side, depth, way="tl_dot"):
    out = c.clone() if c is not None else torch.zeros(len(a), b.shape[1], device=a.device)
    tiled[len(a) // side, b.shape[1] // side](a, b, out, b.shape[1], len(b), side, depth, precision, way)
    return out
