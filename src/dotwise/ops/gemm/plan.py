"""Which kernels can compute a problem, and with which tiles. Rules on numbers alone: nothing is timed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

from dotwise.hardware import Gpu, Target
from dotwise.numerics.schemes import IEEE, Scheme
from dotwise.ops.gemm.problem import Operand, Problem

Family = Literal["presplit", "streamed", "fma"]
"""Both operands split beforehand; one or both split in registers; or neither split."""

SLICE_UNIT = 64
"""Slices of K are multiples of this, so that no block straddles two."""

MIN_SLICE = 512

SMALL_SIDE = 64

SPARE_BYTES = 2**15 + 2**11
"""Shared memory that the fused kernel needs beside its stages, mostly to turn its result."""

SHORT_K = 256
"""Under this, the unit's truncation on data of one sign would outweigh the roundings of a float32 sum, so a
level lets the main product stay in the unit half as long."""


@dataclass(frozen=True)
class Block:
    """What a program of the split pass reads at once."""

    rows: int
    depth: int
    whole: bool = False
    """Whether it holds its rows from end to end, so that they are read only once."""


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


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
    gathered: tuple[int, ...] = ()
    """Which of A and B are first copied into rows that run along K."""
    specialised: Tile | None = None
    """That of the family's warp-specialised kernel, which is used wherever it compiles."""
    mirrored: bool = False
    """Whether B is A's transpose, so that it is split once and one triangle is computed."""
    both: bool = False
    """Whether both operands are split in registers, as only the fused kernel can."""
    fallback: "Plan | None" = None
    """What runs in place of the fused kernel where that cannot."""

    @property
    def fused(self) -> bool:
        """Whether it is for the warp-specialised kernel that splits as it reads."""
        return self.family == "streamed" and self.specialised is not None

    @property
    def best_tile(self) -> Tile:
        """That of the kernel which runs unless Gluon fails."""
        return self.specialised or self.tile

    @property
    def guard_apart(self) -> bool:
        """Whether the guard has a launch of its own. Small tiles are for products that cannot afford one."""
        return self.tile.rows > SMALL_SIDE

    @property
    def presplit(self) -> tuple[int, ...]:
        """Which of the kernel's two operands the split pass cuts."""
        if self.family == "fma" or self.both:
            return ()
        return (0, 1) if self.family == "presplit" and not self.mirrored else (1,)

    def operands(self, problem: Problem) -> tuple[Operand, Operand]:
        """In the kernel's order."""
        return (problem.b, problem.a) if self.swapped else (problem.a, problem.b)

    def slice_k(self, k: int) -> int:
        return k if self.slices == 1 else ceil(k / self.slices / SLICE_UNIT) * SLICE_UNIT

    def tiles(self, problem: Problem, tile: Tile | None = None) -> int:
        (a, b), tile = self.operands(problem), tile or self.tile
        down, across = ceil(a.rows / tile.rows), ceil(b.rows / tile.columns)
        return problem.matrices * (down * (down + 1) // 2 if self.mirrored else down * across)


FMA = Plan("fma", IEEE, Tile(64, 64, 16, 4, 3))


def fixed_plan(scheme: Scheme, target: Target) -> Plan:
    """The plan of a named scheme. It ignores the shape, so an element's bits do too."""
    return make_plan("presplit", scheme, target) if scheme.pieces else FMA


def fast_plans(problem: Problem, scheme: Scheme, gpu: Gpu, mirrored: bool = False) -> Iterator[Plan]:
    """The plans among which a level chooses."""
    short = problem.k < SHORT_K and scheme.steps is not None
    for small in (False, True):
        yield from with_slices(
            make_plan("presplit", scheme, gpu.target, short, small, mirrored), problem, gpu
        )
    swapped = problem.elements(problem.b) > problem.elements(problem.a)
    # Value by value, the streamed kernel's addresses overflow its registers and it is five times slower.
    if not mirrored and problem.vectorised(problem.b if swapped else problem.a):
        streamed = replace(make_plan("streamed", scheme, gpu.target, short), swapped=swapped)
        yield from with_slices(streamed, problem, gpu)
    if gpu.target.warpgroups and not mirrored:
        a, b = problem.describable(problem.a), problem.describable(problem.b)
        for possible, swapped, both in ((a, False, False), (b, True, False), (a and b, False, True)):
            if possible:
                fused = replace(make_fused(scheme, gpu.target, short, both), swapped=swapped)
                yield from with_slices(fused, problem, gpu)


def with_slices(plan: Plan, problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    """The plan, and then the split-K forms of it that fill whole waves of processors."""
    most = problem.k // MIN_SLICE
    counts = {
        min(waves * gpu.processors // plan.tiles(problem, plan.best_tile), most) for waves in range(1, 9)
    }
    yield plan
    yield from (replace(plan, slices=count) for count in sorted(counts) if count > 1)


def make_plan(
    family: Family,
    scheme: Scheme,
    target: Target,
    short: bool = False,
    small: bool = False,
    mirrored: bool = False,
) -> Plan:
    """A block of K is as deep as the scheme's main product may stay in the unit."""
    assert target.unit is not None
    # The streamed kernel waits on its own splitting, so it is cut small enough for two to share a processor.
    rows, columns, warps, stages = (128, 128, 8, 3) if family == "presplit" else (64, 128, 4, 2)
    if small or scheme.pieces > 2:
        rows, columns, warps, stages = SMALL_SIDE, SMALL_SIDE, 4, 3 if small else 2
    depth = (scheme.steps or 4) * target.unit.step(scheme.format)
    if short:
        depth, stages = depth // 2, 4

    def fitted(columns: int, stages: int) -> Tile:
        stage = scheme.pieces * (rows + columns) * depth * scheme.format.itemsize
        return Tile(rows, columns, depth, warps, min(stages, target.shared_memory // stage))

    plan = Plan(family, scheme, fitted(columns, stages), target.descriptors, mirrored=mirrored)
    if target.warpgroups and scheme.format.narrow and plan.guard_apart:
        # One piece needs one accumulator in place of three, which leaves room for a wider tile.
        return replace(
            plan, specialised=fitted(columns * (2 if scheme.pieces == 1 and not mirrored else 1), 6)
        )
    return plan


def make_fused(scheme: Scheme, target: Target, short: bool = False, both: bool = False) -> Plan:
    """For a target with warpgroups."""
    plain = make_plan("presplit", scheme, target, short)
    # A stage holds A in float32 and B's pieces. If B is split there, it holds B too, and its factors.
    row = plain.tile.depth * (4 + scheme.pieces * scheme.format.itemsize) + both * 4 * (plain.tile.depth + 1)
    stage = plain.tile.rows * row
    tile = replace(plain.tile, stages=(target.shared_memory - SPARE_BYTES) // stage)
    return Plan("streamed", scheme, tile, descriptors=True, specialised=tile, both=both, fallback=plain)


def split_block(operand: Operand, k: int, crowded: bool = False) -> Block:
    """Few rows at a time keep a second read in the cache.

    A launch that reads across rows is `crowded`: few of its programs fit a processor, so each must read more.
    """
    if operand.across:
        return Block(32, 128, whole=k <= 128) if k <= 512 else Block(16, 256)
    if k <= 128 or 512 < k <= 4096:
        depth = 1 << max(k - 1, 127).bit_length()
        return Block(2 if crowded and k > 2048 else 4096 // depth, depth, whole=True)
    return Block(16, 128) if k <= 512 else Block(1, 4096 if crowded else 2048)
