"""Check a matmul against tolerances that come from the error model, or against a GPU's very bits."""

from dotwise.testing.checks import assert_matmul_close, error_bound

__all__ = ["assert_matmul_close", "error_bound"]
