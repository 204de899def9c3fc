"""The query statistics, which the dQ kernel leaves for the kernels after it.

dQ is the queries' gradient, and dO the output's. A `Geometry` holds the sizes and strides of a pass.
`Buffers` holds a pass's pointers and scalars.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import Buffers, Geometry


class QueryStatistics(NamedTuple):
    """Five arrays of float32, each with a place for every padded query."""

    row_maxes: Any
    weights: Any
    """The inverse of the product of the query's row sum and its entry in `factors`."""
    deltas: Any
    """The query's sum of dO * O, times its entry in `factors`."""
    codes: Any
    """The bits of the query's code for dropout."""
    factors: Any
    """The power of two that brings the query's row of dO to about 1."""


@triton.jit
def find_statistics(buffers: Buffers, geometry: Geometry, head: tl.tensor) -> QueryStatistics:
    """Return pointers to one head's statistics."""
    first = buffers.statistics + head.to(tl.int64) * geometry.padded_queries
    step = geometry.heads.to(tl.int64) * geometry.padded_queries
    return QueryStatistics(first, first + step, first + step * 2, first + step * 3, first + step * 4)
