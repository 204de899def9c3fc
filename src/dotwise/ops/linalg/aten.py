"""PyTorch's own operators for factorisations and solves: those that are taken, and those that call them.

Each parser has its operator's own signature. `outs` holds the tensors of the `out=` form, if any. A
`Taken` holds an operator's parser, and its quick test for calls that are too small for our kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.base import Taken
from dotwise.ops.linalg import lstsq, qr, svd
from dotwise.ops.linalg.arguments import Arguments
from dotwise.ops.linalg.call import LinalgCall
from dotwise.ops.linalg.cholesky import CHOLESKY, CHOLESKY_INVERSE
from dotwise.ops.linalg.kind import MIN_FLOPS, MIN_ROWS
from dotwise.ops.linalg.lu import LU
from dotwise.ops.linalg.solves import CHOLESKY_SOLVE, LU_SOLVE, TRIANGULAR

LEAST_SIZES = MIN_FLOPS // 2 * MIN_ROWS
"""A level routes no operands whose sizes multiply to less: that is at least n / 2 times their FLOPs."""


def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False, **outs: Tensor) -> LinalgCall:
    return LinalgCall(Arguments(CHOLESKY, a, upper=upper), _named(outs, "L", "info"), check_errors)


def _lu(a: Tensor, *, pivot: bool = True, check_errors: bool = False, **outs: Tensor) -> LinalgCall:
    return LinalgCall(Arguments(LU, a, pivoting=pivot), _named(outs, "LU", "pivots", "info"), check_errors)


def _triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, **outs: Tensor
) -> LinalgCall:
    return LinalgCall(
        Arguments(TRIANGULAR, a, b, pivots=None, upper=upper, unit=unitriangular, left=left),
        _named(outs, "out"),
    )


def _cholesky_solve(b: Tensor, a: Tensor, upper: bool = False) -> LinalgCall:
    return LinalgCall(Arguments(CHOLESKY_SOLVE, a, b, upper=upper))


def _lu_solve(
    a: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False, **outs: Tensor
) -> LinalgCall:
    return LinalgCall(Arguments(LU_SOLVE, a, b, pivots, left=left, adjoint=adjoint), _named(outs, "out"))


def _cholesky_inverse(a: Tensor, upper: bool = False, **outs: Tensor) -> LinalgCall:
    return LinalgCall(Arguments(CHOLESKY_INVERSE, a, upper=upper), _named(outs, "out"))


def _qr(a: Tensor, mode: str = "reduced", **outs: Tensor) -> LinalgCall:
    given = Arguments(qr.QR, a, vectors=mode != "r", full=mode == "complete", method=mode)
    return LinalgCall(given, _named(outs, "Q", "R"))


def _svd(
    a: Tensor, full: bool = False, vectors: bool = True, *, driver: str | None = None, **outs: Tensor
) -> LinalgCall:
    given = Arguments(svd.SVD, a, vectors=vectors, full=full and vectors, method=driver)
    return LinalgCall(given, _named(outs, "U", "S", "Vh"))


def _lstsq(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None, **outs: Tensor
) -> LinalgCall:
    """Describe a call of `aten::linalg_lstsq`. A vector of right-hand sides becomes one column."""
    is_vector = _is_vector(a, b)
    sides = b[..., None] if is_vector else b
    given = Arguments(lstsq.LEAST_SQUARES, a, sides, method=driver, rcond=rcond, is_vector=is_vector)
    return LinalgCall(given, _named(outs, "solution", "residuals", "rank", "singular_values"))


def _is_vector(a: Tensor, b: Tensor) -> bool:
    """Return whether PyTorch takes b as a vector for each matrix, and not as a matrix."""
    return b.ndim == 1 or b.shape == a.shape[:-1]


def _named(outs: dict[str, Tensor], *names: str) -> tuple[Tensor, ...]:
    """Return the `out=` tensors in the order of these names, or nothing if there are none."""
    return tuple(outs[name] for name in names) if outs else ()


def _small_matrix(a: Tensor, _: object = None) -> bool:
    return a.numel() ** 2 < LEAST_SIZES


def _small_solve(x: Tensor, y: Tensor, _: object = None) -> bool:
    return x.numel() * y.numel() < LEAST_SIZES


def _small_lu_solve(a: Tensor, _: Tensor, b: Tensor) -> bool:
    return a.numel() * b.numel() < LEAST_SIZES


def _fewer_values(least: int) -> Callable[..., bool]:
    """Return a test of whether a call's matrices hold fewer values than that in all."""
    return lambda a, *_: a.numel() < least


TAKEN = {
    **dict.fromkeys(("linalg_qr", "linalg_qr.out"), Taken(_qr, _fewer_values(qr.LEAST_VALUES))),
    **dict.fromkeys(("_linalg_svd", "_linalg_svd.U"), Taken(_svd, _fewer_values(svd.LEAST_ORDER**2))),
    "linalg_lstsq": Taken(_lstsq, _fewer_values(lstsq.LEAST_VALUES), hooked=False),
    "linalg_lstsq.out": Taken(_lstsq, _fewer_values(lstsq.LEAST_VALUES)),
    **dict.fromkeys(("linalg_cholesky_ex", "linalg_cholesky_ex.L"), Taken(_cholesky, _small_matrix)),
    **dict.fromkeys(("linalg_lu_factor_ex", "linalg_lu_factor_ex.out"), Taken(_lu, _small_matrix)),
    **dict.fromkeys(
        ("linalg_solve_triangular", "linalg_solve_triangular.out"), Taken(_triangular, _small_solve)
    ),
    **dict.fromkeys(("linalg_lu_solve", "linalg_lu_solve.out"), Taken(_lu_solve, _small_lu_solve)),
    **dict.fromkeys(("cholesky_inverse", "cholesky_inverse.out"), Taken(_cholesky_inverse, _small_matrix)),
    "cholesky_solve": Taken(_cholesky_solve, _small_solve),
}


def _factorise(a: Tensor) -> tuple[Tensor, Tensor]:
    return torch.linalg.lu_factor_ex(a)[:2]


def _solve(a: Tensor, b: Tensor, *, left: bool = True, **_: Any) -> None:
    torch.linalg.lu_solve(*_factorise(a), b[..., None] if _is_vector(a, b) else b, left=left)


def _invert(a: Tensor, **_: Any) -> None:
    torch.linalg.lu_solve(*_factorise(a), a)


def _only_factorise(a: Tensor, *_: Any, **__: Any) -> None:
    _factorise(a)


def _solve_into(*arguments: Any, out: Tensor) -> None:
    torch.cholesky_solve(*arguments)


CALLERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("_linalg_solve_ex", "_linalg_solve_ex.result"), _solve),
    **dict.fromkeys(("linalg_inv_ex", "linalg_inv_ex.inverse"), _invert),
    **dict.fromkeys(("_linalg_det", "_linalg_slogdet", "linalg_lu"), _only_factorise),
    "cholesky_solve.out": _solve_into,
}
"""Operators that call those which are taken, each with a function that makes the same calls."""
