"""A user's program with dots of every kind. The tests find each by its comment."""

import sys

import torch
import triton
import triton.language as tl

from dotwise.language import tl_dot

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def helper(x, y):
    return tl.dot(x, y)  # helper


@triton.jit
def kernel(a, c, N: tl.constexpr, PRECISION: tl.constexpr = None):
    places = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    x = tl.load(a + places)
    z = tl.dot(x, x)  # bare
    z = tl.dot(  # passed on
        tl.dot(x, z, allow_tf32=False),  # pinned
        x,
        input_precision=PRECISION,
    )
    z += helper(x.to(tl.float16), z.to(tl.float16))
    z += tl_dot(z, x, "tf32rn")  # wrapped
    z += tl.dot(z, x, input_precision="bf16x3")  # split
    tl.dot(x, x.T)  # unused
    tl.store(c + places, z)


@triton.autotune([triton.Config({"N": 64}, num_warps=2)], key=[])
@triton.jit
def tuned(a, c, N: tl.constexpr):
    places = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    x = tl.load(a + places)
    tl.store(c + places, tl_dot(x, x, "tf32"))


def run(a):
    c = torch.empty_like(a)
    kernel[1,](a, c, 32, None)
    return c


def test_it():
    assert run(torch.zeros(32, 32, device=DEVICE)).count_nonzero() == 0


if __name__ == "__main__":
    test_it()
    print("given", sys.argv[1:])
    sys.exit(int(sys.argv[-1]) if sys.argv[1:] else 0)
