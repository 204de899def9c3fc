"""`tl_dot`: one explicit, portable dot for Triton kernels.

A builtin checks the call, asks the compiler for its target, and returns a plan as a constant. `lowering.py`
follows the plan, and `dotwise info` prints the same one. Under the interpreter the plan is sm_90's, with the
rounding spelt out. `chains.py` keeps two dots through one accumulator apart, where Triton would miscompile
them. Ruff bans `tl.dot` elsewhere, but for the benchmark's peers and the tests' bare kernels.

Where K is too small for `tl.dot`, `FMA_LIMITS` chooses between padding and a chain of FMA. On an H100 FMA is
up to six times as fast on the smallest tiles, and many times slower once it spills its registers. AMD's
`tl.dot` takes any size, and is left to choose.

A level lists the plans that keep its bound, and takes the one that `hardware/dot_cost.py` estimates fastest.
It cannot see how B lies in memory, which makes "ieee" two to four times as slow for `a @ b.T`, and up to
thirty times in attention. So on tiles of under 64 rows it takes pieces, though "ieee" can be up to three
times as fast there for a plain `a @ b`.

The guard of "highest" tests the operands and not the result, so they need not outlive the products. It takes
a quarter off a matmul kernel's speed on an H200. Its reductions need barriers, and Triton does not swizzle a
tile in shared memory that anything but a dot reads. These designs are left out:

- A guarded "tf32x3" is slower, and too coarse for K under 64.
- A scaled "fp16x3" gains a sixth, but softmax weights and decays are often faint, and would need a second
  fallback.
- Testing the result for overflow is no faster, nor is passing the pieces through shared memory.
- One reduction for both tiles gains a twelfth, and needs a reshape that Triton 3.10 removes.

`hash_from_below` computes a kernel's cache key with its callees first.
"""

from dotwise.hardware.toolchain import triton_shortfall

if _shortfall := triton_shortfall():
    raise ImportError(f"dotwise.language cannot be imported: {_shortfall}")

import triton

from dotwise.language.entry import tl_dot
from dotwise.language.keys import hash_from_below
from dotwise.language.lowering import lower

if isinstance(tl_dot, triton.JITFunction):
    # Compiling any kernel that calls `tl_dot` would do it from above, and ours share some of its callees.
    hash_from_below(lower)

__all__ = ["tl_dot"]
