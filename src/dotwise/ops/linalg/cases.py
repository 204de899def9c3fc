"""The factorisations and solves that `bench` and `calibrate` run, and the ways to run them on a device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dotwise.hardware import toolchain
from dotwise.numerics.judge import Errors, Relative
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.base import Benchmark, Case, Contender, Trial
from dotwise.ops.linalg.arguments import Arguments
from dotwise.ops.linalg.call import THOROUGH, LinalgCall
from dotwise.ops.linalg.judge import judge_factors
from dotwise.ops.linalg.problem import Kind
from dotwise.ops.linalg.rules import SCHEME_ROWS

CONDITIONS = {8192: (1e1, 1e6), 16384: (1e1, 1e6), 32768: (1e3,)}
"""The condition numbers at each size."""
CPU_CONDITIONS = {256: (1e3,)}
NAMES = {
    "Cholesky": Kind.CHOLESKY,
    "triangular solve": Kind.TRIANGULAR,
    "Cholesky solve": Kind.CHOLESKY_SOLVE,
    "Cholesky inverse": Kind.CHOLESKY_INVERSE,
    "LU": Kind.LU,
    "inverse": Kind.LU_SOLVE,
}
LARGEST_INVERSE = 16384


def conditioned(n: int, condition: float, definite: bool, device: torch.device) -> Tensor:
    """Return a dense matrix with singular values from 1 down to 1 / `condition`: a circulant one,
    shuffled."""
    count = n // 2 + 1
    spectrum = condition ** -(torch.randperm(count, device=device, dtype=torch.float64) / (count - 1))
    angles = torch.rand(count, device=device, dtype=torch.float64) * (0 if definite else 2 * torch.pi)
    angles[0] = angles[-1] = 0
    values = torch.fft.irfft(torch.polar(spectrum, angles), n).float()
    rows = torch.randperm(n, device=device, dtype=torch.int32)
    columns = rows if definite else torch.randperm(n, device=device, dtype=torch.int32)
    places = (rows[:, None] - columns).remainder_(n)
    return values.index_select(0, places.view(-1)).view(n, n)


def _load(kind: Kind, n: int, condition: float, device: torch.device) -> tuple[Any, ...]:
    torch.manual_seed(0)
    a = conditioned(n, condition, kind not in (Kind.LU, Kind.LU_SOLVE), device)
    if kind in (Kind.TRIANGULAR, Kind.CHOLESKY_SOLVE, Kind.CHOLESKY_INVERSE):
        a = torch.linalg.cholesky(a)
    return (
        a,
        torch.randn(n, n // 2, device=device) if kind in (Kind.TRIANGULAR, Kind.CHOLESKY_SOLVE) else a,
        kind,
    )


def _load_hostile(n: int, device: torch.device) -> tuple[Any, ...]:
    """Return a kernel matrix of points in a plane, most of them far apart. It trips the guard all over."""
    torch.manual_seed(0)
    x, y = torch.rand(2, n, 1, device=device) * n**0.5 / 2
    a = ((x - x.T).square() + (y - y.T).square()).div_(-2).exp_()
    a.diagonal().add_(0.01)
    return a, a, Kind.CHOLESKY


def _suite() -> list[Case]:
    sizes = CONDITIONS if torch.cuda.is_available() else CPU_CONDITIONS
    cases = [
        Case(f"{name} {n}, condition {condition:.0e}", partial(_load, kind, n, condition))
        for name, kind in NAMES.items()
        for n, conditions in sizes.items()
        for condition in conditions
        if n <= LARGEST_INVERSE or "inverse" not in name
    ]
    n = min(max(sizes), LARGEST_INVERSE)
    return [*cases, Case(f"Cholesky {n}, hostile kernel matrix", partial(_load_hostile, n))]


@dataclass(slots=True)
class _Inverse(LinalgCall):
    """`inv`, which is an LU factorisation and then this solve. Its residual is that of the matrix itself."""

    @property
    def flops(self) -> float:
        return 2 * self.given.a.shape[-1] ** 3

    def theirs(self) -> Tensor:
        return torch.linalg.inv_ex(self.given.a)[0]

    def judge(self, quick: bool) -> Any:
        return self

    def errors(self, result: Tensor, relative: Relative) -> Errors | None:
        a, step = self.given.a, -(-len(result) // THOROUGH[1])
        rows = torch.arange(len(a), device=a.device)
        judge, product = judge_factors(
            [a[None].double()], result[None, :, ::step], rows[None, :, None] == rows[::step]
        )
        return judge.errors(product, relative)


def _call(a: Tensor, b: Tensor, kind: Kind) -> LinalgCall:
    return (_Inverse if kind is Kind.LU_SOLVE else LinalgCall)(Arguments(kind, a, b if kind.solves else None))


def _prepare(*operands: Any) -> Callable[[], Any]:
    return _call(*operands).theirs


def _with_backend(name: str, run: Callable[[], Any]) -> Any:
    before = torch.backends.cuda.preferred_linalg_library()
    torch.backends.cuda.preferred_linalg_library(name)
    try:
        return run()
    finally:
        torch.backends.cuda.preferred_linalg_library(before)


def _prepare_fastest(*operands: Any) -> Callable[[], Any]:
    def seconds(run: Callable[[], Any]) -> float:
        for _ in range(2):
            torch.cuda.synchronize()
            start = time.perf_counter()
            run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    names = ["cusolver", *["magma"] * torch.cuda.has_magma]
    return min((partial(_with_backend, name, _prepare(*operands)) for name in names), key=seconds)


def contenders(device: torch.device, level: str = "highest", peers: bool = True) -> list[Contender]:
    """List the ways to run a call. All make the same call of PyTorch's, under different settings."""
    ours = Contender("dotwise", _prepare, level, drop_in=level)
    if device.type == "cuda":
        return [Contender("PyTorch's faster backend", _prepare_fastest), ours]
    pieces = [] if toolchain.interpreting() else [Contender("dotwise fp16x3", _prepare, drop_in="fp16x3")]
    return [Contender("PyTorch float32", _prepare), ours, *pieces]


def trials(device: torch.device) -> list[Trial]:
    # PyTorch loads its solvers at their first call, and fails if two threads make that at once.
    torch.linalg.cholesky(torch.ones(1, 1, device=device))

    def trial(kind: Kind) -> tuple[LinalgCall, Any]:
        call = _call(*_load(kind, SCHEME_ROWS, 1e3, device))
        return call, call.route(FP16X3.name)

    return [partial(trial, kind) for kind in (Kind.CHOLESKY, Kind.CHOLESKY_SOLVE, Kind.LU)]


BENCHMARK = Benchmark(_call, {"linalg": _suite}, contenders)
