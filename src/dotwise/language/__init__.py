"""`tl_dot`: one explicit, portable dot for Triton kernels."""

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
