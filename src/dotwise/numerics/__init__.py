"""Precisions, their error bounds, and the comparison with float64."""
