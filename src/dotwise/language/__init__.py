"""`tl_dot`: one explicit, portable dot for Triton kernels."""

from dotwise.hardware.toolchain import triton_shortfall

if _shortfall := triton_shortfall():
    raise ImportError(f"dotwise.language cannot be imported: {_shortfall}")

from dotwise.language.entry import tl_dot

__all__ = ["tl_dot"]
