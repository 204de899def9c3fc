"""The plans of a product: which kernels can compute a problem, and with which tiles.

A presplit operand is cut into pieces by a launch of its own. A streamed one is cut in registers as the
product reads it. The guard recomputes the elements that the split may have spoiled. A level may choose any
plan, while a named scheme has one. A value is faint if it is so small beside the largest of its row that its
pieces lose bits.

A format is `narrow` if its range is smaller than float32's. A scheme's `corrections` are its products with a
low piece. A target with `has_wgmma` can run the warp-specialised kernels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from math import ceil
from typing import ClassVar

from dotwise.hardware import COPIES_OPERANDS, Gpu, Target, Version, toolchain
from dotwise.numerics.schemes import BF16X6, IEEE, Scheme
from dotwise.ops.gemm.problem import Problem
from dotwise.split.operand import Operand
from dotwise.split.plan import GATHER_KERNEL, split_kernel

SLICE_UNIT = 64
"""Slices of K are multiples of this, so that no block straddles two."""

MIN_SLICE = 512
"""The least depth of a slice that is worth its share of the last launch."""
MOST_WAVES = 8
"""Split-K makes at most this many waves of tiles."""

SMALL_SIDE = 64
"""The side of the small tiles, whose kernel runs the guard itself."""

SPARE_BYTES = 2**15 + 2**11
"""The shared memory that the streamed Gluon kernel needs beside its stages, mostly for its epilogue."""

SHORT_K = 256
"""Under this K, truncation on data of one sign would outweigh the roundings of a float32 sum. A level then
lets the main product accumulate on the tensor cores half as long."""

WIDE_COLUMNS = (192, 256)
"""The widths of the streamed Gluon kernel's wide tiles, which share a split among more columns."""

# This caps the pipeline stages of the guard's loop that recomputes a tile in bfloat16 pieces.
RECOMPUTE_STAGES = 3

REDUCE_KERNEL = "dotwise_reduce"


class Split(Enum):
    """Where the operands are cut into pieces. Each value is what `explain` says of it."""

    NONE = "fused multiply-adds"
    BEFOREHAND = "both operands split beforehand"
    ONE_IN_KERNEL = "one operand split in registers"
    BOTH_IN_KERNEL = "both operands split in registers"


@dataclass(frozen=True)
class Tile:
    """One program's m x n part of the result, which it computes k values of K at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Recompute:
    """How the guard works through K when it recomputes a tile on the tensor cores."""

    depth: int
    stages: int
    interpreted: bool = False
    """Whether it runs in Triton's interpreter, which lacks bfloat16 arithmetic."""


