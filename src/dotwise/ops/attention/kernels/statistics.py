"""Query statistics: what the kernel of the queries' gradient leaves for those after it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dotwise.ops.attention.kernels.addressing import Buffers, Geometry


class QueryStatistics(NamedTuple):
    """Each is an array of float32, with a place for every padded query."""

    tops: Any
    weights: Any
    """The inverse of its total, and of its factor."""
    means: Any
    """The mean gradient of its weights, by those weights, times its factor."""
    codes: Any
    """The bits of its code for dropout."""
    factors: Any
    """The power of two that brings its row of the output's gradient to about 1."""


@triton.jit
def find_statistics(buffers: Buffers, geometry: Geometry, head: tl.tensor) -> QueryStatistics:
    first = buffers.statistics + head.to(tl.int64) * geometry.padded_queries
    step = geometry.heads.to(tl.int64) * geometry.padded_queries
    return QueryStatistics(first, first + step, first + step * 2, first + step * 3, first + step * 4)
