"""The operators that stay PyTorch's though they might gain, so that the report can name and time them.

A `Counted` describes for the report a call that dotwise never takes.
"""

from collections.abc import Callable
from math import log2, prod
from typing import Any

from torch import Tensor

from dotwise.ops.base import Counted
from dotwise.runtime.shapes import format_sizes


def _counted(why: str, share: float, x: Tensor, flops: float) -> Counted:
    """Describe a call for the report. `share` is the part of the float32 rate that PyTorch reaches."""
    return Counted(
        format_sizes(x.shape), flops, why, out_of_reach=True, rate=lambda rates: share * rates.fp32
    )


def _eigendecomposition(_: Any, x: Tensor, *rest: Any) -> Counted:
    """Describe `eigh` for the report, at the share that an H100 reaches with 8192 rows."""
    return _counted("eigendecomposition", 0.07, x, 4 * prod(x.shape) * min(x.shape[-2:]))


def _transforming(result: Tensor, x: Tensor, dimensions: list[int], *rest: Any) -> Counted:
    """Describe an FFT for the report. It is bound by memory, which a prediction counts."""
    whole = max(x, result, key=Tensor.numel)
    length = prod(whole.shape[each] for each in dimensions)
    return _counted("FFT", 1, x, (5 if whole.is_complex() else 2.5) * whole.numel() * log2(max(length, 1)))


COUNTED: dict[str, Callable[..., Counted]] = {
    "_linalg_eigh": _eigendecomposition,
    "_fft_c2c": _transforming,
    "_fft_r2c": _transforming,
    "_fft_c2r": _transforming,
}
