"""PyTorch's own operators for factorisations and solves: those that are taken, and those that call them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dotwise.ops.base import Taken
from dotwise.ops.linalg.arguments import Arguments
from dotwise.ops.linalg.call import LinalgCall
from dotwise.ops.linalg.problem import Kind
from dotwise.ops.linalg.rules import MIN_FLOPS, MIN_ROWS

LEAST_SIZES = MIN_FLOPS // 2 * MIN_ROWS
"""A level routes no operands whose sizes multiply to less: that is at least n / 2 times their FLOPs."""


def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False, **outs: Tensor) -> LinalgCall:
    return LinalgCall(Arguments(Kind.CHOLESKY, a, upper=upper), _named(outs, "L", "info"), check_errors)


def _lu(a: Tensor, *, pivot: bool = True, check_errors: bool = False, **outs: Tensor) -> LinalgCall:
    return LinalgCall(
        Arguments(Kind.LU, a, pivoting=pivot), _named(outs, "LU", "pivots", "info"), check_errors
    )


def _triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, **outs: Tensor
) -> LinalgCall:
    return LinalgCall(Arguments(Kind.TRIANGULAR, a, b, None, upper, unitriangular, left), _named(outs, "out"))


def _cholesky_solve(b: Tensor, a: Tensor, upper: bool = False) -> LinalgCall:
    return LinalgCall(Arguments(Kind.CHOLESKY_SOLVE, a, b, upper=upper))


def _lu_solve(
    a: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False, **outs: Tensor
) -> LinalgCall:
    return LinalgCall(Arguments(Kind.LU_SOLVE, a, b, pivots, left=left, adjoint=adjoint), _named(outs, "out"))


def _cholesky_inverse(a: Tensor, upper: bool = False, **outs: Tensor) -> LinalgCall:
    return LinalgCall(Arguments(Kind.CHOLESKY_INVERSE, a, upper=upper), _named(outs, "out"))


def _named(outs: dict[str, Tensor], *names: str) -> tuple[Tensor, ...]:
    return tuple(outs[name] for name in names) if outs else ()


def _small_matrix(a: Tensor, _: object = None) -> bool:
    return a.numel() ** 2 < LEAST_SIZES


def _small_solve(x: Tensor, y: Tensor, _: object = None) -> bool:
    return x.numel() * y.numel() < LEAST_SIZES


def _small_lu_solve(a: Tensor, _: Tensor, b: Tensor) -> bool:
    return a.numel() * b.numel() < LEAST_SIZES


TAKEN = {
    **dict.fromkeys(("linalg_cholesky_ex", "linalg_cholesky_ex.L"), Taken(_cholesky, _small_matrix)),
    **dict.fromkeys(("linalg_lu_factor_ex", "linalg_lu_factor_ex.out"), Taken(_lu, _small_matrix)),
    **dict.fromkeys(
        ("linalg_solve_triangular", "linalg_solve_triangular.out"), Taken(_triangular, _small_solve)
    ),
    **dict.fromkeys(("linalg_lu_solve", "linalg_lu_solve.out"), Taken(_lu_solve, _small_lu_solve)),
    **dict.fromkeys(("cholesky_inverse", "cholesky_inverse.out"), Taken(_cholesky_inverse, _small_matrix)),
    "cholesky_solve": Taken(_cholesky_solve, _small_solve),
}


def _factorise(a: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return torch.linalg.lu_factor_ex(a)[:2]


def _solve(a: Tensor, b: Tensor, *, left: bool = True, **_: Any) -> None:
    vector = b.ndim == 1 or b.shape == a.shape[:-1]
    torch.linalg.lu_solve(*_factorise(a), b[..., None] if vector else b, left=left)


def _invert(a: Tensor, **_: Any) -> None:
    torch.linalg.lu_solve(*_factorise(a), a)


CALLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_linalg_solve_ex", "_linalg_solve_ex.result"), _solve),
    **dict.fromkeys(("linalg_inv_ex", "linalg_inv_ex.inverse"), _invert),
    **dict.fromkeys(("_linalg_det", "_linalg_slogdet", "linalg_lu"), _factorise),
    "cholesky_solve.out": lambda *arguments, out: torch.cholesky_solve(*arguments),
}
"""Operators that call those which are taken, each with a function that makes the same calls."""
