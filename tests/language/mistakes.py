"""A kernel that calls `tl_dot` wrongly, in the way that it is told to."""

import triton
import triton.language as tl

from dotwise.language import tl_dot


@triton.jit
def mistaken(out, MISTAKE: tl.constexpr):
    x = tl.zeros((16, 16), tl.float32)
    if MISTAKE == "none":
        tl_dot(x, x, None)
    elif MISTAKE == "missing":
        tl_dot(x, x)
    elif MISTAKE == "acc third":
        tl_dot(x, x, x)
    elif MISTAKE == "flag":
        tl_dot(x, x, False)
    elif MISTAKE == "shapes":
        tl_dot(x, tl.zeros((8, 16), tl.float32), "ieee")
    elif MISTAKE == "vector":
        tl_dot(x, tl.zeros((16,), tl.float32), "ieee")
    elif MISTAKE == "int8 and float":
        tl_dot(x.to(tl.int8), x, "ieee")
    elif MISTAKE == "int32":
        tl_dot(x.to(tl.int32), x.to(tl.int32), "ieee")
    elif MISTAKE == "acc shape":
        tl_dot(x, x, "ieee", acc=0.0)
    elif MISTAKE == "acc type":
        tl_dot(x, x, "ieee", acc=x.to(tl.float64))
    elif MISTAKE == "out_dtype":
        tl_dot(x, x, "ieee", out_dtype=tl.int32)
    elif MISTAKE == "int8 out_dtype":
        tl_dot(x.to(tl.int8), x.to(tl.int8), "ieee", out_dtype=tl.float16)
    else:
        tl_dot(x, x, MISTAKE)
