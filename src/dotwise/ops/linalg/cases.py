"""The factorisations and solves that `bench` and `calibrate` run, and the ways to run them on a device.

A `Kind` is the record of one sort of factorisation or solve. A `Contender` is one way to run a case. A trial
gives a small call and its route on our kernels, and a judge measures a result by its residual in float64. A
named scheme takes no matrix with under `SCHEME_ROWS` rows.
"""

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
from dotwise.ops.linalg.call import THOROUGH_SAMPLE, LinalgCall
from dotwise.ops.linalg.cholesky import CHOLESKY, CHOLESKY_INVERSE
from dotwise.ops.linalg.judge import compare_factors
from dotwise.ops.linalg.kind import Kind
from dotwise.ops.linalg.lstsq import LEAST_SQUARES
from dotwise.ops.linalg.lu import LU
from dotwise.ops.linalg.qr import QR
from dotwise.ops.linalg.rules import SCHEME_ROWS
from dotwise.ops.linalg.solves import CHOLESKY_SOLVE, LU_SOLVE, TRIANGULAR
from dotwise.ops.linalg.svd import SVD
from dotwise.runtime.shapes import format_sizes

CONDITIONS = {8192: (1e1, 1e6), 16384: (1e1, 1e6), 32768: (1e3,)}
"""The condition numbers at each size."""
CPU_CONDITIONS = {256: (1e3,)}
NAMES = {
    **{each.name: each for each in (CHOLESKY, TRIANGULAR, CHOLESKY_SOLVE, CHOLESKY_INVERSE, LU)},
    "inverse": LU_SOLVE,
}
DECOMPOSITIONS: dict[Kind, list[tuple[int, ...]]] = {
    SVD: [(1024, 1024), (5632, 2048), (4096, 4096), (16, 512, 512)],
    LEAST_SQUARES: [(100_000, 2048), (1_000_000, 128)],
    QR: [(256, 512, 512), (32, 1024, 1024), (60_000, 256), (100_000, 2048), (4096, 4096), (16384, 16384)],
}
"""The shapes at which each decomposition is timed."""
CPU_SHAPE, SIDES = (320, 256), 64
"""The only shape on a CPU, and the right-hand sides of least squares."""
# No inverse of a larger matrix is timed.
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
    """Return a matrix or its Cholesky factor, any right-hand sides, and the kind of call."""
    torch.manual_seed(0)
    a = conditioned(n, condition, kind not in (LU, LU_SOLVE), device)
    if kind in (TRIANGULAR, CHOLESKY_SOLVE, CHOLESKY_INVERSE):
        a = torch.linalg.cholesky(a)
    return (
        a,
        torch.randn(n, n // 2, device=device) if kind in (TRIANGULAR, CHOLESKY_SOLVE) else a,
        kind,
    )


def _load_hostile(n: int, device: torch.device) -> tuple[Any, ...]:
    """Return a kernel matrix of points in a plane, most of them far apart. It trips the guard all over."""
    torch.manual_seed(0)
    x, y = torch.rand(2, n, 1, device=device) * n**0.5 / 2
    a = ((x - x.T).square() + (y - y.T).square()).div_(-2).exp_()
    a.diagonal().add_(0.01)
    return a, a, CHOLESKY


def _suite() -> list[Case]:
    """List each factorisation and solve by size and condition number, and one hostile Cholesky."""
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


def _load_of_rank(kind: Kind, shape: tuple[int, ...], rank: int, device: torch.device) -> tuple[Any, ...]:
    """Return normal random values, or a product of two such matrices if the rank is not full."""
    torch.manual_seed(0)
    a = torch.randn(*shape[:-1], rank, device=device)
    if rank < shape[-1]:
        a = a @ torch.randn(*shape[:-2], rank, shape[-1], device=device)
    return a, torch.randn(*shape[:-1], SIDES, device=device) if kind is LEAST_SQUARES else a, kind


def _decompositions() -> list[Case]:
    """List QR, least squares and the SVD by shape, at full rank and at a tenth of it."""
    return [
        Case(f"{kind.name} {format_sizes(shape)}, rank {rank}", partial(_load_of_rank, kind, shape, rank))
        for kind, shapes in DECOMPOSITIONS.items()
        for shape in (shapes if torch.cuda.is_available() else [CPU_SHAPE])
        for rank in (shape[-1], shape[-1] // 10)
    ]


@dataclass(slots=True)
class _Inverse(LinalgCall):
    """`inv`, which is an LU factorisation and then this solve. Its residual is that of the matrix itself."""

    @property
    def flops(self) -> float:
        return 2 * self.given.a.shape[-1] ** 3

    def run_pytorch(self) -> Tensor:
        return torch.linalg.inv_ex(self.given.a)[0]

    def judge(self, quick: bool) -> Any:
        return self

    def errors(self, result: Tensor, relative: Relative) -> Errors | None:
        a, step = self.given.a, -(-len(result) // THOROUGH_SAMPLE[1])
        rows = torch.arange(len(a), device=a.device)
        judge, product = compare_factors(
            [a[None].double()], result[None, :, ::step], rows[None, :, None] == rows[::step]
        )
        return judge.errors(product, relative)


def _call(a: Tensor, b: Tensor, kind: Kind) -> LinalgCall:
    """Return a case's operands as a call of that kind."""
    given = Arguments(kind, a, b if kind.solves or kind is LEAST_SQUARES else None)
    if kind is LEAST_SQUARES:
        # That is the only driver on a GPU.
        given = given._replace(method="gels")
    return (_Inverse if kind is LU_SOLVE else LinalgCall)(given)


def _prepare(*operands: Any) -> Callable[[], Any]:
    return _call(*operands).run_pytorch


def _with_backend(name: str, run: Callable[[], Any]) -> Any:
    """Call `run` with PyTorch set to that library of linear algebra, such as "cusolver"."""
    before = torch.backends.cuda.preferred_linalg_library()
    torch.backends.cuda.preferred_linalg_library(name)
    try:
        return run()
    finally:
        torch.backends.cuda.preferred_linalg_library(before)


def _prepare_fastest(*operands: Any) -> Callable[[], Any]:
    """Return PyTorch's call on the faster of cuSOLVER and MAGMA, where it has a choice."""

    def seconds(run: Callable[[], Any]) -> float:
        for _ in range(2):
            torch.cuda.synchronize()
            start = time.perf_counter()
            run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    if operands[-1] in DECOMPOSITIONS:
        return _prepare(*operands)
    names = ["cusolver", *["magma"] * torch.cuda.has_magma]
    return min((partial(_with_backend, name, _prepare(*operands)) for name in names), key=seconds)


def _prepare_gesvda(a: Tensor, _: Tensor, kind: Kind) -> Callable[[], Any] | None:
    """Return cuSOLVER's own SVD by a Gram matrix, unless it refuses the matrix's rank."""
    run = partial(torch.linalg.svd, a, full_matrices=False, driver="gesvda")
    try:
        return run if kind is SVD and run() else None
    except torch.linalg.LinAlgError:
        return None


def contenders(device: torch.device, level: str = "highest", peers: bool = True) -> list[Contender]:
    """List the ways to run a call. All make the same call of PyTorch's, under different settings."""
    ours = Contender("dotwise", _prepare, setting=level, drop_in=level)
    if device.type == "cuda":
        return [Contender("PyTorch", _prepare_fastest), Contender("gesvda", _prepare_gesvda), ours]
    pieces = [] if toolchain.interpreting() else [Contender("dotwise fp16x3", _prepare, drop_in="fp16x3")]
    return [Contender("PyTorch float32", _prepare), ours, *pieces]


def trials(device: torch.device) -> list[Trial]:
    """List small calls that between them reach every kernel, which `dotwise calibrate` checks."""
    # PyTorch loads its solvers at their first call, and fails if two threads make that at once.
    torch.linalg.cholesky(torch.ones(1, 1, device=device))

    def trial(kind: Kind) -> tuple[LinalgCall, Any]:
        a, b, _ = _load(kind, SCHEME_ROWS, 1e3, device)
        call = _call(a.expand(2, -1, -1) if kind is QR else a, b, kind)
        return call, call.route(FP16X3.name)

    return [partial(trial, kind) for kind in (CHOLESKY, CHOLESKY_SOLVE, LU, QR)]


BENCHMARK = Benchmark(_call, {"linalg": _suite, "decompositions": _decompositions}, contenders)
