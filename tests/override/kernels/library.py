"""Kernels as another library would write them, with no thought of dotwise."""

import torch
import triton
import triton.language as tl

from dotwise.language import tl_dot

multiply = tl.dot


@triton.jit
def helper(x, y):
    return tl.dot(x, y)


@triton.jit
def product(a, b, c, K, WAY: tl.constexpr, N: tl.constexpr = 32):
    """Multiply [N, K] by [K, N], in blocks of N."""
    rows, columns = tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros((N, N), tl.float32)
    for k in range(0, K, N):
        x, y = tl.load(a + rows * K + k + columns), tl.load(b + (k + rows) * N + columns)
        if WAY == "bare":
            total = tl.dot(x, y, total)
        elif WAY == "aliased":
            total += multiply(x, y)
        elif WAY == "in a helper":
            total += helper(x, y)
        elif WAY == "allowed":
            total += tl.dot(x, y, allow_tf32=True)
        elif WAY == "forbidden":
            total += tl.dot(x, y, allow_tf32=False)
        elif WAY == "tl_dot":
            total = tl_dot(x, y, "tf32", total)
        elif WAY == "float16":
            total += tl.dot(x.to(tl.float16), y.to(tl.float16))
        else:
            total = tl.dot(x, y, total, WAY)
    tl.store(c + rows * N + columns, total)


def run(a, b, way="bare", kernel=product):
    c = torch.empty(len(a), len(a), device=a.device)
    kernel[1,](a, b, c, a.shape[1], way, len(a))
    return c


def make_tuned(**options):
    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    return triton.autotune(configs, ["K"], **options)(product)


class Product(torch.autograd.Function):
    """A product of square matrices whose backward pass alone launches a kernel."""

    @staticmethod
    def forward(context, a, b):
        context.save_for_backward(b)
        return a.clone()

    @staticmethod
    def backward(context, gradient):
        return run(gradient.contiguous(), *context.saved_tensors), None


class Layer(torch.nn.Module):
    def forward(self, a, b):
        return run(a, b)


@triton.jit
def attend(q, k, v, out, length, D: tl.constexpr, BLOCK: tl.constexpr):
    rows, channels = tl.arange(0, BLOCK)[:, None], tl.arange(0, D)[None, :]
    own = (tl.program_id(0) * BLOCK + rows) * D + channels
    queries, total = tl.load(q + own), tl.zeros((BLOCK, D), tl.float32)
    row_max, row_sum = tl.full((BLOCK, 1), -float("inf"), tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    for start in range(0, length, BLOCK):
        scores = tl.dot(queries, tl.load(k + (start + rows) * D + channels).T)
        new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_max), tl.exp(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1, keep_dims=True)
        total = tl.dot(weights, tl.load(v + (start + rows) * D + channels), total * decay)
    tl.store(out + own, total / row_sum)


def attention(q, k, v, block=64, **options):
    out = torch.empty_like(q)
    attend[len(q) // block,](q, k, v, out, len(k), q.shape[1], block, **options)
    return out
