"""The very bits that a GPU's dot gives, computed on a CPU."""

from dotwise.emulate.product import matmul

__all__ = ["matmul"]
