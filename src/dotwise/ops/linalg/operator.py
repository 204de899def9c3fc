"""The record of factorisations and solves."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from dotwise.ops.base import Counted, Operator
from dotwise.runtime import compat
from dotwise.runtime.shapes import spelt

_Count = Callable[..., Counted]


def _counted(why: str, share: float, shape: tuple[int, ...], flops: float) -> Counted:
    """`share` is that of the float32 rate which PyTorch reaches on an H100, at 8192 rows."""
    return Counted(spelt(shape), flops, why, True, lambda rates: share * rates.fp32)


def _factorising(why: str, share: float, cubes: float, _: Any, x: Tensor, *rest: Any) -> Counted:
    return _counted(why, share, x.shape, cubes * prod(x.shape) * min(x.shape[-2:]))


def _solving(why: str, square: int, sweeps: int, result: Any, *arguments: Any) -> Counted:
    """`square` is the matrix's place among the arguments."""
    solution = compat.leaves(result)[0]
    return _counted(why, 0.6, solution.shape, sweeps * solution.numel() * arguments[square].shape[-1])


def _solving_by_lu(result: Any, x: Tensor, *rest: Any) -> Counted:
    factors = _LU(result, x)
    return factors._replace(flops=factors.flops + _solving("", 0, 2, result, x).flops, why="solve")


_LU = partial(_factorising, "LU factorisation", 0.2, 2 / 3)

_COUNTED: dict[str, _Count] = {
    "linalg_cholesky_ex": partial(_factorising, "Cholesky factorisation", 0.4, 1 / 3),
    "linalg_lu_factor_ex": _LU,
    "linalg_inv_ex": partial(_factorising, "inverse", 0.3, 2),
    "cholesky_inverse": partial(_factorising, "inverse", 0.2, 2 / 3),
    "linalg_qr": partial(_factorising, "QR factorisation", 0.3, 8 / 3),
    "_linalg_eigh": partial(_factorising, "eigendecomposition", 0.07, 4),
    # Its rate is taken to be that of the eigendecomposition.
    "_linalg_svd": partial(_factorising, "SVD", 0.07, 21),
    "linalg_solve_triangular": partial(_solving, "triangular solve", 0, 1),
    "cholesky_solve": partial(_solving, "solve", 1, 2),
    "linalg_lu_solve": partial(_solving, "solve", 0, 2),
    "_linalg_solve_ex": _solving_by_lu,
}

LINALG = Operator("linalg", counted=_COUNTED)
