"""Fused attention with a pair bias, as in protein structure models, at the level that is in force.

    python examples/attention.py

This is the forward pass. With no GPU it runs in Triton's interpreter.
"""

import os

import torch

if not (torch.cuda.is_available() or torch.xpu.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl
from torch import Tensor

import dotwise
from dotwise.language import tl_dot

DEVICE = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
QUERIES, KEYS = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    SCALE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    rows, channels = (
        tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)[:, None],
        tl.arange(0, CHANNELS)[None, :],
    )
    own = (sequence * length + rows) * CHANNELS + channels
    queries = tl.load(q + own, mask=rows < length, other=0.0)
    bias += (sequence % heads * length + rows) * length

    top = tl.full((QUERIES, 1), -float("inf"), tl.float32)
    weight, total = tl.zeros((QUERIES, 1), tl.float32), tl.zeros((QUERIES, CHANNELS), tl.float32)
    for start in range(0, length, KEYS):
        columns = start + tl.arange(0, KEYS)
        theirs, present = (sequence * length + columns[:, None]) * CHANNELS + channels, columns < length
        keys, values = tl.load(k + theirs, present[:, None], 0.0), tl.load(v + theirs, present[:, None], 0.0)
        pairs = tl.load(bias + columns[None, :], (rows < length) & present[None, :], 0.0)
        scores = tl.where(present[None, :], tl_dot(queries, keys.T, PRECISION) * SCALE + pairs, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        # A bias of -inf may have masked every key so far.
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        shares, decay = tl.exp(scores - shift), tl.exp(top - shift)
        weight = weight * decay + tl.sum(shares, 1, keep_dims=True)
        total = tl_dot(shares, values, PRECISION, acc=total * decay)
        top = new_top
    tl.store(out + own, total / weight, mask=rows < length)


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, precision: str | None = None) -> Tensor:
    """q, k and v are [batch, heads, length, channels], and the bias [heads, length, length].

    The channels are a power of two. As few as 8, which is usual in these models, are too few for `tl.dot`.
    """
    batch, heads, length, channels = q.shape
    q, k, v, bias = q.contiguous(), k.contiguous(), v.contiguous(), bias.contiguous()
    out, grid = torch.empty_like(q), (batch * heads, triton.cdiv(length, QUERIES.value))
    precision = precision or dotwise.current_level(q.device)
    attention_kernel[grid](q, k, v, bias, out, heads, length, channels**-0.5, channels, precision)
    return out


def reference(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    q, k, v, bias = (x.cpu().double() for x in (q, k, v, bias))
    return (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v


def main() -> None:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 100, 8, device=DEVICE)
    bias = torch.randn(4, 100, 100, device=DEVICE)
    exact = reference(q, k, v, bias)
    for setting in ("highest", "high"):
        torch.set_float32_matmul_precision(setting)
        error = (attention(q, k, v, bias).cpu() - exact).norm() / exact.norm()
        print(f"{setting:8} on {DEVICE}: error {error:.1e}")


if __name__ == "__main__":
    main()