@dataclass(frozen=True)
class Plan:
    """Which kernels compute a product, and with which tiles."""

    split: Split
    scheme: Scheme
    tile: Tile
    descriptors: bool = False
    """Whether pieces are loaded through tensor descriptors."""
    warp_specialised: bool = False
    """Whether the product is one of the kernels in Gluon, for Hopper."""
    slices: int = 1
    """Into how many parts K is cut, at most."""
    swap_ab: bool = False
    """Whether the kernel computes the transpose, so that B is the operand split in registers."""
    gathered: tuple[int, ...] = ()
    """Which of A and B are first copied into rows that run along K."""
    mirrored: bool = False
    """Whether B is A's transpose, so that it is split once and one triangle is computed."""
    a_in_smem: bool = False
    """Whether the first piece of the operand that is split in registers is read from shared memory."""
    recompute: Recompute | None = None
    """How the guard recomputes whole tiles. With None it uses only float64, as a named scheme's bits
    demand."""
    drops_low_pieces: bool = False
    """Whether the kernel is compiled without the low pieces of 16-bit operands, and leaves their faint values
    to the guard. Only a level may do so, since it changes bits."""

    varying: ClassVar = ("slices",)
    """The fields that may differ between calls which share their compiled kernels."""

    def __str__(self) -> str:
        kind = "one operand split, and one triangle mirrored" if self.mirrored else self.split.value
        slices = f", K in up to {self.slices} slices" if self.slices > 1 else ""
        return f"{kind}, {self.tile.m}x{self.tile.n} tiles{slices}"

    @property
    def describes_operands(self) -> bool:
        """Whether TMA reads an operand as it lies, which must then be `describable`."""
        return self.warp_specialised and self.split is not Split.BEFOREHAND

    @property
    def guard_apart(self) -> bool:
        """Whether the guard has a launch of its own. Small tiles are for products that cannot afford one."""
        return self.tile.m > SMALL_SIDE

    @property
    def can_sample(self) -> bool:
        """Whether the split pass can tell by sampling that the guard had better recompute the whole
        product."""
        return self.recompute is not None and len(self.presplit) == 2

    @property
    def presplit(self) -> tuple[int, ...]:
        """Which of the kernel's two operands the split pass cuts."""
        if self.split in (Split.NONE, Split.BOTH_IN_KERNEL):
            return ()
        return (0, 1) if self.split is Split.BEFOREHAND and not self.mirrored else (1,)

    @property
    def product_kernel(self) -> str:
        """The product kernel's name in routes and warnings.

        One that fails with one tile may still run with another.
        """
        name = {Split.NONE: "fma", Split.BEFOREHAND: "presplit"}.get(self.split, "streamed")
        tile, both = self.tile, ", both" * (self.split is Split.BOTH_IN_KERNEL)
        variant = f"{self.scheme.name}, {tile.m}x{tile.n}x{tile.k}{both}"
        return f"dotwise_{name}{'_specialised' * self.warp_specialised}[{variant}]"

    @property
    def guard_kernel(self) -> str:
        return f"dotwise_guard[{self.scheme.name}{', recompute' * bool(self.recompute)}]"

    @property
    def kernels(self) -> frozenset[str]:
        """The names of all kernels that the plan may launch."""
        used = {
            GATHER_KERNEL: self.gathered,
            split_kernel(self.scheme): self.presplit,
            self.product_kernel: True,
            self.guard_kernel: self.guard_apart,
            REDUCE_KERNEL: self.slices > 1,
        }
        return frozenset(name for name, needed in used.items() if needed)

    def operands(self, problem: Problem) -> tuple[Operand, Operand]:
        """Return the operands in the kernel's order."""
        return (problem.b, problem.a) if self.swap_ab else (problem.a, problem.b)

    def scheme_for(self, problem: Problem) -> Scheme:
        """Return the scheme as the product kernel and the guard apply it to these operands."""
        if not self.drops_low_pieces:
            return self.scheme
        a, b = self.operands(problem)
        return self.scheme.without_low_pieces(a.is_narrow, b.is_narrow)

    @property
    def finds_zero_pieces(self) -> bool:
        """Whether the product kernel reads from the split's flags which low pieces it can skip."""
        return self.scheme.skips_zero_pieces and self.warp_specialised and self.split is Split.BEFOREHAND

    def slice_k(self, k: int) -> int:
        """Return the depth of each slice of this K."""
        return k if self.slices == 1 else ceil(k / self.slices / SLICE_UNIT) * SLICE_UNIT

    def tiles(self, problem: Problem, columns: int | None = None) -> int:
        """Return the number of tiles in each slice.

        `columns` is for tiles of another width than the product's.
        """
        a, b = self.operands(problem)
        down, across = ceil(a.rows / self.tile.m), ceil(b.rows / (columns or self.tile.n))
        if problem.shares_result:
            return (a.rows // self.tile.m + problem.matrices) * across
        return problem.matrices * (down * (down + 1) // 2 if self.mirrored else down * across)


FMA_PLAN = Plan(Split.NONE, IEEE, Tile(64, 64, 16, 4, 3))


def fixed_plan(scheme: Scheme, target: Target) -> Plan:
    """Return the plan of a named scheme, which gives the same bits whatever the shape."""
    return make_plan(Split.BEFOREHAND, scheme, target) if scheme.pieces else FMA_PLAN


def fast_plans(problem: Problem, scheme: Scheme, gpu: Gpu, mirrored: bool = False) -> Iterator[Plan]:
    """List the plans among which a level chooses."""
    k, swap_ab = problem.k, problem.elements(problem.b) > problem.elements(problem.a)
    # Value by value, the streamed kernel's addresses overflow its registers and it is five times slower.
    streamed = swap_ab if (problem.b if swap_ab else problem.a).vectorised(k) else None
    readable = streamed, problem.a.describable(k), problem.b.describable(k)
    short, version = k < SHORT_K and scheme.steps is not None, toolchain.table_version()
    plans = _unsliced_plans(scheme, gpu.target, version, short, mirrored, *readable)
    if scheme.skips_zero_pieces and problem.narrow_elements:
        plans = [replace(each, drops_low_pieces=not each.finds_zero_pieces) for each in plans]
    return (each for plan in plans for each in with_slices(plan, problem, gpu))


@cache
def _unsliced_plans(
    scheme: Scheme,
    target: Target,
    _: Version,
    short: bool,
    mirrored: bool,
    swap_ab: bool | None,
    tma_reads_a: bool,
    tma_reads_b: bool,
) -> list[Plan]:
    """List the plans without split-K. Triton's version is an argument only to key the cache.

    `short` tells whether K is under `SHORT_K`. `swap_ab` is None if the portable streamed kernel cannot run.
    """
    plans = [make_plan(Split.BEFOREHAND, scheme, target, short, small, mirrored) for small in (False, True)]
    if not mirrored and swap_ab is not None:
        plans.append(replace(make_plan(Split.ONE_IN_KERNEL, scheme, target, short), swap_ab=swap_ab))
    if target.has_wgmma and not mirrored:
        widths = (None, *(WIDE_COLUMNS if scheme.corrections and not short else ()))
        ones = [make_streamed_specialised(Split.ONE_IN_KERNEL, scheme, target, short, x) for x in widths]
        both = make_streamed_specialised(Split.BOTH_IN_KERNEL, scheme, target, short)
        plans += ones if tma_reads_a else []
        plans += [replace(one, swap_ab=True) for one in ones if tma_reads_b]
        plans += [both] if tma_reads_a and tma_reads_b else []
    return [with_recompute(plan, target) for plan in plans]


def with_slices(plan: Plan, problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    """Yield the plan, and then the split-K forms of it that fill whole waves of SMs."""
    most, tiles = problem.k // MIN_SLICE, plan.tiles(problem)
    yield plan
    if most > 1 and 2 * tiles <= MOST_WAVES * gpu.sms:
        counts = {min(waves * gpu.sms // tiles, most) for waves in range(1, MOST_WAVES + 1)}
        yield from (replace(plan, slices=count) for count in sorted(counts) if count > 1)


def make_plan(
    split: Split,
    scheme: Scheme,
    target: Target,
    short: bool = False,
    small: bool = False,
    mirrored: bool = False,
) -> Plan:
    """Make a plan that splits both operands beforehand, or B alone.

    Large tiles are warp-specialised if possible.
    """
    assert target.unit is not None
    # The streamed kernel waits on its own splitting, so its tile is small enough for two to share an SM.
    rows, columns, warps, stages = (128, 128, 8, 3) if split is Split.BEFOREHAND else (64, 128, 4, 2)
    if small or scheme.pieces > 2:
        rows, columns, warps, stages = SMALL_SIDE, SMALL_SIDE, 4, 3 if small else 2
    depth = target.unit.block_depth(scheme)
    if short:
        depth, stages = depth // 2, 4
    if specialised := target.has_wgmma and scheme.format.narrow and rows > SMALL_SIDE:
        # One piece needs one accumulator in place of three, which leaves room for a wider tile.
        columns, stages = columns * (2 if scheme.pieces == 1 and not mirrored else 1), 6
    stage = scheme.pieces * (rows + columns) * depth * scheme.format.itemsize
    tile = Tile(rows, columns, depth, warps, min(stages, target.shared_memory // stage))
    return Plan(split, scheme, tile, target.descriptors, specialised, mirrored=mirrored)


def make_streamed_specialised(
    split: Split, scheme: Scheme, target: Target, short: bool = False, columns: int | None = None
) -> Plan:
    """Make a plan of the streamed Gluon kernel.

    `columns` is one of `WIDE_COLUMNS`, where B is split beforehand.
    """
    tile = make_plan(Split.BEFOREHAND, scheme, target.without_gluon(), short).tile
    columns = columns or tile.n
    # A stage holds A in float32 and B's pieces. If B is split there, it holds B too, and its factors.
    row = tile.k * (4 + scheme.pieces * scheme.format.itemsize * ceil(columns / tile.m))
    row += 4 * (tile.k + 1) * (split is Split.BOTH_IN_KERNEL)
    tile = replace(tile, n=columns, stages=(target.shared_memory - SPARE_BYTES) // (tile.m * row))
    a_in_smem = columns == 2 * tile.m and toolchain.table_version() >= COPIES_OPERANDS
    return Plan(split, scheme, tile, descriptors=True, warp_specialised=True, a_in_smem=a_in_smem)


def with_recompute(plan: Plan, target: Target) -> Plan:
    """Let the guard recompute whole tiles where that fits the card.

    This is for levels, whose bits may vary.
    """
    fits = target.runs(BF16X6) and target.fits_long_chains(toolchain.table_version())
    if not (plan.guard_apart and target.unit and fits):
        return plan
    depth = target.unit.block_depth(BF16X6)
    # One stage less than it loads ahead holds both operands in float32, beside the pieces of one.
    room = target.shared_memory // (plan.tile.m * depth) - BF16X6.pieces * BF16X6.format.itemsize
    return replace(plan, recompute=Recompute(depth, min(room // 8 + 1, RECOMPUTE_STAGES)))
