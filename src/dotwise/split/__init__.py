"""Cutting float32 rows into scaled pieces, and the guard's test. Every operator shares these."""
