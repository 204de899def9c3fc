"""Which kernels compute a problem, and with which tiles. A rule on numbers alone: nothing is timed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

from dotwise.gemm.problem import Problem
from dotwise.hardware import Gpu, Target
from dotwise.schemes import IEEE, Scheme

Family = Literal["presplit", "streamed", "streamed-both", "fma"]
"""Both operands split beforehand; one, or both, split in registers; or neither split."""

SLICE_UNIT = 64
"""Slices of K are multiples of this, so that no block straddles two."""

MIN_SLICE = 512


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def height(self, side: int) -> int:
        """Rows of A (0) or columns of B (1)."""
        return self.columns if side else self.rows


@dataclass(frozen=True)
class Plan:
    family: Family
    scheme: Scheme
    tile: Tile
    descriptors: bool = False
    slices: int = 1
    """Into how many parts K is cut, at most."""
    swapped: bool = False
    """Whether the kernel computes the transpose, so that B is the operand split in registers."""

    @property
    def presplit(self) -> tuple[int, ...]:
        """Which of the kernel's two operands the split pass cuts."""
        return {"presplit": (0, 1), "streamed": (1,)}.get(self.family, ())

    def slice_k(self, k: int) -> int:
        return k if self.slices == 1 else ceil(k / self.slices / SLICE_UNIT) * SLICE_UNIT

    def tiles(self, problem: Problem) -> int:
        m, n = (problem.b.rows, problem.a.rows) if self.swapped else (problem.a.rows, problem.b.rows)
        return problem.matrices * -(-m // self.tile.rows) * -(-n // self.tile.columns)


FMA = Plan("fma", IEEE, Tile(64, 64, 16, 4, 3))


def fixed_plan(scheme: Scheme, target: Target) -> Plan:
    """The plan of a named scheme. It ignores the shape, so an element's bits do too."""
    return _plan("presplit", scheme, target, 128, 128) if scheme.pieces else FMA


def families(scheme: Scheme, target: Target) -> tuple[Plan, ...]:
    """One plan for each product kernel that a level may compile."""
    return (
        fixed_plan(scheme, target),
        _plan("presplit", scheme, target, 64, 64),
        _plan("streamed", scheme, target, 64, 128),
        _plan("streamed-both", scheme, target, 128, 128),
    )


def fast_plans(problem: Problem, scheme: Scheme, gpu: Gpu) -> Iterator[Plan]:
    """The plans among which a level chooses."""
    for plan in families(scheme, gpu.target):
        swapped = plan.family == "streamed" and problem.b.rows > problem.a.rows
        yield from with_slices(replace(plan, swapped=swapped), problem, gpu)


def with_slices(plan: Plan, problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    """The plan, and the split-K forms of it that fill whole waves of processors."""
    counts = {
        min(waves * gpu.processors // plan.tiles(problem), problem.k // MIN_SLICE) for waves in range(1, 9)
    }
    yield plan
    yield from (replace(plan, slices=count) for count in sorted(counts) if count > 1)


def _plan(family: Family, scheme: Scheme, target: Target, rows: int, columns: int) -> Plan:
    assert target.unit is not None
    depth = target.unit.period(scheme) or 4 * target.unit.step(scheme.format)
    stage = scheme.pieces * (rows + columns) * depth * scheme.format.itemsize
    stages = min(3 if family == "presplit" else 2, target.shared_memory // stage)
    warps = 8 if rows == 128 else 4
    return Plan(family, scheme, Tile(rows, columns, depth, warps, stages), target.descriptors)
