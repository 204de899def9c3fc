"""Fused attention. It stays PyTorch's, and the report counts it."""
