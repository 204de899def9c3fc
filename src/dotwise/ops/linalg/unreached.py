"""The operators that stay PyTorch's though they might gain, so that the report can name and time them."""

from collections.abc import Callable
from functools import partial
from math import log2, prod
from typing import Any

from torch import Tensor

from dotwise.ops.base import Counted
from dotwise.runtime.shapes import spelt


def _counted(why: str, share: float, x: Tensor, flops: float) -> Counted:
    """Describe a call for the report. `share` is the part of the float32 rate that PyTorch reaches."""
    return Counted(spelt(x.shape), flops, why, True, lambda rates: share * rates.fp32)


def _factorising(why: str, share: float, cubes: float, _: Any, x: Tensor, *rest: Any) -> Counted:
    return _counted(why, share, x, cubes * prod(x.shape) * min(x.shape[-2:]))


def _transforming(result: Tensor, x: Tensor, dimensions: list[int], *rest: Any) -> Counted:
    """Describe an FFT for the report. It is bound by memory, which a prediction counts."""
    whole = max(x, result, key=Tensor.numel)
    length = prod(whole.shape[each] for each in dimensions)
    return _counted("FFT", 1, x, (5 if whole.is_complex() else 2.5) * whole.numel() * log2(max(length, 1)))


COUNTED: dict[str, Callable[..., Counted]] = {
    # The first two shares are an H100's, at 8192 rows. The SVD's is taken to be the second.
    "linalg_qr": partial(_factorising, "QR factorisation", 0.3, 8 / 3),
    "_linalg_eigh": partial(_factorising, "eigendecomposition", 0.07, 4),
    "_linalg_svd": partial(_factorising, "SVD", 0.07, 21),
    **dict.fromkeys(("_fft_c2c", "_fft_r2c", "_fft_c2r"), _transforming),
}
